"""From a step's final hidden states to what its requests asked for: tokens, scores and pooled vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.rows import Rows
from lorakeet.executor.step.sampler import Scores, sample
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import upload
from lorakeet.link.plan import Plan, Pooling, Result, Score

SCORED_AT_ONCE = 128  # prompt tokens, each of which needs a row of logits


@dataclass
class Outcome:
    """A step's output, which on a GPU is ready only once the device has caught up."""

    plan: Plan
    tokens: Tensor | None = None  # each chunk's samples in turn
    scores: list[tuple[Sequence[int], Scores]] = field(default_factory=list)  # with the chunk of each row
    vectors: dict[int, Tensor] = field(default_factory=dict)  # by chunk
    proposals: dict[int, list[int]] = field(default_factory=dict)  # by chunk
    done: torch.cuda.Event | None = None

    def sampled(self) -> list[int]:
        """It waits for the device."""
        if self.done is not None:
            self.done.synchronize()
        return [] if self.tokens is None else self.tokens.tolist()

    def result(self) -> Result:
        sampled = iter(self.sampled())
        scores: dict[int, list[Score]] = {}
        for chunks, batch in self.scores:
            for chunk, score in zip(chunks, batch.tolist(), strict=True):
                scores.setdefault(chunk, []).append(score)
        tokens = [list(islice(sampled, chunk.samples)) for chunk in self.plan.chunks]
        vectors = {chunk: vector.numpy().tobytes() for chunk, vector in self.vectors.items()}
        return Result(self.plan.epoch, self.plan.step, tokens, scores, vectors, self.proposals)


class Outputs:
    def __init__(self, model: Model, kernels: Kernels, rows: Rows, adapters: AdapterPool) -> None:
        self._model, self._kernels, self._rows, self._adapters = model, kernels, rows, adapters

    def fill(self, outcome: Outcome, hidden: Tensor) -> None:
        ends = list(accumulate(chunk.count for chunk in outcome.plan.chunks))
        for index, (chunk, end) in enumerate(zip(outcome.plan.chunks, ends, strict=True)):
            if chunk.scored:
                self._score_prompt(outcome, index, hidden[end - chunk.count : end])
            if self._rows[chunk.row].pooling:
                self._pool(outcome, index, hidden[end - chunk.count : end])
        self._sample(outcome, hidden, ends)

    def _logits(self, hidden: Tensor, slots: Sequence[int]) -> Tensor:
        assert self._model.head
        return self._model.head(hidden, slots, self._adapters)

    def _pool(self, outcome: Outcome, index: int, hidden: Tensor) -> None:
        chunk, sums = outcome.plan.chunks[index], self._rows.sums
        admission, vector = self._rows[chunk.row], hidden[-1]
        if admission.pooling == Pooling.MEAN:
            sums[chunk.row] = hidden.sum(0, dtype=torch.float32) + sums.get(chunk.row, 0)
            vector = sums[chunk.row] / admission.prompt_length
        if chunk.start + chunk.count == admission.prompt_length:
            outcome.vectors[index] = vector.to("cpu", torch.float32, non_blocking=True, copy=True)

    def _score_prompt(self, outcome: Outcome, index: int, hidden: Tensor) -> None:
        chunk = outcome.plan.chunks[index]
        following = self._rows.tokens[chunk.row, chunk.start + 1 :]
        alternatives = self._rows[chunk.row].sampling.logprobs or 0
        for first in range(0, chunk.scored, SCORED_AT_ONCE):
            count = min(SCORED_AT_ONCE, chunk.scored - first)
            logprobs = self._logits(hidden[first : first + count], [chunk.slot] * count).log_softmax(1)
            scores = Scores.of(logprobs, following[first : first + count], alternatives)
            outcome.scores.append(([index] * count, scores))

    def _sample(self, outcome: Outcome, hidden: Tensor, ends: Sequence[int]) -> None:
        chunks = outcome.plan.chunks
        draws = [(index, chunk, back) for index, chunk in enumerate(chunks) for back in reversed(range(chunk.samples))]
        if not draws:
            return
        targets = [(chunk.row, chunk.start + chunk.count - back) for _, chunk, back in draws]
        places = [(ends[index] - 1 - back, *target) for (index, _, back), target in zip(draws, targets, strict=True)]
        sources, rows, positions = upload(places, np.int64, hidden.device).T
        logits = self._logits(hidden[sources], [chunk.slot for _, chunk, _ in draws])

        wanted = {at: k for at, (row, _) in enumerate(targets) if (k := self._rows[row].sampling.logprobs) is not None}
        if wanted:
            scored = upload(list(wanted), np.int64, hidden.device)
            logprobs = logits[scored].log_softmax(1)  # Before any penalty.
        tokens = self._model.parallel.agree(sample(self._kernels, logits, self._rows, targets, outcome.plan.masks))
        self._rows.append(rows, positions, tokens)
        outcome.tokens = tokens.to("cpu", non_blocking=True)
        if wanted:
            scores = Scores.of(logprobs, tokens[scored], max(wanted.values()))
            outcome.scores.append(([draws[at][0] for at in wanted], scores))
