"""Runs one plan: applies its changes, runs the model over its chunks, and samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.adapter_pool import AdapterPool
from lorakeet.executor.features import Features
from lorakeet.executor.models.model import Model
from lorakeet.executor.rows import Rows
from lorakeet.executor.sampler import Scores, sample
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import StepBuffers, StepShape, upload
from lorakeet.plan import Capacity, Plan, Pooling, Result, Score
from lorakeet.shared_memory import SharedMemoryReader

SCORED_AT_ONCE = 128  # prompt tokens, each of which needs a row of logits


@dataclass
class Outcome:
    """A step's output, which on a GPU is ready only once the device has caught up."""

    plan: Plan
    tokens: Tensor | None = None  # one for each chunk that samples
    scores: list[tuple[Sequence[int], Scores]] = field(default_factory=list)  # with the chunk of each row
    vectors: dict[int, Tensor] = field(default_factory=dict)  # by chunk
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
        vectors = {chunk: vector.numpy().tobytes() for chunk, vector in self.vectors.items()}
        return Result(self.plan.epoch, self.plan.step, tokens, scores, vectors)


class Runner:
    def __init__(self, model: Model, kernels: Kernels, capacity: Capacity, memory: SharedMemoryReader) -> None:
        spec = model.spec
        self.model, self.kernels, self.capacity = model, kernels, capacity
        self.adapters = AdapterPool(spec, kernels, capacity)
        self._memory = memory
        self._rows = Rows(kernels, capacity)
        self._states = [kernels.allocate((capacity.kv_pages, *state.shape), state.dtype) for state in model.states]
        self._features = model.encoder and Features(model.encoder, kernels, capacity.feature_pages, spec.hidden_size)
        tokens = max(capacity.max_batch_tokens, capacity.max_context * capacity.bidirectional)
        self._buffers = StepBuffers(self.adapters.pool, self._rows.page_table, tokens, spec.rope.dim)
        self._inputs = kernels.allocate((tokens, spec.hidden_size), kernels.activation_dtype)
        self._replays: dict[StepShape, Callable[[], Tensor]] = {}

    @torch.no_grad()
    def execute(self, plan: Plan) -> Outcome:
        for install in plan.installs:
            self.adapters.install(install, self._memory)
        for admission in plan.admissions:
            self._rows.admit(admission, self._memory)
        self._rows.write_pages(plan.page_writes)
        if plan.encodings and self._features:
            self._features.encode(plan.encodings, self.adapters, self._memory)

        outcome = Outcome(plan)
        if plan.chunks:
            hidden = self._forward(plan)
            ends = list(accumulate(chunk.count for chunk in plan.chunks))
            for index, chunk in enumerate(plan.chunks):
                if chunk.scored:
                    self._score_prompt(outcome, index, hidden[ends[index] - chunk.count :])
                if self._rows[chunk.row].pooling:
                    self._pool(outcome, index, hidden[ends[index] - chunk.count : ends[index]])
            self._sample(outcome, hidden, ends)
        if self.kernels.device.type == "cuda":
            outcome.done = torch.cuda.current_stream().record_event()
        return outcome

    def forget_captures(self) -> None:
        """The next step of each shape runs eagerly again, which lets a replay be checked against it."""
        self._replays.clear()

    def _forward(self, plan: Plan) -> Tensor:
        spec, chunks, tokens = self.model.spec, plan.chunks, sum(chunk.count for chunk in plan.chunks)
        rank = self.adapters.largest_rank(chunk.slot for chunk in chunks)
        shape = self.kernels.step_shape(tokens, len(chunks), rank, spec.heads // spec.kv_heads, len(self._inputs))
        step = self._buffers.prepare(chunks, shape)
        rows, positions = step.rows[:tokens], step.positions[:tokens]
        self.model.rotary.write(step.rope[:tokens], positions, rows, self._rows.prompt_lengths)
        self._embed(plan, self._rows.tokens[rows, positions])
        if replay := self._replays.get(shape):
            return replay()

        def forward() -> Tensor:
            return self.model.forward(self._inputs[: shape.tokens], self._states, step)

        hidden = forward()
        if shape.replayable:
            self._replays[shape] = self.kernels.capture(forward)
        return hidden

    def _embed(self, plan: Plan, ids: Tensor) -> None:
        inputs, first = self._inputs, 0
        inputs[: len(ids)] = self.model.embed(ids, plan.chunks, self.adapters)
        origins = {}  # where each row's position 0 would be in this step
        for chunk in plan.chunks if plan.placements or self._rows.embeddings else ():
            origins[chunk.row] = first - chunk.start
            if (given := self._rows.embeddings.get(chunk.row)) is not None:
                piece = given[chunk.start : chunk.start + chunk.count]
                inputs[first : first + len(piece)].copy_(piece, non_blocking=True)
                if chunk.start + chunk.count >= len(given):
                    del self._rows.embeddings[chunk.row]
            first += chunk.count
        for placement in plan.placements:
            assert self._features
            first = origins[placement.row] + placement.position
            inputs[first : first + placement.count] = self._features.read(placement)

    def _logits(self, hidden: Tensor, slots: Sequence[int]) -> Tensor:
        assert self.model.head
        return self.model.head(hidden, slots, self.adapters)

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
        for first in range(0, chunk.scored, SCORED_AT_ONCE):
            count = min(SCORED_AT_ONCE, chunk.scored - first)
            logprobs = self._logits(hidden[first : first + count], [chunk.slot] * count).log_softmax(1)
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
        logits = self._logits(hidden[last], [chunk.slot for _, chunk in chunks])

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
