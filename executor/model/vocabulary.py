"""The embedding and the head: the two layers in which an adapter can change single tokens, or add some.

Each rank has a range of the vocabulary, and counts ids from its start. The last rank also has the added tokens.
"""

import math
from collections.abc import Iterable, Sequence, Set

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.executor.model.adapter_pool import AdapterPool, Resident
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import Slices
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import AdapterRun, Segments, Span, adapter_runs, make_segments
from lorakeet.models.modules import Module
from lorakeet.models.sharding import Shard


class Embedding:
    def __init__(self, weights: Weights, module: Module, scale: float) -> None:
        architecture = weights.architecture
        self._kernels = weights.kernels
        self._parallel = weights.parallel
        self._shard = weights.shard
        self._scale = scale
        if architecture.embedding_scale_is_rounded:
            self._scale = float(torch.tensor(scale, dtype=self._kernels.dtype))
        self._entry = weights.directory_index(module)
        self.table = weights.token_table(module)

    def __call__(self, ids: Tensor, spans: Sequence[Span], adapters: AdapterPool) -> Tensor:
        if self._shard.size == 1:
            return self._look_up(ids, spans, adapters)
        # Every rank looks up the tokens that it has, and gives zeros for the others.
        own_ids = self._shard.token_ids(torch.iinfo(ids.dtype).max)
        is_own = (ids >= own_ids.start) & (ids < own_ids.stop)
        hidden = self._look_up((ids - own_ids.start) * is_own, spans, adapters)
        return self._parallel.all_reduce(hidden * is_own[:, None])

    def _look_up(self, ids: Tensor, spans: Sequence[Span], adapters: AdapterPool) -> Tensor:
        hidden = self._kernels.lookup(self.table, ids.clamp(max=self.table.outputs - 1))
        for slot, first, end in _runs_among(spans, adapters.embedding_slots):
            if any(adapters[slot].embedding_entries[self._entry]):
                tokens = slice(first, end)
                hidden[tokens] = self._adapt(hidden[tokens].float(), ids[tokens], adapters, slot)
        if self._scale != 1:
            hidden *= self._scale
        return hidden

    def _adapt(self, hidden: Tensor, ids: Tensor, adapters: AdapterPool, slot: int) -> Tensor:
        adapter = adapters[slot]
        entry = adapter.embedding_entries[self._entry]
        pool = adapters.pool
        base_tokens = self.table.outputs
        width = self.table.inputs

        if entry[Field.DENSE]:
            hidden = hidden + pool.read_rows(slot, entry[Field.DENSE], ids.clamp(max=base_tokens - 1), width)
        if entry[Field.ROWS]:
            listed_ids = adapter.embedding_rows
            places = torch.searchsorted(listed_ids, ids.long()).clamp(max=len(listed_ids) - 1)
            is_listed = listed_ids[places] == ids
            is_in_base = ids < base_tokens
            changes = pool.read_rows(slot, entry[Field.ROWS], places, width)
            hidden = hidden * is_in_base[:, None] + changes * is_listed[:, None]
        if entry[Field.RANK]:
            rank = entry[Field.RANK]
            tokens = base_tokens + _own_added_tokens(self._shard, adapter)
            shrunk = pool.read_columns(slot, entry[Field.A], rank, tokens, ids)
            b = pool.read(slot, entry[Field.B], rank, width).T
            scale = pool.directory[slot, self._entry, Field.SCALE].view(torch.float32)
            hidden = hidden + self._kernels.multiply(shrunk, b) * scale
        if entry[Field.GAIN]:
            hidden = hidden * (1 + pool.read(slot, entry[Field.GAIN], 1, width))
        return hidden


class Head:
    def __init__(self, weights: Weights, embedding: Embedding | None) -> None:
        """`embedding` is this executor's, if it has one."""
        architecture = weights.architecture
        self._architecture = architecture
        self._kernels = weights.kernels
        self._parallel = weights.parallel
        self._shard = weights.shard
        if embedding and architecture.tied:
            self._weight = embedding.table
        else:
            self._weight = weights.token_table(architecture.head)
        self._slices = Slices(weights.directory_index(architecture.head), (self._weight.outputs,))
        self._base_segments: Segments | None = None

    def __call__(self, hidden: Tensor, slots: Sequence[int], adapters: AdapterPool) -> Tensor:
        """Float32 logits [rows, the largest of their vocabularies]. An id that a row lacks is at minus infinity."""
        changing = adapters.head_slots.intersection(slots)
        added_tokens = max((adapters[slot].added_tokens for slot in changing), default=0)
        if changing:
            # An adapter that leaves the head alone runs here as the base model.
            adapting = {slot for slot in changing if any(adapters[slot].head_entry)}
            head_slots = [slot if slot in adapting else 0 for slot in slots]
            logits = self._adapted_logits(hidden, head_slots, adapters, added_tokens)
        else:
            logits = self._base_logits(hidden, adapters)
        if self._shard.size > 1:
            logits = self._gather(logits, self._architecture.vocab_size + added_tokens)
        return self._scale_and_cap(logits)

    def _base_logits(self, hidden: Tensor, adapters: AdapterPool) -> Tensor:
        """One step usually has as many rows as the last, and then has no segments to upload."""
        rows = hidden.shape[0]
        segments = self._base_segments
        if segments is None or segments.pool is not adapters.pool or segments.slots.shape[0] != rows:
            segments = make_segments(adapters.pool, [0] * rows, rank=0, dense=False)
            self._base_segments = segments
        return self._kernels.linear(hidden, self._weight, self._slices, segments).float()

    def _adapted_logits(self, hidden: Tensor, slots: Sequence[int], adapters: AdapterPool, added_tokens: int) -> Tensor:
        dense = any(adapters[slot].head_entry[Field.DENSE] for slot in set(slots) if slot)
        segments = make_segments(adapters.pool, slots, adapters.largest_rank(slots), dense)
        logits = self._kernels.linear(hidden, self._weight, self._slices, segments).float()
        if added_tokens and self._shard.has_added_tokens:
            logits = functional.pad(logits, (0, added_tokens), value=-math.inf)
        for slot, first, end in adapter_runs((slot, 1) for slot in slots):
            if adapters[slot].head_entry[Field.ROWS]:
                self._apply_listed_rows(logits[first:end], hidden[first:end], adapters, slot)
        return logits

    def _apply_listed_rows(self, logits: Tensor, hidden: Tensor, adapters: AdapterPool, slot: int) -> None:
        """A base token's listed row adds to its logit. An added token's starts from its shift, or else from 0."""
        adapter = adapters[slot]
        entry = adapter.head_entry
        ids = adapter.head_rows
        base_tokens = self._weight.outputs

        rows = adapters.pool.read(slot, entry[Field.ROWS], len(ids), self._weight.inputs)
        changes = self._kernels.multiply(hidden.float(), rows)
        if entry[Field.SHIFT]:
            tokens = base_tokens + _own_added_tokens(self._shard, adapter)
            shifts = adapters.pool.read(slot, entry[Field.SHIFT], 1, tokens)[:, ids]
        else:
            shifts = torch.zeros_like(changes)
        logits[:, ids] = logits[:, ids].where(ids < base_tokens, shifts) + changes

    def _gather(self, own_logits: Tensor, vocab_size: int) -> Tensor:
        """The collective needs pieces of one width, so each is padded, and cut again afterwards."""
        widths = [len(shard.token_ids(vocab_size)) for shard in self._parallel.stage_shards]
        pieces = self._parallel.all_gather(functional.pad(own_logits, (0, max(widths) - own_logits.shape[1])))
        return torch.cat([piece[:, :width] for piece, width in zip(pieces, widths, strict=True)], 1)

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        scale = self._architecture.logit_scale
        softcap = self._architecture.logit_softcap
        if scale == 1 and softcap is None:
            return logits
        adjusted = logits * scale
        if softcap is not None:
            adjusted = softcap * torch.tanh(adjusted / softcap)
        return adjusted.where(logits != -math.inf, -math.inf)


def _runs_among(spans: Sequence[Span], slots: Set[int]) -> Iterable[AdapterRun]:
    """Returns the runs of only these slots, of which there are usually none."""
    if not slots:
        return []
    return adapter_runs((span.slot if span.slot in slots else 0, span.count) for span in spans)


def _own_added_tokens(shard: Shard, adapter: Resident) -> int:
    return adapter.added_tokens if shard.has_added_tokens else 0
