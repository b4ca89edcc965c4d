"""From a step's final hidden states to what its requests asked for: tokens, scores and pooled vectors."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.rows import UNSCORED, Rows
from lorakeet.executor.step.scores import Scores, to_sampled_logprobs
from lorakeet.executor.step.uploads import upload_together
from lorakeet.kernels.interface import Draws, Kernels
from lorakeet.kernels.records import Integers
from lorakeet.kernels.step import upload
from lorakeet.link.chunks import ChunkColumns, PackedChunks, split_by_chunk
from lorakeet.link.plan import Masks, Plan, Pooling, Result, Score

SCORED_AT_ONCE = 128  # prompt tokens, each of which needs a row of logits

ReceiveMasks = Callable[[], Masks]  # waits for the masks of the plan that is running


class ScoreBatch(NamedTuple):
    """Scores that were computed together."""

    chunk_indices: Sequence[int]  # for each score, the chunk of the plan that it belongs to
    scores: Scores


class DrawTable(NamedTuple):
    """The tokens to be sampled, in order. The late draws come last."""

    chunk_indices: Integers
    slots: Integers
    rows: Integers
    positions: Integers  # where each sampled token goes in its row
    sources: Integers  # the tokens of the step whose hidden states give the logits. The late draws have none.


@dataclass
class Outcome:
    """A step's output, which on a GPU is ready only once the device has caught up."""

    plan: Plan
    tokens: Tensor | None = None  # each chunk's samples in turn
    drawn: Tensor | None = None  # the same tokens, on the device
    scores: list[ScoreBatch] = field(default_factory=list)
    vectors: dict[int, Tensor] = field(default_factory=dict)  # by chunk
    read_proposals: Callable[[], dict[int, list[int]]] = dict  # by chunk, once the device is done
    done: torch.cuda.Event | None = None
    mask_wait_seconds: float = 0.0

    def sampled(self) -> list[int]:
        """Waits for the device, and returns the sampled tokens of all chunks in turn."""
        if self.done is not None:
            self.done.synchronize()
        if self.tokens is None:
            return []
        return self.tokens.tolist()

    def result(self) -> Result:
        """Waits for the device, and returns the whole output as plain data for the scheduler."""
        return Result(
            epoch=self.plan.epoch,
            step=self.plan.step,
            tokens=split_by_chunk(self.sampled(), _all_chunks(self.plan).samples.tolist()),
            scores=self._scores_by_chunk(),
            vectors={index: vector.numpy().tobytes() for index, vector in self.vectors.items()},
            proposals=self.read_proposals(),
        )

    def _scores_by_chunk(self) -> dict[int, list[Score]]:
        by_chunk: dict[int, list[Score]] = {}
        for batch in self.scores:
            for index, score in zip(batch.chunk_indices, batch.scores.tolist(), strict=True):
                by_chunk.setdefault(index, []).append(score)
        return by_chunk


class Outputs:
    """Computes a step's outcome on a pipeline's last stage. It queues work on the device, and waits only for masks."""

    def __init__(self, model: Model, kernels: Kernels, rows: Rows, adapters: AdapterPool) -> None:
        self._model = model
        self._kernels = kernels
        self._rows = rows
        self._adapters = adapters

    def fill(self, outcome: Outcome, hidden: Tensor | None, receive_masks: ReceiveMasks | None) -> None:
        """Adds all that the plan asks for to `outcome`. `hidden` has the final states of its chunks, if it has any."""
        chunks = _all_chunks(outcome.plan)
        if hidden is not None:
            self._score_and_pool(outcome, chunks, hidden)
        draws = _list_draws(chunks, late=len(outcome.plan.late_draws))
        if len(draws.rows):
            self._sample(outcome, draws, hidden, receive_masks)

    def _score_and_pool(self, outcome: Outcome, chunks: ChunkColumns, hidden: Tensor) -> None:
        pools = self._rows.pools[chunks.rows]
        (indices,) = (chunks.scored | pools).nonzero()
        if not len(indices):
            return
        ends = chunks.counts.cumsum()
        for index in indices.tolist():
            own = hidden[ends[index] - chunks.counts[index] : ends[index]]
            if chunks.scored[index]:
                self._score_prompt(outcome, index, own)
            if pools[index]:
                self._pool(outcome, index, own)

    def _logits(self, hidden: Tensor, slots: Sequence[int]) -> Tensor:
        assert self._model.head
        return self._model.head(hidden, slots, self._adapters)

    def _score_prompt(self, outcome: Outcome, index: int, hidden: Tensor) -> None:
        """Scores the prompt token that follows each of a chunk's first `scored` tokens."""
        chunk = outcome.plan.chunks[index]
        next_tokens = self._rows.tokens[chunk.row, chunk.start + 1 :]
        alternatives = self._rows[chunk.row].sampling.logprobs or 0
        for first in range(0, chunk.scored, SCORED_AT_ONCE):
            count = min(SCORED_AT_ONCE, chunk.scored - first)
            end = first + count
            logprobs = self._logits(hidden[first:end], slots=[chunk.slot] * count).log_softmax(1)
            scores = Scores.of(logprobs, next_tokens[first:end], alternatives)
            outcome.scores.append(ScoreBatch([index] * count, scores))

    def _pool(self, outcome: Outcome, index: int, hidden: Tensor) -> None:
        """Pools one chunk's hidden states. Only the chunk that ends the prompt gives a vector."""
        chunk = outcome.plan.chunks[index]
        admission = self._rows[chunk.row]
        if admission.pooling == Pooling.MEAN:
            earlier_sum = self._rows.hidden_sums.get(chunk.row, 0)
            total = hidden.sum(0, dtype=torch.float32) + earlier_sum
            self._rows.hidden_sums[chunk.row] = total
            vector = total / admission.prompt_length
        else:
            vector = hidden[-1]

        ends_prompt = chunk.start + chunk.count == admission.prompt_length
        if ends_prompt:
            outcome.vectors[index] = vector.to("cpu", torch.float32, non_blocking=True, copy=True)

    def _sample(
        self, outcome: Outcome, draws: DrawTable, hidden: Tensor | None, receive_masks: ReceiveMasks | None
    ) -> None:
        """Samples a token for each draw, appends it to its row, and scores it if its request wants that."""
        alternatives = self._rows.alternatives[draws.rows]
        is_processed = self._rows.scores_processed[draws.rows]
        (scored,) = ((alternatives != UNSCORED) & ~is_processed).nonzero()
        (processed,) = is_processed.nonzero()
        sources, cells, scored_draws, processed_draws = upload_together(
            self._kernels.device, draws.sources, self._rows.cells(draws.rows, draws.positions), scored, processed
        )
        states = self._states_of(draws, hidden, sources)
        logits = self._logits(states, draws.slots.tolist())

        # Sampling overwrites the logits, so each kind of score takes what it needs first.
        if len(scored):
            logprobs = logits[scored_draws].log_softmax(1)

        sampler = self._rows.sampler
        sampler.adjust(logits, draws.rows, draws.positions)
        settings = sampler.describe_draws(draws.rows, draws.positions)
        if outcome.plan.masked_rows:
            assert receive_masks
            started = time.perf_counter()
            masks = receive_masks().by_row
            outcome.mask_wait_seconds = time.perf_counter() - started
            self._keep_states(draws, states, late_rows=set(outcome.plan.masked_rows) - masks.keys())
            logits = sampler.mask(logits, draws.rows, masks)
        if len(processed):
            adjusted = logits[processed_draws]

        tokens = self._model.parallel.agree(self._kernels.sample(logits, settings))
        self._rows.append(cells, tokens)
        outcome.drawn = tokens
        outcome.tokens = tokens.to("cpu", non_blocking=True)

        if len(scored):
            scores = Scores.of(logprobs, tokens[scored_draws], int(alternatives.max()))
            outcome.scores.append(ScoreBatch(draws.chunk_indices[scored].tolist(), scores))
        if len(processed):
            own_settings = Draws(
                settings.floats[processed_draws], settings.integers[processed_draws], any_cutoff=settings.any_cutoff
            )
            logprobs = to_sampled_logprobs(adjusted, own_settings, tokens[processed_draws])
            scores = Scores.of(logprobs, tokens[processed_draws], int(alternatives.max()))
            outcome.scores.append(ScoreBatch(draws.chunk_indices[processed].tolist(), scores))

    def _states_of(self, draws: DrawTable, hidden: Tensor | None, sources: Tensor) -> Tensor:
        """Returns a copy of each draw's hidden state. The rows of the late draws give theirs up."""
        late_rows = draws.rows[len(draws.sources) :].tolist()
        kept = [self._rows.undrawn.pop(row) for row in late_rows]
        if hidden is None:
            return torch.cat(kept)
        states = hidden.index_select(0, sources)
        return torch.cat([states, *kept]) if kept else states

    def _keep_states(self, draws: DrawTable, states: Tensor, late_rows: set[int]) -> None:
        """A late row's token has run, and a recurrent state cannot run it again. So only its draw is repeated."""
        if not late_rows:
            return
        (late,) = np.isin(draws.rows, list(late_rows)).nonzero()
        kept = states[upload(late, np.int64, states.device)]
        self._rows.undrawn.update(zip(draws.rows[late].tolist(), kept.split(1), strict=True))


def _all_chunks(plan: Plan) -> ChunkColumns:
    return PackedChunks.of(plan.chunks).followed_by(plan.late_draws).columns


def _list_draws(chunks: ChunkColumns, late: int) -> DrawTable:
    """Each of a chunk's last `samples` tokens draws the token that follows it. A late draw is at its chunk's start."""
    indices = np.arange(len(chunks.samples)).repeat(chunks.samples)
    before_end = chunks.samples.cumsum()[indices] - np.arange(len(indices))  # 1 for a chunk's last draw
    sources = chunks.counts.cumsum()[indices] - before_end
    return DrawTable(
        chunk_indices=indices,
        slots=chunks.slots[indices],
        rows=chunks.rows[indices],
        positions=(chunks.starts + chunks.counts)[indices] - before_end + 1,
        sources=sources[: len(sources) - late],
    )
