"""The terms of the embedding and the head, where an adapter can also change single rows, or add some."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.pool import Field
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.lora.overrides import Overrides
from lorakeet.lora.packing.terms import Terms, difference, dora_gain
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.modules import Module

MAX_LISTED_SHARE = 0.25  # If more of the base's rows than this have changed, a dense term holds them all.


def embedding_terms(module: Module, lora: LoRALayerWeights | None, overrides: Overrides, base: Checkpoint) -> Terms:
    terms = Terms(module, lora)
    if lora is None and not _has_own_rows(module, overrides):
        return terms
    table = _add_changed_rows(terms, overrides, base)
    if lora is None:
        return terms

    terms.vectors[Field.A] = _padded(lora.lora_a.float(), len(table))
    terms.vectors[Field.B] = lora.lora_b.T
    if lora.magnitude is not None:
        terms.vectors[Field.GAIN] = dora_gain(lora, table[: lora.input_dim].T)[None]
    return terms


def head_terms(module: Module, lora: LoRALayerWeights | None, overrides: Overrides, base: Checkpoint) -> Terms:
    terms = _adapted_head(module, lora, overrides, base)
    if overrides.vocab_size < module.outputs:  # The ids that the adapter dropped must have no probability.
        shift = terms.vectors.setdefault(Field.SHIFT, torch.zeros(1, module.outputs))
        shift[:, overrides.vocab_size :] = -math.inf
    return terms


def _adapted_head(module: Module, lora: LoRALayerWeights | None, overrides: Overrides, base: Checkpoint) -> Terms:
    """The head's kernel covers the base vocabulary. What it leaves out is folded into the listed rows."""
    terms = Terms(module, lora)
    if lora is None and not _has_own_rows(module, overrides):
        return terms
    table = _add_changed_rows(terms, overrides, base)
    if lora is None:
        return terms

    base_tokens = module.outputs
    ids = terms.row_ids
    terms.vectors[Field.A] = lora.lora_a
    terms.vectors[Field.B] = _padded(lora.lora_b.T, len(table))[:, :base_tokens]
    if ids is not None:
        is_added = ids >= base_tokens
        b_of_added = _padded(lora.lora_b.float().T, len(table)).T[ids] * is_added[:, None]
        terms.vectors[Field.ROWS] += lora.scaling * b_of_added @ lora.lora_a.float()
    if lora.magnitude is not None:
        gain = _padded(dora_gain(lora, table[: lora.output_dim]), len(table))
        terms.vectors[Field.GAIN] = gain[None, :base_tokens]
        if ids is not None:
            terms.vectors[Field.ROWS] *= 1 + gain[ids, None]
    if lora.bias is not None:
        terms.vectors[Field.SHIFT] = _padded(lora.bias.float() * lora.scaling, len(table))[None]
    return terms


def _has_own_rows(module: Module, overrides: Overrides) -> bool:
    return overrides.weight(module) is not None or module.name in overrides.rows


def _add_changed_rows(terms: Terms, overrides: Overrides, base: Checkpoint) -> Tensor:
    """Lists the changed rows as differences, and the added ones whole. Returns the table as the adapter sees it."""
    original = base.weight(terms.module)
    base_tokens = len(original)
    if not _has_own_rows(terms.module, overrides) and overrides.vocab_size <= base_tokens:
        return original

    table, is_own = _overridden_table(original, terms.module, overrides)
    changes = torch.cat([difference(table[:base_tokens], original), table[base_tokens:]])
    is_listed = torch.cat([changes[:base_tokens].any(1), is_own[base_tokens:]])
    if is_listed[:base_tokens].sum() > MAX_LISTED_SHARE * base_tokens:
        terms.vectors[Field.DENSE] = changes[:base_tokens]
        is_listed[:base_tokens] = False
    if is_listed.any():
        terms.row_ids = is_listed.nonzero()[:, 0]
        terms.vectors[Field.ROWS] = changes[terms.row_ids]
    return table


def _overridden_table(original: Tensor, module: Module, overrides: Overrides) -> tuple[Tensor, Tensor]:
    """The float32 table with the adapter's added tokens, and for each row whether the adapter gave it."""
    added_tokens = max(0, overrides.vocab_size - len(original))
    table = functional.pad(original.float(), (0, 0, 0, added_tokens))
    is_own = torch.zeros(len(table), dtype=torch.bool)
    saved = overrides.weight(module)
    if saved is not None:
        table[: len(saved)] = saved.float()
        is_own[: len(saved)] = True
    rows = overrides.rows_of(module)
    if rows:
        table[list(rows)] = torch.stack([row.float() for row in rows.values()])
        is_own[list(rows)] = True
    return table, is_own


def _padded(by_token: Tensor, vocab_size: int) -> Tensor:
    """Fills the last axis with zeros for the tokens that a factor does not cover."""
    return functional.pad(by_token, (0, vocab_size - by_token.shape[-1]))
