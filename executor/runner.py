"""Runs one plan: applies its changes, runs the model over its chunks, and samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.adapter_pool import AdapterPool
from lorakeet.executor.models.llama import Llama
from lorakeet.executor.rows import Rows
from lorakeet.executor.sampler import Scores, sample
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import StepBuffers, StepShape, upload
from lorakeet.plan import Capacity, Chunk, Plan, Result, Score
from lorakeet.shared_memory import SharedMemoryReader

SCORED_AT_ONCE = 128  # prompt tokens, each of which needs a row of logits


@dataclass
class Outcome:
    """A step's output, which on a GPU is ready only once the device has caught up."""

    plan: Plan
    tokens: Tensor | None = None  # one for each chunk that samples
    scores: list[tuple[Sequence[int], Scores]] = field(default_factory=list)  # with the chunk of each row
    done: torch.cuda.Event | None = None

    def result(self) -> Result:
        if self.done is not None:
            self.done.synchronize()
        sampled = iter(() if self.tokens is None else self.tokens.tolist())
        scores: dict[int, list[Score]] = {}
        for chunks, batch in self.scores:
            for chunk, score in zip(chunks, batch.tolist(), strict=True):
                scores.setdefault(chunk, []).append(score)
        tokens = [[next(sampled)] if chunk.samples else [] for chunk in self.plan.chunks]
        return Result(self.plan.epoch, self.plan.step, tokens, scores)


class Runner:
    def __init__(self, model: Llama, kernels: Kernels, capacity: Capacity, memory: SharedMemoryReader) -> None:
        self.capacity = capacity
        self.adapters = AdapterPool(model.spec, kernels, capacity)
        self.kernels = kernels
        self._model, self._memory = model, memory
        self._rows = Rows(kernels, capacity)
        self._caches = [
            kernels.allocate((capacity.kv_pages, *kernels.kv_page_shape(state.kv_heads, state.head_dim)), kernels.dtype)
            for state in model.states
        ]
        self._buffers = StepBuffers(self.adapters.pool, self._rows.page_table, capacity.max_batch_tokens)
        self._inputs = kernels.allocate((capacity.max_batch_tokens, model.spec.hidden_size), kernels.activation_dtype)
        self._replays: dict[StepShape, Callable[[], Tensor]] = {}

    @torch.no_grad()
    def execute(self, plan: Plan) -> Outcome:
        for install in plan.installs:
            self.adapters.install(install, self._memory)
        for admission in plan.admissions:
            self._rows.admit(admission)
        self._rows.write_pages(plan.page_writes)

        outcome = Outcome(plan)
        if plan.chunks:
            hidden = self._forward(plan.chunks)
            ends = list(accumulate(chunk.count for chunk in plan.chunks))
            for index, chunk in enumerate(plan.chunks):
                if chunk.scored:
                    self._score_prompt(outcome, index, hidden[ends[index] - chunk.count :])
            self._sample(outcome, hidden, ends)
        if self.kernels.device.type == "cuda":
            outcome.done = torch.cuda.current_stream().record_event()
        return outcome

    def forget_captures(self) -> None:
        """The next step of each shape runs eagerly again, which lets a replay be checked against it."""
        self._replays.clear()

    def _forward(self, chunks: Sequence[Chunk]) -> Tensor:
        spec, tokens = self._model.spec, sum(chunk.count for chunk in chunks)
        rank = self.adapters.largest_rank(chunk.slot for chunk in chunks)
        shape = self.kernels.step_shape(tokens, len(chunks), rank, spec.heads // spec.kv_heads, len(self._inputs))
        step = self._buffers.prepare(chunks, shape)
        ids = self._rows.tokens[step.rows[:tokens], step.positions[:tokens]]
        self._inputs[:tokens] = self._model.embed(ids, chunks, self.adapters)
        if replay := self._replays.get(shape):
            return replay()

        def forward() -> Tensor:
            return self._model.forward(self._inputs[: shape.tokens], self._caches, step)

        hidden = forward()
        if shape.replayable:
            self._replays[shape] = self.kernels.capture(forward)
        return hidden

    def _score_prompt(self, outcome: Outcome, index: int, hidden: Tensor) -> None:
        chunk = outcome.plan.chunks[index]
        following = self._rows.tokens[chunk.row, chunk.start + 1 :]
        for first in range(0, chunk.scored, SCORED_AT_ONCE):
            count = min(SCORED_AT_ONCE, chunk.scored - first)
            logprobs = self._model.head(hidden[first : first + count], [chunk.slot] * count, self.adapters).log_softmax(
                1
            )
            alternatives = self._rows[chunk.row].sampling.logprobs or 0
            outcome.scores.append(
                ([index] * count, Scores.of(logprobs, following[first : first + count], alternatives))
            )

    def _sample(self, outcome: Outcome, hidden: Tensor, ends: Sequence[int]) -> None:
        chunks = [(index, chunk) for index, chunk in enumerate(outcome.plan.chunks) if chunk.samples]
        if not chunks:
            return
        targets = [(chunk.row, chunk.start + chunk.count) for _, chunk in chunks]
        places = [(ends[index] - 1, *target) for (index, _), target in zip(chunks, targets, strict=True)]
        last, rows, positions = upload(places, np.int64, hidden.device).T
        logits = self._model.head(hidden[last], [chunk.slot for _, chunk in chunks], self.adapters)

        wanted = {at: k for at, (row, _) in enumerate(targets) if (k := self._rows[row].sampling.logprobs) is not None}
        if wanted:
            scored = upload(list(wanted), np.int64, hidden.device)
            logprobs = logits[scored].log_softmax(1)  # Before any penalty.
        tokens = sample(self.kernels, logits, self._rows, targets)
        self._rows.append(rows, positions, tokens)
        outcome.tokens = tokens.to("cpu", non_blocking=True)
        if wanted:
            scores = Scores.of(logprobs, tokens[scored], max(wanted.values()))
            outcome.scores.append(([chunks[at][0] for at in wanted], scores))
