"""From a step's final hidden states to what its requests asked for: tokens, scores and pooled vectors."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.rows import Rows
from lorakeet.executor.step.sampler import sample
from lorakeet.executor.step.scores import Scores
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import upload
from lorakeet.link.plan import Masks, Plan, Pooling, Result, Score

SCORED_AT_ONCE = 128  # prompt tokens, each of which needs a row of logits

ReceiveMasks = Callable[[], Masks]  # waits for the masks of the plan that is running


class ScoreBatch(NamedTuple):
    """Scores that were computed together."""

    chunk_indices: Sequence[int]  # for each score, the chunk of the plan that it belongs to
    scores: Scores


class Draw(NamedTuple):
    """One token to be sampled."""

    chunk_index: int
    slot: int
    source: int | None  # the token of the step whose hidden state gives the logits; None for a late draw
    row: int
    position: int  # where the sampled token goes in its row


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
        sampled = iter(self.sampled())
        chunks = chain(self.plan.chunks, self.plan.late_draws)
        return Result(
            epoch=self.plan.epoch,
            step=self.plan.step,
            tokens=[list(islice(sampled, chunk.samples)) for chunk in chunks],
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
        if hidden is not None:
            self._score_and_pool(outcome, hidden)
        draws = _list_draws(outcome.plan)
        if draws:
            self._sample(outcome, self._states_of(draws, hidden), draws, receive_masks)

    def _score_and_pool(self, outcome: Outcome, hidden: Tensor) -> None:
        first = 0
        for index, chunk in enumerate(outcome.plan.chunks):
            end = first + chunk.count
            if chunk.scored:
                self._score_prompt(outcome, index, hidden[first:end])
            if self._rows[chunk.row].pooling:
                self._pool(outcome, index, hidden[first:end])
            first = end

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

    def _states_of(self, draws: Sequence[Draw], hidden: Tensor | None) -> Tensor:
        """Returns a copy of each draw's hidden state. The late draws come last, and their rows give theirs up."""
        kept = [self._rows.undrawn.pop(draw.row) for draw in draws if draw.source is None]
        if hidden is None:
            return torch.cat(kept)
        sources = [draw.source for draw in draws if draw.source is not None]
        states = hidden[upload(sources, np.int64, hidden.device)]
        return torch.cat([states, *kept]) if kept else states

    def _sample(
        self, outcome: Outcome, states: Tensor, draws: Sequence[Draw], receive_masks: ReceiveMasks | None
    ) -> None:
        """Samples a token for each draw, appends it to its row, and scores it if its request wants that."""
        targets = [(draw.row, draw.position) for draw in draws]
        rows, positions = upload(targets, np.int64, states.device).T
        logits = self._logits(states, slots=[draw.slot for draw in draws])

        # Scores come from the model's own distribution, so they are taken before sampling overwrites the logits.
        alternatives = self._alternatives_by_draw(draws)
        if alternatives:
            scored_draws = upload(list(alternatives), np.int64, states.device)
            logprobs = logits[scored_draws].log_softmax(1)

        masks: Mapping[int, bytes] = {}
        if outcome.plan.masked_rows:
            assert receive_masks
            started = time.perf_counter()
            masks = receive_masks().by_row
            outcome.mask_wait_seconds = time.perf_counter() - started
            self._keep_states(draws, states, late_rows=set(outcome.plan.masked_rows) - masks.keys())

        tokens = sample(self._kernels, logits, self._rows, targets, masks)
        tokens = self._model.parallel.agree(tokens)
        self._rows.append(rows, positions, tokens)
        outcome.drawn = tokens
        outcome.tokens = tokens.to("cpu", non_blocking=True)

        if alternatives:
            scores = Scores.of(logprobs, tokens[scored_draws], max(alternatives.values()))
            chunk_indices = [draws[index].chunk_index for index in alternatives]
            outcome.scores.append(ScoreBatch(chunk_indices, scores))

    def _keep_states(self, draws: Sequence[Draw], states: Tensor, late_rows: set[int]) -> None:
        """A late row's token has run, and a recurrent state cannot run it again. So only its draw is repeated."""
        for index, draw in enumerate(draws):
            if draw.row in late_rows:
                self._rows.undrawn[draw.row] = states[index : index + 1].clone()

    def _alternatives_by_draw(self, draws: Sequence[Draw]) -> dict[int, int]:
        """Returns how many alternatives to report, by index in `draws`, for the draws that are to be scored."""
        alternatives = {}
        for index, draw in enumerate(draws):
            count = self._rows[draw.row].sampling.logprobs
            if count is not None:
                alternatives[index] = count
        return alternatives


def _list_draws(plan: Plan) -> list[Draw]:
    """Lists a step's draws in order. Each of a chunk's last `samples` tokens draws the token that follows it."""
    draws = []
    first = 0  # the chunk's first token in the step
    for index, chunk in enumerate(plan.chunks):
        for offset in range(chunk.count - chunk.samples, chunk.count):
            source = first + offset
            position = chunk.start + offset + 1
            draws.append(Draw(index, chunk.slot, source, chunk.row, position))
        first += chunk.count
    for index, chunk in enumerate(plan.late_draws, start=len(plan.chunks)):
        draws.append(Draw(index, chunk.slot, source=None, row=chunk.row, position=chunk.start))
    return draws
