"""How one replica's executors divide the model. The base's weights and every adapter's are cut by the same splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.common.errors import StartupError
from lorakeet.models.architecture import Architecture, by_name
from lorakeet.models.modules import Axis, Kind, Module, Scope, Section, Split, Unit
from lorakeet.models.parts import Attention, GatedDeltaNet

Indices = slice | Tensor
ALL = slice(None)


class Cut(NamedTuple):
    """A rank's share of a module. It cuts W on both axes, a LoRA's B by outputs, and its A by inputs."""

    outputs: Indices = ALL
    inputs: Indices = ALL


class KVSharing(NamedTuple):
    """Whose keys and values one attention reads, as its stage sees it."""

    cache_name: str
    stores: bool  # They are its own, or they come from an earlier stage and it is the first here to read them.
    is_read_by_later_stages: bool


@dataclass(frozen=True)
class Shard:
    """One executor's share: of its stage's `layers`, the piece that goes to `rank` among `size` ranks."""

    architecture: Architecture
    layers: range
    rank: int = 0
    size: int = 1
    expert_groups: int = 1  # Neighbouring ranks form a group, which has its own experts and divides each of them.

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.architecture.layers)

    @property
    def has_added_tokens(self) -> bool:
        """Whether the tokens that adapters add to the vocabulary are this rank's."""
        return self.rank == self.size - 1

    @cached_property
    def modules(self) -> dict[str, Module]:
        """Those that this executor's stage runs."""
        architecture = self.architecture
        units: list[Unit] = []
        if self.is_first:
            units += [*architecture.input_units, *architecture.visual_modules.values()]
        for index in self.layers:
            units += architecture.stack.units_of(index)
        if self.is_last:
            units += [architecture.final_norm.module(architecture.scope), architecture.head]
        return by_name(units)

    def kv_sharing(self, attention: Attention, scope: Scope) -> KVSharing:
        """Every stage keeps its own cache of the keys and values that it reads."""
        name = self.architecture.stack.cache_name(attention, scope)
        is_first_reader = self._kv_from_earlier_stages.get(name) == (attention, scope)
        return KVSharing(
            cache_name=name,
            stores=attention.kv_source is None or is_first_reader,
            is_read_by_later_stages=name in self._kv_for_later_stages,
        )

    @cached_property
    def _kv_from_earlier_stages(self) -> dict[str, tuple[Attention, Scope]]:
        return self.architecture.stack.borrowed_kv(self.layers.start)

    @cached_property
    def _kv_for_later_stages(self) -> dict[str, tuple[Attention, Scope]]:
        return self.architecture.stack.borrowed_kv(self.layers.stop)

    def token_ids(self, vocab_size: int) -> range:
        """This rank's ids, in a vocabulary that may have added tokens."""
        own = self.share_of(self.architecture.vocab_size)
        return range(own.start, vocab_size if self.has_added_tokens else own.stop)

    def share_of(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def units_of(self, count: int) -> slice:
        """This rank's share of `count` units, such as KV heads. With fewer units than ranks, several repeat each."""
        share = self.share_of(count)
        return slice(share.start, max(share.stop, share.start + 1))

    def experts_of(self, stack: Module) -> range:
        """Those that this rank has a share of."""
        group = self.rank * self.expert_groups // self.size
        return range(stack.experts * group // self.expert_groups, stack.experts * (group + 1) // self.expert_groups)

    def stored_modules(self, module: Module) -> list[Module]:
        """As `Module.stored_modules`, without other ranks' experts."""
        if module.kind is Kind.STACK:
            return [module.expert(index) for index in self.experts_of(module)]
        return [module]

    def cut(self, module: Module) -> Cut:
        return self._among_holders(module)._cut(module)

    def _cut(self, module: Module) -> Cut:
        if module.split is None:
            return Cut()
        if module.split.gates_first:
            return Cut(outputs=self._gates_first(module.split))
        if self.size == 1:
            return Cut()
        if module.split.axis is Axis.OUTPUTS:
            return Cut(outputs=self._indices(module.split))
        return Cut(inputs=self._indices(module.split))

    def fraction_of(self, module: Module) -> float:
        """How much of a module's weight this rank holds, if it holds any."""
        if module.split is None:
            return 1
        own = 0
        for section in module.split.sections:
            units = self._among_holders(module).units_of(section.count)
            own += (units.stop - units.start) * section.width
        return own / sum(section.size for section in module.split.sections)

    def adds_bias(self, module: Module) -> bool:
        """Where the ranks' outputs are summed, only one of them may add the bias."""
        return self._among_holders(module).rank == 0 or not module.is_summed_over_ranks

    def _among_holders(self, module: Module) -> "Shard":
        """This rank, as one of those that divide a module."""
        if module.split and module.split.of_expert:
            return self._within_group
        return self

    @cached_property
    def _within_group(self) -> "Shard":
        size = self.size // self.expert_groups
        return replace(self, rank=self.rank % size, size=size, expert_groups=1)

    def _indices(self, split: Split) -> Indices:
        starts = accumulate((section.size for section in split.sections), initial=0)
        pieces = [self._piece(section, start) for section, start in zip(split.sections, starts, strict=False)]
        if len(pieces) > 1:
            return torch.cat([torch.arange(piece.start, piece.stop) for piece in pieces])
        if split.extensible and self.has_added_tokens:
            return slice(pieces[0].start, None)
        return pieces[0]

    def _gates_first(self, split: Split) -> Tensor:
        (section,) = split.sections
        own_units = torch.arange(section.size).view(section.count, 2, -1)[self.units_of(section.count)]
        gated, gates = own_units.unbind(1)
        return torch.cat([gates, gated]).flatten()

    def _piece(self, section: Section, start: int) -> slice:
        units = self.units_of(section.count)
        return slice(start + units.start * section.width, start + units.stop * section.width)


def plan_shards(
    architecture: Architecture,
    tensor: int = 1,
    pipeline: int = 1,
    stage_layers: Sequence[int] = (),
    expert_groups: int = 1,
) -> list[Shard]:
    """The shard of each executor of a replica, stage by stage."""
    _check_tensor_parallel(architecture, tensor)
    _check_expert_parallel(architecture, tensor, expert_groups)
    stages = _stages(len(architecture.layers), pipeline, stage_layers)
    return [Shard(architecture, layers, rank, tensor, expert_groups) for layers in stages for rank in range(tensor)]


def _check_tensor_parallel(architecture: Architecture, ranks: int) -> None:
    every_heads = [branch.heads for branch in architecture.branches if isinstance(branch, Attention | GatedDeltaNet)]
    for heads in every_heads:
        if heads.divide_among(ranks):
            continue
        sizes = range(1, heads.query + 1)
        possible = [size for size in sizes if all(other.divide_among(size) for other in every_heads)]
        raise StartupError(
            f"--tensor-parallel {ranks} does not divide the model's {heads.query} heads and {heads.kv} KV heads; "
            f"these sizes would: {', '.join(map(str, possible))}"
        )


def _check_expert_parallel(architecture: Architecture, ranks: int, groups: int) -> None:
    if groups > 1 and not architecture.mixtures:
        raise StartupError("--expert-parallel needs a mixture of experts, and this model is dense")
    if ranks % groups:
        raise StartupError(f"--expert-parallel {groups} does not divide --tensor-parallel {ranks}")
    for part, _ in architecture.mixtures.values():
        if groups > part.count:
            raise StartupError(f"--expert-parallel {groups} is more than the model's {part.count} experts")
        if ranks // groups > part.inner.count:
            raise StartupError(
                f"an expert can be divided among {part.inner.count} executors at most, not {ranks // groups}; "
                "use --expert-parallel"
            )


def _stages(layers: int, pipeline: int, stage_layers: Sequence[int]) -> list[range]:
    if pipeline > layers:
        raise StartupError(f"--pipeline-parallel {pipeline} is more than the model's {layers} layers")
    if not stage_layers:
        # Earlier stages take the odd layers, since the last has the head.
        even, odd = divmod(layers, pipeline)
        stage_layers = [even + 1] * odd + [even] * (pipeline - odd)
    if len(stage_layers) != pipeline or sum(stage_layers) != layers or min(stage_layers) < 1:
        raise StartupError(f"--pipeline-layers needs {pipeline} positive counts that add up to {layers} layers")
    return [range(start, stop) for start, stop in pairwise(accumulate(stage_layers, initial=0))]
