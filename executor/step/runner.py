"""Runs one plan: applies its changes, runs this executor's share of the model over its chunks, and samples."""

from functools import partial

import torch
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.features import Features
from lorakeet.executor.step.inputs import Inputs
from lorakeet.executor.step.outputs import Outcome, Outputs, ReceiveMasks
from lorakeet.executor.step.proposer import Proposer
from lorakeet.executor.step.replays import LateCompiles, Replays
from lorakeet.executor.step.rows import Rows
from lorakeet.executor.step.states import DRAFT_STATE, States
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import SpanTable, Step, StepBuffers, StepShape
from lorakeet.link.chunks import PackedChunks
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

        # A step reads only these fixed buffers, so that it can be replayed.
        max_tokens = capacity.max_batch_tokens
        if capacity.bidirectional:
            max_tokens = max(max_tokens, capacity.max_context)
        self._buffers = StepBuffers(self.adapters.pool, self._rows.page_tables[0], max_tokens, model.rotary.widths)
        self._inputs = Inputs(model, kernels, self._rows, self._features, max_tokens)
        self._max_tokens = max_tokens
        self._late_compiles = LateCompiles()
        self._replays = Replays(kernels, self._late_compiles)

        self._proposer: Proposer | None = None
        if model.eagle:
            self._proposer = Proposer(
                model.eagle,
                self._states.caches[DRAFT_STATE],
                kernels,
                capacity,
                self._rows,
                self.adapters.pool,
                target_states=self._inputs.for_draft,
                late_compiles=self._late_compiles,
            )

    @property
    def late_compiles(self) -> int:
        """Counts the kernels compiled and the graphs captured since `expect_no_compiles`."""
        return self._late_compiles.count

    def expect_no_compiles(self) -> None:
        self._late_compiles.watch()

    @torch.no_grad()
    def execute(self, plan: Plan, memory: Memory = NO_MEMORY, receive_masks: ReceiveMasks | None = None) -> Outcome:
        """If the plan has masked rows, this calls `receive_masks` once the logits are under way."""
        self._apply_changes(plan, memory)
        outcome = Outcome(plan)
        chunks = PackedChunks.of(plan.chunks)
        tokens = int(chunks.columns.counts.sum())
        hidden = self._run_chunks(plan, chunks, tokens) if tokens else None
        if self._parallel.shard.is_last:
            self._outputs.fill(outcome, hidden, receive_masks)
        if not self._parallel.leads:
            outcome = Outcome(Plan(plan.epoch, plan.step))  # The other ranks only say that they are done.
        self._states.copy(plan.snapshots)
        if tokens and self._proposer:
            self._proposer.propose(outcome)
        if self.kernels.device.type == "cuda":
            outcome.done = torch.cuda.current_stream().record_event()
        return outcome

    def step_shape(self, *, tokens: int, spans: int, rank: int, dense: bool) -> StepShape:
        return self.kernels.step_shape(tokens, spans, rank, self.model.query_group, self._max_tokens, dense)

    def forget_captures(self) -> None:
        """The next step of each shape runs eagerly again, which lets a replay be checked against it."""
        self._replays.forget()
        if self._proposer:
            self._proposer.forget_captures()

    def _apply_changes(self, plan: Plan, memory: Memory) -> None:
        for install in plan.installs:
            self.adapters.install(install, memory)
        for admission in plan.admissions:
            self._rows.admit(admission, memory if self._parallel.shard.is_first else None)
        self._rows.write(plan)
        self._states.copy(plan.restores)
        if plan.encodings and self._features:
            self._features.encode(plan.encodings, self.adapters, memory)

    def _run_chunks(self, plan: Plan, chunks: PackedChunks, tokens: int) -> Tensor:
        step = self._prepare_step(chunks, tokens)
        self._inputs.fill(plan, step, tokens, self.adapters)
        hidden = self._replays.run(step.shape, partial(self._inputs.forward, self._states.caches, step))
        if not self._parallel.shard.is_last:
            self._inputs.pass_on(hidden, tokens)
        return hidden

    def _prepare_step(self, chunks: PackedChunks, tokens: int) -> Step:
        columns = chunks.columns
        slots = set(columns.slots.tolist())
        shape = self.step_shape(
            tokens=tokens,
            spans=len(chunks),
            rank=self.adapters.largest_rank(slots),
            dense=self.adapters.any_dense(slots),
        )
        guesses = []
        if self.model.has_recurrent_state:
            guesses = [self._rows.settle(chunk) for chunk in chunks]
        spans = SpanTable(columns.slots, columns.rows, columns.starts, columns.counts)
        step = self._buffers.prepare(spans, shape, guesses)
        self.model.rotary.write(step, tokens, self._rows.prompt_lengths)
        return step
