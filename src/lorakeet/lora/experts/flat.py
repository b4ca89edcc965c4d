"""The layouts of PEFT's `target_parameters`, which hold all of a layer's experts in one A and one B.

Their keys name no matrix, and their shapes leave some things open. What neither shapes nor config settle is refused,
because a wrong reading would run, and give wrong text.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.lora.config.experts import ExpertHints
from lorakeet.lora.experts.stacked import Block, Stacked
from lorakeet.lora.keys import Role
from lorakeet.models.parts.experts import DOWN, GATE_UP

OUTER = 0  # how many wrappers deep a pair's keys are
INNER = 1
ASSUMED_GROUPED = (
    "its auto_mapping has unsloth_fixed and no lora_B_layout, so its experts' B is taken to be grouped_by_expert, "
    "as Unsloth takes it; if PEFT alone trained it, set lora_B_layout to rank_major"
)


@dataclass(frozen=True)
class Pair:
    block: Block
    a_name: str
    a: Tensor
    b_name: str
    b: Tensor

    def orientations(self, projection: str) -> set[bool]:
        """For each way in which the shapes fit that projection, whether the update is then transposed."""
        stack = self.block.stack(projection)
        sizes = (self.a.shape[-1], len(self.b))
        fits = {False: sizes == (stack.inputs, stack.outputs)}
        if self.a.dim() == 2:
            fits[True] = sizes == (stack.outputs, stack.inputs)
        return {transposed for transposed, fit in fits.items() if fit}

    def describe(self) -> str:
        return f"{quoted(self.a_name)} and its B have the shapes {list(self.a.shape)} and {list(self.b.shape)}"


def read_flat(
    block: Block, factors: Mapping[tuple[int, Role], tuple[str, Tensor]], hints: ExpertHints, warnings: set[str]
) -> Iterator[Stacked]:
    """`factors` has each name and tensor by its depth and role. This adds to `warnings`."""
    pairs = _assign(_pair_up(block, factors), hints)
    for projection, pair in pairs.items():
        path = f"{block.path}.{projection}"
        a, b = _unflatten(pair, path, hints, warnings)
        if _is_transposed(projection, pairs, hints):
            a, b = b.mT, a.mT
        experts = range(block.part.count)
        yield Stacked(pair.a_name, block, projection, experts, a, Role.A, path)
        yield Stacked(pair.b_name, block, projection, experts, b, Role.B, path)


def _pair_up(block: Block, factors: Mapping[tuple[int, Role], tuple[str, Tensor]]) -> dict[int, Pair]:
    pairs = {}
    for (depth, role), (name, _) in factors.items():
        if depth > INNER or role not in (Role.A, Role.B):
            raise AdapterError(f"{quoted(name)} adapts more of the experts than their {GATE_UP} and {DOWN}")
        if (depth, Role.A) not in factors or (depth, Role.B) not in factors:
            raise AdapterError(f"{quoted(name)} lacks its other factor")
        pairs[depth] = Pair(block, *factors[depth, Role.A], *factors[depth, Role.B])
        _check_fits_experts(pairs[depth])
    return pairs


def _check_fits_experts(pair: Pair) -> None:
    count = pair.block.part.count
    a = pair.a.shape
    b = pair.b.shape
    is_flat = len(a) == len(b) == 2 and a[0] == b[1] and a[0] % count == 0
    is_nested = len(a) == len(b) == 3 and a[0] == b[2] == count and a[1] == b[1]
    if not is_flat and not is_nested:
        raise AdapterError(f"{pair.describe()}, which fit no rank for the model's {count} experts")


def _assign(pairs: dict[int, Pair], hints: ExpertHints) -> dict[str, Pair]:
    """PEFT wraps the parameters in the module's order, whatever the config's."""
    if OUTER not in pairs:
        raise AdapterError(f"{quoted(pairs[INNER].a_name)} is the inner of two updates, and the outer one is missing")
    if INNER in pairs:
        return {GATE_UP: pairs[INNER], DOWN: pairs[OUTER]}

    pair = pairs[OUTER]
    targeted = [projection for projection in (GATE_UP, DOWN) if hints.targets(f"{pair.block.path}.{projection}")]
    if len(targeted) == 1:
        return {targeted[0]: pair}
    if targeted:
        raise AdapterError(f"target_parameters names both matrices of {pair.block.path}, but it has only one update")
    fitting = [projection for projection in (GATE_UP, DOWN) if pair.orientations(projection)]
    if len(fitting) != 1:
        raise AdapterError(
            f"{pair.describe()}, which do not tell {GATE_UP} from {DOWN} in this model; name one in target_parameters"
        )
    return {fitting[0]: pair}


def _is_transposed(projection: str, pairs: Mapping[str, Pair], hints: ExpertHints) -> bool:
    pair = pairs[projection]
    # A square matrix fits both ways, and takes the orientation of its sibling.
    possible = {False, True}
    for name, sibling in pairs.items():
        own = sibling.orientations(name)
        if not own:
            stack = sibling.block.stack(name)
            raise AdapterError(
                f"{sibling.describe()}, but each expert's {name} has {stack.inputs} inputs and {stack.outputs} "
                "outputs; was it trained on another base model?"
            )
        possible &= own

    if not possible:
        raise AdapterError(f"of the two updates of {pair.block.path}, one is transposed and one is not")
    if len(possible) > 1:
        if hints.never_transposes:
            return False
        raise AdapterError(
            f"{pair.block.path}.{projection} is square, so its update may be transposed, as PEFT wrote some up to "
            "0.19.0; a peft_version of 0.19.1 or later would settle that it is not, or save it for each expert"
        )
    (transposed,) = possible
    if transposed and not hints.names_its_writer:
        raise AdapterError(
            f"the update of {pair.block.path}.{projection} is transposed, and nothing says in which order its B has "
            "the experts; set lora_B_layout to rank_major if PEFT wrote it, or to grouped_by_expert for Megatron-Bridge"
        )
    return transposed


def _unflatten(pair: Pair, path: str, hints: ExpertHints, warnings: set[str]) -> tuple[Tensor, Tensor]:
    """Returns A [experts, rank, width] and B [experts, width, rank]."""
    if pair.a.dim() == 3:
        return pair.a, pair.b.permute(2, 0, 1)
    count = pair.block.part.count
    a = pair.a.unflatten(0, (count, -1))
    if _is_grouped(path, hints, warnings):
        return a, pair.b.unflatten(1, (count, -1)).transpose(0, 1)
    # One pass brings each expert's values together. As views, every expert would read all of B.
    return a, pair.b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()


def _is_grouped(path: str, hints: ExpertHints, warnings: set[str]) -> bool:
    """Whether each expert's columns of B lie together. In PEFT's order, each rank's do."""
    layout = hints.b_layout_of(path)
    if layout is None:
        is_early_unsloth = hints.unsloth_fixed and bool(hints.target_parameters)
        if is_early_unsloth:
            warnings.add(ASSUMED_GROUPED)
        return is_early_unsloth
    if layout not in ("rank_major", "grouped_by_expert"):
        raise AdapterError(
            f"its lora_B_layout for {path} is {quoted(layout)}, so the order of the experts in B is unknown; "
            "it must be rank_major or grouped_by_expert"
        )
    return bool(layout == "grouped_by_expert")
