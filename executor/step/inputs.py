"""What a stage's forward pass starts from: its tokens' embeddings, or what the stage before it sends."""

from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.state import Caches
from lorakeet.executor.step.features import Features
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import Step
from lorakeet.link.plan import Chunk, Plan


class Inputs:
    """Its buffers never move, so that a forward pass over them can be replayed."""

    def __init__(self, model: Model, kernels: Kernels, rows: Rows, features: Features | None, max_tokens: int) -> None:
        self._model = model
        self._parallel = model.parallel
        self._rows = rows
        self._features = features
        width = model.architecture.hidden_size
        self._residual = kernels.allocate((max_tokens, width), kernels.activation_dtype)
        self._draft_inputs = self._residual.new_zeros(max_tokens, len(model.draft_layers), width)

    def fill(self, plan: Plan, step: Step, tokens: int, adapters: AdapterPool) -> None:
        if self._parallel.shard.is_first:
            self._embed(plan, step, tokens, adapters)
        else:
            self._receive(tokens)

    def forward(self, caches: Caches, step: Step) -> Tensor:
        tokens = step.shape.tokens
        return self._model.forward(self._residual[:tokens], caches, self._draft_inputs[:tokens], step)

    def pass_on(self, last_update: Tensor, tokens: int) -> None:
        """Sends the next stage its inputs."""
        self._parallel.send_to_next_stage(self._residual[:tokens] + last_update[:tokens])
        if self._model.draft_layers:
            self._parallel.send_to_next_stage(self._draft_inputs[:tokens])

    def for_draft(self, tokens: int) -> Tensor:
        """The states that a draft model reads, side by side."""
        return self._draft_inputs[:tokens].flatten(1)

    def _receive(self, tokens: int) -> None:
        self._parallel.receive_from_previous_stage(self._residual[:tokens])
        if self._model.draft_layers:
            self._parallel.receive_from_previous_stage(self._draft_inputs[:tokens])

    def _embed(self, plan: Plan, step: Step, tokens: int, adapters: AdapterPool) -> None:
        assert self._model.embed
        ids = self._rows.tokens[step.rows[:tokens], step.positions[:tokens]]
        self._residual[:tokens] = self._model.embed(ids, plan.chunks, adapters)
        if plan.placements or self._rows.embeddings:
            self._replace_embeddings(plan)

    def _replace_embeddings(self, plan: Plan) -> None:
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
            self._residual[first : first + placement.count] = self._features.read(placement)

    def _copy_given_embeddings(self, chunk: Chunk, first: int) -> None:
        given = self._rows.embeddings[chunk.row]
        end = chunk.start + chunk.count
        piece = given[chunk.start : end]
        self._residual[first : first + len(piece)].copy_(piece, non_blocking=True)
        if end >= len(given):
            del self._rows.embeddings[chunk.row]
