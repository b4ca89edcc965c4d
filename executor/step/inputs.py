"""What a stage's forward pass starts from: its tokens' embeddings, or what the stage before it sends."""

from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.layers.basics import Pass
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.state import Caches
from lorakeet.executor.step.features import Features
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import Step
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Plan


class Inputs:
    """Its buffers never move, so that a forward pass over them can be replayed."""

    def __init__(self, model: Model, kernels: Kernels, rows: Rows, features: Features | None, max_tokens: int) -> None:
        self._model = model
        self._kernels = kernels
        self._parallel = model.parallel
        self._shard = model.parallel.shard
        self._rows = rows
        self._features = features
        self._received_widths = model.side_inputs_from(self._shard.layers.start)
        self._sent_names = list(model.side_inputs_from(self._shard.layers.stop))

        width = model.architecture.hidden_size
        self._residual = kernels.allocate((max_tokens, width), kernels.activation_dtype)
        # The first stage keeps here the rows of the per-layer table, from which it makes the side inputs.
        self._side = kernels.allocate((max_tokens, sum(self._received_widths.values())), kernels.activation_dtype)
        self._draft_inputs = self._residual.new_zeros(max_tokens, len(model.draft_layers), width)

    def fill(self, plan: Plan, step: Step, tokens: int, adapters: AdapterPool) -> None:
        if self._shard.is_first:
            self._embed(plan, step, tokens, adapters)
        else:
            self._receive(tokens)
        if tokens < step.shape.tokens and not self._kernels.skips_padding:
            self._residual[tokens : step.shape.tokens].zero_()

    def forward(self, caches: Caches, step: Step) -> Tensor:
        """Returns the head's input. An earlier stage returns its last update, and then the next stage's side inputs."""
        tokens = step.shape.tokens
        current = Pass(step, caches, self._side_inputs(step))
        output = self._model.forward(self._residual[:tokens], self._draft_inputs[:tokens], current)
        if not self._sent_names:
            return output
        side_inputs = [current.side_inputs[name] for name in self._sent_names]
        return self._kernels.join([output, *side_inputs], step.segments)

    def pass_on(self, output: Tensor, tokens: int) -> None:
        """Sends the next stage its inputs, given what `forward` returned."""
        last_update, side_inputs = output[:tokens].tensor_split([self._residual.shape[1]], dim=1)
        self._parallel.send_to_next_stage(self._residual[:tokens] + last_update)
        if self._sent_names:
            self._parallel.send_to_next_stage(side_inputs)
        if self._model.draft_layers:
            self._parallel.send_to_next_stage(self._draft_inputs[:tokens])

    @property
    def for_draft(self) -> Tensor:
        """The states that a draft model reads, side by side."""
        return self._draft_inputs.flatten(1)

    def _side_inputs(self, step: Step) -> dict[str, Tensor]:
        tokens = step.shape.tokens
        if self._model.per_layer_inputs:
            return self._model.per_layer_inputs(self._residual[:tokens], self._side[:tokens], step)
        columns = self._side[:tokens].split(list(self._received_widths.values()), dim=1)
        return dict(zip(self._received_widths, columns, strict=True))

    def _receive(self, tokens: int) -> None:
        self._parallel.receive_from_previous_stage(self._residual[:tokens])
        if self._received_widths:
            self._parallel.receive_from_previous_stage(self._side[:tokens])
        if self._model.draft_layers:
            self._parallel.receive_from_previous_stage(self._draft_inputs[:tokens])

    def _embed(self, plan: Plan, step: Step, tokens: int, adapters: AdapterPool) -> None:
        assert self._model.embed
        ids = self._rows.tokens[step.rows[:tokens], step.positions[:tokens]]
        self._residual[:tokens] = self._model.embed(ids, plan.chunks, adapters)
        if self._model.per_layer_inputs:
            self._side[:tokens] = self._model.per_layer_inputs.embed(ids, plan.chunks, adapters)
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
        # The device converts the type. On the host that would make an unpinned copy, for which the step would wait.
        self._residual[first : first + len(piece)] = piece.to(self._residual.device, non_blocking=True)
        if end >= len(given):
            del self._rows.embeddings[chunk.row]
