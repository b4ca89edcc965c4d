"""Runs one plan: applies its changes, runs this executor's share of the model over its chunks, and samples."""

from collections.abc import Callable

import torch
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.features import Features
from lorakeet.executor.step.outputs import Outcome, Outputs
from lorakeet.executor.step.proposer import Proposer
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import StepBuffers, StepShape
from lorakeet.link.plan import Capacity, Plan
from lorakeet.link.shared_memory import Memory, ReceivedMemory

NO_MEMORY = ReceivedMemory({})


class Runner:
    def __init__(self, model: Model, kernels: Kernels, capacity: Capacity) -> None:
        spec = model.spec
        self.model, self.kernels, self.capacity = model, kernels, capacity
        self.adapters = AdapterPool(spec, kernels, capacity)
        self._rows = Rows(kernels, capacity)
        self._outputs = Outputs(model, kernels, self._rows, self.adapters)
        self._states = [kernels.allocate((capacity.kv_pages, *state.shape), state.dtype) for state in model.states]
        self._features = Features(model, kernels, capacity.feature_pages) if model.encoder else None
        tokens = max(capacity.max_batch_tokens, capacity.max_context * capacity.bidirectional)
        self._buffers = StepBuffers(self.adapters.pool, self._rows.page_table, tokens, [spec.rope.dim])
        self._inputs = kernels.allocate((tokens, spec.hidden_size), kernels.activation_dtype)
        self._tapped = torch.zeros(tokens, len(model.taps), spec.hidden_size).to(self._inputs)
        self._proposer = model.eagle and Proposer(model.eagle, kernels, capacity, self._rows, self.adapters.pool)
        self._replays: dict[StepShape, Callable[[], Tensor]] = {}

    @torch.no_grad()
    def execute(self, plan: Plan, memory: Memory = NO_MEMORY) -> Outcome:
        parallel = self.model.parallel
        for install in plan.installs:
            self.adapters.install(install, memory)
        for admission in plan.admissions:
            self._rows.admit(admission, memory if parallel.shard.is_first else None)
        self._rows.write(plan)
        if plan.encodings and self._features:
            self._features.encode(plan.encodings, self.adapters, memory)

        outcome = Outcome(plan)
        if tokens := sum(chunk.count for chunk in plan.chunks):
            hidden = self._forward(plan, tokens)
            if parallel.shard.is_last:
                self._outputs.fill(outcome, hidden)
            else:
                parallel.send_on(self._inputs[:tokens] + hidden[:tokens])
                if self.model.taps:
                    parallel.send_on(self._tapped[:tokens])
        if not parallel.leads:
            outcome = Outcome(Plan(plan.epoch, plan.step))
        if self.kernels.device.type == "cuda":
            outcome.done = torch.cuda.current_stream().record_event()
        if tokens and self._proposer:
            self._proposer.propose(outcome, self._tapped[:tokens].flatten(1))
        return outcome

    def forget_captures(self) -> None:
        """The next step of each shape runs eagerly again, which lets a replay be checked against it."""
        self._replays.clear()

    def _forward(self, plan: Plan, tokens: int) -> Tensor:
        chunks, rank = plan.chunks, self.adapters.largest_rank(chunk.slot for chunk in plan.chunks)
        shape = self.kernels.step_shape(tokens, len(chunks), rank, self.model.query_group, len(self._inputs))
        step = self._buffers.prepare(chunks, shape)
        rows, positions = step.rows[:tokens], step.positions[:tokens]
        self.model.rotary.write(step.ropes[0][:tokens], positions, rows, self._rows.prompt_lengths)
        if self.model.embed:
            self._inputs[:tokens] = self.model.embed(self._rows.tokens[rows, positions], chunks, self.adapters)
            self._replace_inputs(plan)
        else:
            self.model.parallel.receive_into(self._inputs[:tokens])
            if self.model.taps:
                self.model.parallel.receive_into(self._tapped[:tokens])
        if replay := self._replays.get(shape):
            return replay()

        def forward() -> Tensor:
            return self.model.forward(self._inputs[: shape.tokens], self._states, self._tapped[: shape.tokens], step)

        hidden = forward()
        if shape.replayable:
            self._replays[shape] = self.kernels.capture(forward)
        return hidden

    def _replace_inputs(self, plan: Plan) -> None:
        """With image features, and with prompts that came as embeddings."""
        inputs, first = self._inputs, 0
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
