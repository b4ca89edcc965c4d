"""Lays one rank's share of an adapter's terms out as a flat array of lines, with a directory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.pool import Field
from lorakeet.lora.packing.placing import Entries, Placement
from lorakeet.lora.packing.terms import Terms
from lorakeet.models.modules import Kind, Module
from lorakeet.models.sharding import ALL, Cut, Shard


class PackedShard(NamedTuple):
    weights: Tensor  # [lines, LINE]
    directory: Tensor  # [modules, len(Field)] int32
    embedding_rows: Tensor  # the id of each vector at an embedding's Field.ROWS, ascending, from the rank's first id
    head_rows: Tensor


def lay_out(changes: Sequence[Terms], shard: Shard, vocab_size: int, dtype: torch.dtype) -> PackedShard:
    architecture = shard.architecture
    token_ids = shard.token_ids(vocab_size)
    directory = np.zeros((len(architecture.modules), len(Field)), np.int32)
    placement = Placement(dtype)
    for terms in changes:
        if terms.module.name not in shard.modules:
            continue
        entry = directory[architecture.directory_index[terms.module.name]]
        if terms.experts:
            _enter_stack(entry, terms, shard, placement)
        else:
            _enter(entry, terms, _own_terms(terms, shard, token_ids), placement.place)

    return PackedShard(
        weights=placement.write(),
        directory=torch.from_numpy(directory),
        embedding_rows=_own_row_ids(changes, architecture.embeddings, token_ids),
        head_rows=_own_row_ids(changes, [architecture.head], token_ids),
    )


def _enter(
    entry: Entries, terms: Terms, own_terms: dict[Field, Tensor], place: Callable[[Module, Field, Tensor], int]
) -> None:
    if terms.lora:
        entry[Field.RANK] = terms.lora.rank
        entry.view(np.float32)[Field.SCALE] = terms.lora.scaling
    for field, vectors in own_terms.items():
        if len(vectors):
            entry[field] = place(terms.module, field, vectors)


def _enter_stack(entry: Entries, stack: Terms, shard: Shard, placement: Placement) -> None:
    own_experts = shard.experts_of(stack.module)
    table = np.zeros((len(own_experts), len(Field)), np.int32)
    for expert_entry, expert in zip(table, own_experts, strict=True):
        terms = stack.experts.get(expert)
        if terms:
            _enter(expert_entry, terms, _own_terms(terms, shard, token_ids=range(0)), placement.place_once)
    if table.any():
        entry[Field.RANK] = table[:, Field.RANK].max()
        entry[Field.EXPERTS] = placement.place_table(table)


def _own_terms(terms: Terms, shard: Shard, token_ids: range) -> dict[Field, Tensor]:
    cut = shard.cut(terms.module)
    if shard.size == 1 and cut.outputs is ALL:  # Even a lone rank may hold a module's outputs in another order.
        return terms.vectors
    return {field: _own_vectors(terms, field, cut, shard, token_ids) for field in terms.vectors}


def _own_vectors(terms: Terms, field: Field, cut: Cut, shard: Shard, token_ids: range) -> Tensor:
    """A gain is linear, so where the ranks' outputs are summed, each applies it to its own partial sum."""
    module = terms.module
    vectors = terms.vectors[field]
    outputs, inputs = cut
    if field is Field.ROWS:
        assert terms.row_ids is not None
        return vectors[_is_within(terms.row_ids, token_ids)]
    if field is Field.A:
        return vectors[:, inputs]
    if field is Field.DENSE and module.kind is Kind.EMBEDDING:
        return vectors[inputs][:, outputs]
    if field is Field.DENSE and module.kind is Kind.LINEAR:
        return vectors[outputs][:, inputs]
    if field is Field.SHIFT and not shard.adds_bias(module):
        return vectors[:0]
    return vectors[:, outputs]


def _own_row_ids(changes: Sequence[Terms], tables: Sequence[Module], token_ids: range) -> Tensor:
    """Those of `tables` that list rows all list the same ids."""
    for terms in changes:
        if terms.row_ids is not None and terms.module in tables:
            return terms.row_ids[_is_within(terms.row_ids, token_ids)] - token_ids.start
    return torch.empty(0, dtype=torch.int64)


def _is_within(ids: Tensor, token_ids: range) -> Tensor:
    return (ids >= token_ids.start) & (ids < token_ids.stop)
