"""Builds an adapter's low-rank updates from its tensors, and checks each against its module."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torch import Tensor

from lorakeet.common.config import MAX_RANK
from lorakeet.common.errors import AdapterError, UnsupportedAdapterError
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.config.adapter_config import Scale
from lorakeet.lora.keys import Role
from lorakeet.lora.tensors import Matched, check_shape, output_rows, output_size, row_count
from lorakeet.lora.weights import LoRALayerWeights, PackedLoRALayerWeights
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Fused, Kind, Unit, members

LOW_RANK_ROLES = (Role.A, Role.B, Role.LORA_BIAS, Role.MAGNITUDE)


@dataclass
class Factors:
    """The tensors of one low-rank update."""

    path: str  # as the adapter spells it
    unit: Unit
    tensors: dict[Role, Tensor] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return row_count(self.tensors[Role.A])


def read_loras(
    matched: Iterable[Matched], config: AdapterConfig, architecture: Architecture, vocab_size: int
) -> dict[str, LoRALayerWeights]:
    """By module. `vocab_size` counts the adapter's added tokens."""
    updates = _group(matched)
    if architecture.tied and config.ensure_weight_tying:
        _tie_head_to_embedding(updates, architecture)
    for factors in updates.values():
        _check_roles(factors, config, architecture)
        _check_shapes(factors, architecture, vocab_size)
    _check_one_rank_for_each_path(updates.values())

    scales = config.scales({factors.path: factors.rank for factors in updates.values()})
    loras: list[LoRALayerWeights] = []
    for factors in updates.values():
        lora = _as_lora(factors, scales[factors.path])
        if isinstance(factors.unit, Fused):
            loras += filter(None, _split(lora, factors.unit).parts)
        else:
            loras.append(lora)
    return {lora.module_name: lora for lora in loras}


def _group(matched: Iterable[Matched]) -> dict[str, Factors]:
    updates: dict[str, Factors] = {}
    for item in matched:
        if item.key.role in LOW_RANK_ROLES:
            factors = updates.setdefault(item.unit.name, Factors(item.key.path, item.unit))
            factors.tensors[item.key.role] = item.tensor
    return updates


def _check_one_rank_for_each_path(updates: Iterable[Factors]) -> None:
    """Experts that share a factor share its path too, and so its scale."""
    ranks: dict[str, int] = {}
    for factors in updates:
        if ranks.setdefault(factors.path, factors.rank) != factors.rank:
            raise AdapterError(f"the updates that share {factors.path} have different ranks")


def _tie_head_to_embedding(updates: dict[str, Factors], architecture: Architecture) -> None:
    """The head is the embedding transposed, so its factors change places."""
    head = architecture.head
    embedding = updates.get(architecture.embedding.name)
    if embedding is None or head.name in updates:
        return
    if Role.A in embedding.tensors and Role.B in embedding.tensors:
        tensors = {Role.A: embedding.tensors[Role.B].t(), Role.B: embedding.tensors[Role.A].t()}
        updates[head.name] = Factors(head.name, head, tensors)


def _check_roles(factors: Factors, config: AdapterConfig, architecture: Architecture) -> None:
    path = factors.path
    roles = factors.tensors.keys()
    module = members(factors.unit)[0]
    if module.kind is Kind.NORM:
        raise AdapterError(f"{path} is a norm, and cannot have a low-rank update")
    if module.kind is not Kind.LINEAR and module not in architecture.embeddings:
        raise UnsupportedAdapterError(f"{path} is not a linear layer, so it can be saved whole but not adapted by LoRA")

    for needed in (Role.A, Role.B):
        if needed not in roles:
            raise AdapterError(f"{path} has {next(iter(roles)).value} but no {needed.value}")
    if config.use_dora and Role.MAGNITUDE not in roles:
        raise AdapterError(f"use_dora is true, but {path} has no lora_magnitude_vector")
    if not config.use_dora and Role.MAGNITUDE in roles:
        raise AdapterError(f"use_dora is false, but {path} has a lora_magnitude_vector")
    may_have_bias = config.lora_bias and not config.use_dora and module.kind is Kind.LINEAR
    if Role.LORA_BIAS in roles and not may_have_bias:
        raise AdapterError(f"{path} has lora_B.bias, which needs lora_bias, a linear layer and no use_dora")


def _check_shapes(factors: Factors, architecture: Architecture, vocab_size: int) -> None:
    rank = factors.rank
    inputs = members(factors.unit)[0].inputs
    outputs = output_size(factors.unit)
    # With added tokens, a factor over the vocabulary may cover them or not.
    if factors.unit in architecture.embeddings:
        covers_the_base_table = factors.tensors[Role.A].shape[1:] == (inputs,) and vocab_size >= architecture.vocab_size
        if not covers_the_base_table:
            inputs = vocab_size
    if factors.unit is architecture.head:
        kept_tokens = min(architecture.vocab_size, vocab_size)
        outputs = kept_tokens if row_count(factors.tensors[Role.B]) == kept_tokens else vocab_size

    shapes = {Role.A: (rank, inputs), Role.B: (outputs, rank), Role.LORA_BIAS: (outputs,), Role.MAGNITUDE: (outputs,)}
    for role, tensor in factors.tensors.items():
        if role is Role.MAGNITUDE:
            tensor = tensor.flatten()
        check_shape(f"{factors.path}.{role.value}", tensor, shapes[role])
    if rank > MAX_RANK:
        raise UnsupportedAdapterError(f"{factors.path} has rank {rank}, past the limit of {MAX_RANK}")


def _as_lora(factors: Factors, scale: Scale) -> LoRALayerWeights:
    lora = LoRALayerWeights(
        module_name=factors.unit.name,
        rank=factors.rank,
        lora_alpha=scale.alpha,
        lora_a=factors.tensors[Role.A],
        lora_b=factors.tensors[Role.B],
        scaling=scale.scaling,
        bias=factors.tensors.get(Role.LORA_BIAS),
    )
    if Role.MAGNITUDE in factors.tensors:
        lora.magnitude = factors.tensors[Role.MAGNITUDE].flatten()
    return lora


def _split(whole: LoRALayerWeights, layer: Fused) -> PackedLoRALayerWeights:
    """One update of a whole fused layer is an update of each of its modules, all with the same A."""
    parts = []
    for module, rows in output_rows(layer):
        part = replace(whole, module_name=module.name, lora_b=whole.lora_b[rows])
        if whole.bias is not None:
            part.bias = whole.bias[rows]
        if whole.magnitude is not None:
            part.magnitude = whole.magnitude[rows]
        parts.append(part)
    return PackedLoRALayerWeights.pack(parts)
