"""Runs one plan: applies its changes, runs this executor's share of the model over its chunks, and samples."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.features import Features
from lorakeet.executor.step.inputs import Inputs
from lorakeet.executor.step.outputs import Outcome, Outputs, ReceiveMasks
from lorakeet.executor.step.proposer import Proposer
from lorakeet.executor.step.rows import Rows
from lorakeet.executor.step.states import DRAFT_STATE, States
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import Step, StepBuffers, StepShape
from lorakeet.link.plan import Capacity, Plan
from lorakeet.link.shared_memory import Memory, ReceivedMemory

NO_MEMORY = ReceivedMemory({})


class Runner:
    def __init__(self, model: Model, kernels: Kernels, capacity: Capacity) -> None:
        self.model = model
        self.kernels = kernels
        self.capacity = capacity
        self.adapters = AdapterPool(model.architecture, kernels, capacity)
        self._parallel = model.parallel
        self._rows = Rows(kernels, capacity)
        self._outputs = Outputs(model, kernels, self._rows, self.adapters)
        self._states = States(model, kernels, capacity, self._rows)
        self._features: Features | None = None
        if model.encoder:
            self._features = Features(model, kernels, capacity.feature_pages)
        self._proposer: Proposer | None = None
        if model.eagle:
            cache = self._states.caches[DRAFT_STATE]
            self._proposer = Proposer(model.eagle, cache, kernels, capacity, self._rows, self.adapters.pool)

        # A step reads only these fixed buffers, so that it can be replayed.
        max_tokens = capacity.max_batch_tokens
        if capacity.bidirectional:
            max_tokens = max(max_tokens, capacity.max_context)
        self._buffers = StepBuffers(self.adapters.pool, self._rows.page_tables[0], max_tokens, model.rotary.widths)
        self._inputs = Inputs(model, kernels, self._rows, self._features, max_tokens)
        self._max_tokens = max_tokens
        self._replays: dict[StepShape, Callable[[], Tensor]] = {}

    @torch.no_grad()
    def execute(self, plan: Plan, memory: Memory = NO_MEMORY, receive_masks: ReceiveMasks | None = None) -> Outcome:
        """If the plan has masked rows, this calls `receive_masks` once the logits are under way."""
        self._apply_changes(plan, memory)
        outcome = Outcome(plan)
        tokens = sum(chunk.count for chunk in plan.chunks)
        hidden = self._run_chunks(plan, tokens) if tokens else None
        if self._parallel.shard.is_last:
            self._outputs.fill(outcome, hidden, receive_masks)
        if not self._parallel.leads:
            outcome = Outcome(Plan(plan.epoch, plan.step))  # The other ranks only say that they are done.
        if self.kernels.device.type == "cuda":
            outcome.done = torch.cuda.current_stream().record_event()
        self._states.copy(plan.snapshots)
        if tokens and self._proposer:
            self._proposer.propose(outcome, self._inputs.for_draft(tokens))
        return outcome

    def forget_captures(self) -> None:
        """The next step of each shape runs eagerly again, which lets a replay be checked against it."""
        self._replays.clear()

    def _apply_changes(self, plan: Plan, memory: Memory) -> None:
        for install in plan.installs:
            self.adapters.install(install, memory)
        for admission in plan.admissions:
            self._rows.admit(admission, memory if self._parallel.shard.is_first else None)
        self._rows.write(plan)
        self._states.copy(plan.restores)
        if plan.encodings and self._features:
            self._features.encode(plan.encodings, self.adapters, memory)

    def _run_chunks(self, plan: Plan, tokens: int) -> Tensor:
        step = self._prepare_step(plan, tokens)
        self._inputs.fill(plan, step, tokens, self.adapters)
        hidden = self._forward(step)
        if not self._parallel.shard.is_last:
            self._inputs.pass_on(hidden, tokens)
        return hidden

    def _prepare_step(self, plan: Plan, tokens: int) -> Step:
        slots = {chunk.slot for chunk in plan.chunks}
        shape = self.kernels.step_shape(
            tokens=tokens,
            spans=len(plan.chunks),
            rank=self.adapters.largest_rank(slots),
            dense=self.adapters.any_dense(slots),
            group=self.model.query_group,
            max_tokens=self._max_tokens,
        )
        guesses = []
        if self.model.has_recurrent_state:
            guesses = [self._rows.settle(chunk) for chunk in plan.chunks]
        step = self._buffers.prepare(plan.chunks, shape, guesses)
        self.model.rotary.write(step, tokens, self._rows.prompt_lengths)
        return step

    def _forward(self, step: Step) -> Tensor:
        """The first step of a replayable shape runs eagerly and is then captured. Later ones replay that."""
        shape = step.shape
        if shape in self._replays:
            return self._replays[shape]()

        forward = partial(self._inputs.forward, self._states.caches, step)
        hidden = forward()
        if shape.replayable:
            self._replays[shape] = self.kernels.capture(forward)
        return hidden
