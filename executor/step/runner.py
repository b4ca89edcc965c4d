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
from lorakeet.kernels.step import Step, StepBuffers, StepShape
from lorakeet.link.plan import Capacity, Chunk, Plan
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
        self._caches = {
            path: kernels.allocate((capacity.kv_pages, *state.shape), state.dtype)
            for path, state in model.states.items()
        }
        self._features: Features | None = None
        if model.encoder:
            self._features = Features(model, kernels, capacity.feature_pages)
        self._proposer: Proposer | None = None
        if model.eagle:
            self._proposer = Proposer(model.eagle, kernels, capacity, self._rows, self.adapters.pool)

        # A step reads only these fixed buffers, so that it can be replayed.
        max_tokens = capacity.max_batch_tokens
        if capacity.bidirectional:
            max_tokens = max(max_tokens, capacity.max_context)
        width = model.architecture.hidden_size
        self._buffers = StepBuffers(self.adapters.pool, self._rows.page_table, max_tokens, model.rotary.widths)
        self._inputs = kernels.allocate((max_tokens, width), kernels.activation_dtype)
        self._draft_inputs = self._inputs.new_zeros(max_tokens, len(model.draft_layers), width)
        self._replays: dict[StepShape, Callable[[], Tensor]] = {}

    @torch.no_grad()
    def execute(self, plan: Plan, memory: Memory = NO_MEMORY) -> Outcome:
        self._apply_changes(plan, memory)
        outcome = Outcome(plan)
        tokens = sum(chunk.count for chunk in plan.chunks)
        if tokens:
            self._run_chunks(plan, tokens, outcome)
        if not self._parallel.leads:
            outcome = Outcome(Plan(plan.epoch, plan.step))  # The other ranks only say that they are done.
        if self.kernels.device.type == "cuda":
            outcome.done = torch.cuda.current_stream().record_event()
        if tokens and self._proposer:
            self._proposer.propose(outcome, self._draft_inputs[:tokens].flatten(1))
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
        if plan.encodings and self._features:
            self._features.encode(plan.encodings, self.adapters, memory)

    def _run_chunks(self, plan: Plan, tokens: int, outcome: Outcome) -> None:
        step = self._prepare_step(plan, tokens)
        if self._parallel.shard.is_first:
            self._embed(plan, step, tokens)
        else:
            self._receive_inputs(tokens)
        hidden = self._forward(step)
        if self._parallel.shard.is_last:
            self._outputs.fill(outcome, hidden)
        else:
            self._send_outputs(hidden, tokens)

    def _prepare_step(self, plan: Plan, tokens: int) -> Step:
        rank = self.adapters.largest_rank(chunk.slot for chunk in plan.chunks)
        shape = self.kernels.step_shape(tokens, len(plan.chunks), rank, self.model.query_group, len(self._inputs))
        step = self._buffers.prepare(plan.chunks, shape)
        self.model.rotary.write(step, tokens, self._rows.prompt_lengths)
        return step

    def _forward(self, step: Step) -> Tensor:
        """The first step of a replayable shape runs eagerly and is then captured. Later ones replay that."""
        shape = step.shape
        if shape in self._replays:
            return self._replays[shape]()

        def forward() -> Tensor:
            inputs = self._inputs[: shape.tokens]
            return self.model.forward(inputs, self._caches, self._draft_inputs[: shape.tokens], step)

        hidden = forward()
        if shape.replayable:
            self._replays[shape] = self.kernels.capture(forward)
        return hidden

    def _receive_inputs(self, tokens: int) -> None:
        self._parallel.receive_from_previous_stage(self._inputs[:tokens])
        if self.model.draft_layers:
            self._parallel.receive_from_previous_stage(self._draft_inputs[:tokens])

    def _send_outputs(self, last_update: Tensor, tokens: int) -> None:
        self._parallel.send_to_next_stage(self._inputs[:tokens] + last_update[:tokens])
        if self.model.draft_layers:
            self._parallel.send_to_next_stage(self._draft_inputs[:tokens])

    def _embed(self, plan: Plan, step: Step, tokens: int) -> None:
        assert self.model.embed
        ids = self._rows.tokens[step.rows[:tokens], step.positions[:tokens]]
        self._inputs[:tokens] = self.model.embed(ids, plan.chunks, self.adapters)
        if plan.placements or self._rows.embeddings:
            self._replace_inputs(plan)

    def _replace_inputs(self, plan: Plan) -> None:
        """Overwrites tokens' embeddings with image features, and with prompts that came as embeddings."""
        row_origins = {}  # where each row's position 0 would be in this step
        first = 0
        for chunk in plan.chunks:
            row_origins[chunk.row] = first - chunk.start
            if chunk.row in self._rows.embeddings:
                self._copy_given_embeddings(chunk, first)
            first += chunk.count
        for placement in plan.placements:
            assert self._features
            first = row_origins[placement.row] + placement.position
            self._inputs[first : first + placement.count] = self._features.read(placement)

    def _copy_given_embeddings(self, chunk: Chunk, first: int) -> None:
        given = self._rows.embeddings[chunk.row]
        end = chunk.start + chunk.count
        piece = given[chunk.start : end]
        self._inputs[first : first + len(piece)].copy_(piece, non_blocking=True)
        if end >= len(given):
            del self._rows.embeddings[chunk.row]
