"""The terms of the embeddings and the head, where an adapter can also change single rows, or add some."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.pool import Field
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.packing.table_view import TableView
from lorakeet.lora.packing.terms import Terms, dora_gain
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.architecture import Architecture

MAX_LISTED_SHARE = 0.25  # If more of the base's rows than this have changed, a dense term holds them all.


def token_table_terms(
    model: LoRAModel, architecture: Architecture, base: Checkpoint, dtype: torch.dtype
) -> dict[str, Terms]:
    """By module. A dense term is made in the pool's `dtype`, since it is as large as its table."""
    overrides = model.overrides
    added_tokens = max(0, overrides.vocab_size - architecture.vocab_size)
    embeddings = []
    for module in architecture.embeddings:
        table = TableView(module, overrides, base, added_tokens)
        embeddings.append(_embedding_terms(table, model, dtype))
    _list_the_same_ids(embeddings, has_added_tokens=added_tokens > 0)

    head = _head_terms(TableView(architecture.head, overrides, base, added_tokens), model, dtype)
    _forbid_dropped_ids(head, overrides.vocab_size)
    return {terms.module.name: terms for terms in (*embeddings, head)}


def _embedding_terms(table: TableView, model: LoRAModel, dtype: torch.dtype) -> Terms:
    lora = model.loras.get(table.module.name)
    terms = Terms(table.module, lora)
    _add_changed_rows(terms, table, dtype)
    if lora:
        terms.vectors[Field.A] = _padded(lora.lora_a.float(), table.vocab_size)
        terms.vectors[Field.B] = lora.lora_b.T

    factors = torch.full((1, table.width), model.overrides.table_factors.get(table.module.name, 1.0))
    if lora and lora.magnitude is not None:
        factors *= lora.magnitude.float() / _column_norms(table, lora)
    if (factors != 1).any():
        terms.vectors[Field.GAIN] = factors - 1
    return terms


def _column_norms(table: TableView, lora: LoRALayerWeights) -> Tensor:
    """DoRA takes an embedding's norms over its tokens."""
    a = lora.lora_a.float()
    b = lora.lora_b.float()
    squares = torch.zeros(table.width)
    for ids in table.split(torch.arange(lora.input_dim)):
        merged = torch.addmm(table.rows(ids), a[:, ids].T, b.T, alpha=lora.scaling * lora.norm_factor)
        squares += merged.square().sum(0)
    return squares.sqrt()


def _list_the_same_ids(embeddings: Sequence[Terms], has_added_tokens: bool) -> None:
    """The executor keeps one list of ids for all the embeddings, and an added token needs a row in each."""
    own_ids = [terms.row_ids for terms in embeddings if terms.row_ids is not None]
    if not own_ids:
        return
    all_ids = torch.cat(own_ids).unique()
    for terms in embeddings:
        if terms.row_ids is None and not has_added_tokens:
            continue
        rows = torch.zeros(len(all_ids), terms.module.outputs)
        if terms.row_ids is not None:
            rows[torch.searchsorted(all_ids, terms.row_ids)] = terms.vectors[Field.ROWS]
        terms.vectors[Field.ROWS] = rows
        terms.row_ids = all_ids


def _head_terms(table: TableView, model: LoRAModel, dtype: torch.dtype) -> Terms:
    """The head's kernel covers the base vocabulary. What it leaves out is folded into the listed rows."""
    lora = model.loras.get(table.module.name)
    terms = Terms(table.module, lora)
    _add_changed_rows(terms, table, dtype)
    if lora is None:
        return terms

    base_tokens = table.base_tokens
    ids = terms.row_ids
    terms.vectors[Field.A] = lora.lora_a
    terms.vectors[Field.B] = _padded(lora.lora_b.T, table.vocab_size)[:, :base_tokens]
    if ids is not None:
        is_added = ids >= base_tokens
        b_of_added = _padded(lora.lora_b.float().T, table.vocab_size).T[ids] * is_added[:, None]
        terms.vectors[Field.ROWS] += lora.scaling * b_of_added @ lora.lora_a.float()
    if lora.magnitude is not None:
        gain = _padded(_head_gain(table, lora), table.vocab_size)
        terms.vectors[Field.GAIN] = gain[None, :base_tokens]
        if ids is not None:
            terms.vectors[Field.ROWS] *= 1 + gain[ids, None]
    if lora.bias is not None:
        terms.vectors[Field.SHIFT] = _padded(lora.bias.float() * lora.scaling, table.vocab_size)[None]
    return terms


def _head_gain(table: TableView, lora: LoRALayerWeights) -> Tensor:
    assert lora.magnitude is not None
    gains = []
    for ids in table.split(torch.arange(lora.output_dim)):
        piece = replace(lora, lora_b=lora.lora_b[ids], magnitude=lora.magnitude[ids])
        gains.append(dora_gain(piece, table.rows(ids)))
    return torch.cat(gains)


def _forbid_dropped_ids(head: Terms, vocab_size: int) -> None:
    base_tokens = head.module.outputs
    if vocab_size < base_tokens:
        shift = head.vectors.setdefault(Field.SHIFT, torch.zeros(1, base_tokens))
        shift[:, vocab_size:] = -math.inf


def _add_changed_rows(terms: Terms, table: TableView, dtype: torch.dtype) -> None:
    """Lists the changed rows as differences, and the added ones whole."""
    changed_ids = table.changed_ids()
    if len(changed_ids) > MAX_LISTED_SHARE * table.base_tokens:
        terms.vectors[Field.DENSE] = table.differences(torch.arange(table.base_tokens), dtype)
        listed_ids = table.added_ids
    else:
        listed_ids = torch.cat([changed_ids, table.added_ids])
    if len(listed_ids):
        terms.row_ids = listed_ids
        terms.vectors[Field.ROWS] = table.differences(listed_ids, torch.float32)


def _padded(by_token: Tensor, vocab_size: int) -> Tensor:
    """Fills the last axis with zeros for the tokens that a factor does not cover."""
    return functional.pad(by_token, (0, vocab_size - by_token.shape[-1]))
