"""The embedding and the head: the two layers in which an adapter can change single tokens, or add some.

Each rank has a range of the vocabulary, and counts ids from its start. The last rank also has the added tokens.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import Slices
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import Span, adapter_runs, make_segments
from lorakeet.loading.spec import EMBEDDING, HEAD


class Embedding:
    def __init__(self, weights: Weights) -> None:
        self._kernels, self._parallel, self._part = (
            weights.kernels,
            weights.parallel,
            weights.spec.modules[EMBEDDING].part,
        )
        self.table = weights.table(EMBEDDING)

    def __call__(self, ids: Tensor, spans: Sequence[Span], adapters: AdapterPool) -> Tensor:
        shard = self._parallel.shard
        if shard.size > 1:
            mine = (ids >= shard.vocabulary.start) & (ids < (shard.vocabulary.stop or math.inf))
            ids = (ids - shard.vocabulary.start) * mine
        hidden = self._kernels.lookup(self.table, ids.clamp(max=self.table.outputs - 1))
        for slot, first, end in adapter_runs((span.slot, span.count) for span in spans):
            if any(adapters[slot].embedding):
                tokens = slice(first, end)
                hidden[tokens] = self._adapt(hidden[tokens].float(), ids[tokens], adapters, slot)
        return self._parallel.all_reduce(hidden * mine[:, None]) if shard.size > 1 else hidden

    def _adapt(self, hidden: Tensor, ids: Tensor, adapters: AdapterPool, slot: int) -> Tensor:
        adapter, pool = adapters[slot], adapters.pool
        entry, vocab, width = adapter.embedding, self.table.outputs, self.table.inputs
        if entry[Field.DENSE]:
            hidden = hidden + pool.read_rows(slot, entry[Field.DENSE], ids.clamp(max=vocab - 1), width)
        if entry[Field.ROWS]:
            listed = adapter.embedding_rows
            at = torch.searchsorted(listed, ids.long()).clamp(max=len(listed) - 1)
            changes = pool.read_rows(slot, entry[Field.ROWS], at, width)
            hidden = hidden * (ids < vocab)[:, None] + changes * (listed[at] == ids)[:, None]
        if rank := entry[Field.RANK]:
            size = vocab + adapter.added_tokens * (self._parallel.shard.vocabulary.stop is None)
            low = pool.read_columns(slot, entry[Field.A], rank, size, ids)
            scale = pool.directory[slot, self._part, Field.SCALE].view(torch.float32)
            hidden = hidden + self._kernels.multiply(low, pool.read(slot, entry[Field.B], rank, width).T) * scale
        if entry[Field.GAIN]:
            hidden = hidden * (1 + pool.read(slot, entry[Field.GAIN], 1, width))
        return hidden


class Head:
    def __init__(self, weights: Weights, embedding: Embedding | None) -> None:
        self._kernels, self._parallel, self._spec = weights.kernels, weights.parallel, weights.spec
        self._weight = embedding.table if embedding and weights.spec.tied else weights.table(HEAD)
        self._slices = Slices(weights.spec.modules[HEAD].part, (self._weight.outputs,))

    def __call__(self, hidden: Tensor, slots: Sequence[int], adapters: AdapterPool) -> Tensor:
        """Float32 logits [rows, the largest of their vocabularies]. An id that a row lacks is at minus infinity."""
        added = max((adapters[slot].added_tokens for slot in set(slots) if slot), default=0)
        logits, ranks, vocab = (
            self._own_logits(hidden, slots, adapters, added),
            self._parallel.shard.size,
            self._spec.vocab_size,
        )
        if ranks > 1:
            pieces = self._parallel.all_gather(
                functional.pad(logits, (0, -(-vocab // ranks) + added - logits.shape[1]))
            )
            widths = [vocab * (rank + 1) // ranks - vocab * rank // ranks for rank in range(ranks)]
            widths[-1] += added
            logits = torch.cat([piece[:, :width] for piece, width in zip(pieces, widths, strict=True)], 1)
        scale = self._spec.logit_scale
        return logits if scale == 1 else (logits * scale).where(logits != -math.inf, -math.inf)

    def _own_logits(self, hidden: Tensor, slots: Sequence[int], adapters: AdapterPool, added: int) -> Tensor:
        adapted = [slot if slot and any(adapters[slot].head) else 0 for slot in slots]
        segments = make_segments(adapters.pool, adapted, adapters.largest_rank(adapted))
        logits = self._kernels.linear(hidden, self._weight, self._slices, segments).float()
        vocab, pool, has_added = self._weight.outputs, adapters.pool, self._parallel.shard.vocabulary.stop is None
        if added and has_added:
            logits = functional.pad(logits, (0, added), value=-math.inf)
        for slot, first, end in adapter_runs((slot, 1) for slot in adapted):
            entry, ids, rows = adapters[slot].head, adapters[slot].head_rows, slice(first, end)
            if entry[Field.ROWS]:
                listed = pool.read(slot, entry[Field.ROWS], len(ids), self._weight.inputs)
                changes = self._kernels.multiply(hidden[rows].float(), listed)
                shift, size = entry[Field.SHIFT], vocab + adapters[slot].added_tokens * has_added
                start = pool.read(slot, shift, 1, size)[:, ids] if shift else torch.zeros_like(changes)
                logits[rows, ids] = logits[rows, ids].where(ids < vocab, start) + changes
        return logits
