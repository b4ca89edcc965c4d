"""Writes every adapter form in the few terms that kernels know (kernels/pool.py), as one flat array for each rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.common.errors import UnsupportedAdapterError
from lorakeet.kernels.pool import Field
from lorakeet.link.plan import AdapterHandles, Handle
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.packing.joining import whole_update
from lorakeet.lora.packing.layout import PackedShard, lay_out
from lorakeet.lora.packing.terms import Terms, difference, layer_terms, stack_terms
from lorakeet.lora.packing.token_tables import token_table_terms
from lorakeet.lora.weights import LoRALayerWeights, PackedLoRALayerWeights
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Fused, Kind, Module, Unit, members
from lorakeet.models.sharding import Shard


@dataclass(frozen=True)
class PackedAdapter:
    shards: list[PackedShard]
    added_tokens: int

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard]

    @property
    def size(self) -> int:
        """Its bytes in an executor's pool. Every rank gives it the same pages."""
        return max(shard.weights.nbytes for shard in self.shards)

    @property
    def is_empty(self) -> bool:
        return not any(shard.directory.any() for shard in self.shards)

    def handles_by_rank(self, written: Sequence[Handle]) -> list[AdapterHandles]:
        """Each rank's handles, given where `tensors` were written."""
        per_rank = len(PackedShard._fields)
        by_rank = []
        for first in range(0, len(written), per_rank):
            weights, directory, embedding_rows, head_rows = written[first : first + per_rank]
            by_rank.append(AdapterHandles(self.added_tokens, weights, directory, embedding_rows, head_rows))
        return by_rank


def pack(model: LoRAModel, shards: Sequence[Shard], base: Checkpoint, dtype: torch.dtype) -> PackedAdapter:
    architecture = shards[0].architecture
    changes = [terms for terms in _terms_by_module(model, architecture, base, dtype) if terms.vectors or terms.experts]
    if model.invocation_tokens:
        _check_inactive_before_invocation(model, changes, base)
    vocab_size = max(architecture.vocab_size, model.overrides.vocab_size)
    packed_shards = [lay_out(changes, shard, vocab_size, dtype) for shard in shards]
    return PackedAdapter(packed_shards, added_tokens=vocab_size - architecture.vocab_size)


def _terms_by_module(
    model: LoRAModel, architecture: Architecture, base: Checkpoint, dtype: torch.dtype
) -> Iterator[Terms]:
    """They come in the directory's order, so what one product reads lies together in the pool."""
    tables = token_table_terms(model, architecture, base, dtype)
    for unit in architecture.units:
        if unit.name in tables:
            yield tables[unit.name]
            continue
        if isinstance(unit, Module) and unit.kind is Kind.STACK:
            yield stack_terms(unit, model.loras, model.overrides, base)
            continue
        for module, lora in zip(members(unit), _updates(unit, model, base), strict=True):
            yield layer_terms(module, lora, model.overrides, base)


def _updates(unit: Unit, model: LoRAModel, base: Checkpoint) -> Sequence[LoRALayerWeights | None]:
    loras = [whole_update(module, model, base) for module in members(unit)]
    if isinstance(unit, Fused) and any(loras):
        return PackedLoRALayerWeights.pack(loras).parts
    return loras


def _check_inactive_before_invocation(model: LoRAModel, changes: Sequence[Terms], base: Checkpoint) -> None:
    """This needs the base's values, since PEFT also saves copies of them that change nothing."""
    changes_weights = any(Field.DENSE in terms.vectors or Field.ROWS in terms.vectors for terms in changes)
    changes_biases = any(
        difference(tensor, base.tensor(str(parameter))).any()
        for parameter, tensor in model.overrides.parameters.items()
        if parameter.name == "bias"
    )
    if changes_weights or changes_biases:
        raise UnsupportedAdapterError(
            "alora_invocation_tokens cannot go with modules_to_save, trained biases or changed token rows, "
            "which would alter the model before the invocation"
        )
