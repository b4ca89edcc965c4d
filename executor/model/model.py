"""An executor's share of a model: an embedding, a range of layers, a head, and perhaps an image encoder."""

import torch
from torch import Tensor

from lorakeet.executor.model.eagle import Eagle
from lorakeet.executor.model.layers.basics import Norm, Pass
from lorakeet.executor.model.layers.per_layer import PerLayerInputs, per_layer_name
from lorakeet.executor.model.layers.residual import Layer
from lorakeet.executor.model.rotary import Rotary
from lorakeet.executor.model.state import RecurrentState
from lorakeet.executor.model.vision import ImageEncoder
from lorakeet.executor.model.vocabulary import Embedding, Head
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import Weight
from lorakeet.loading.eagle import DraftCheckpoint


class Model:
    def __init__(self, weights: Weights, draft: DraftCheckpoint | None = None) -> None:
        architecture = weights.architecture
        shard = weights.shard
        self.architecture = architecture
        self.parallel = weights.parallel
        self.rotary = Rotary(architecture.position_tables, weights.kernels.device)
        self.query_group = max(
            (attention.heads.of_one_rank(shard.size).group for attention in architecture.attentions), default=1
        )

        # The largest tensors come first, so that their passing copies do not add to the peak of memory.
        self.embed: Embedding | None = None
        self.head: Head | None = None
        self.per_layer_inputs: PerLayerInputs | None = None
        if shard.is_first and architecture.per_layer_inputs:
            self.per_layer_inputs = PerLayerInputs(weights, architecture.per_layer_inputs)
        if shard.is_first:
            self.embed = Embedding(weights, architecture.embedding, architecture.embedding_scale)
        if shard.is_last and architecture.generates:
            self.head = Head(weights, self.embed)

        self.layers = [Layer(weights, architecture.stack, index) for index in shard.layers]
        self.states = {path: state for layer in self.layers for path, state in layer.states.items()}
        self.has_recurrent_state = any(isinstance(state, RecurrentState) for state in self.states.values())
        self.norm: Norm | None = None
        if shard.is_last:
            self.norm = Norm(weights, architecture.final_norm, architecture.final_norm.module(architecture.scope))

        self.encoder: ImageEncoder | None = None
        if shard.is_first and architecture.vision:
            self.encoder = ImageEncoder(weights, architecture.vision)

        self.draft_layers = draft.draft.draft_layers if draft else ()
        self.eagle: Eagle | None = None
        if draft and self.parallel.leads:
            embedding = None if draft.draft.has_own_embedding else self._whole_embedding(weights)
            self.eagle = Eagle(draft, weights.kernels, embedding)

    def forward(self, residual: Tensor, draft_inputs: Tensor, current: Pass) -> Tensor:
        """Works on [tokens, hidden] in place. Returns the head's input, or in an earlier stage what is left to add.

        `draft_inputs` is [tokens, len(draft_layers), hidden], and gets the inputs of those layers.
        """
        update = None
        for layer in self.layers:
            self._keep_for_draft(layer.index, residual, update, draft_inputs)
            update = layer(residual, update, current)
        assert update is not None
        if self.norm:
            self._keep_for_draft(len(self.architecture.layers), residual, update, draft_inputs)
            return self.norm(residual, update, current.step)
        return update

    def side_inputs_from(self, first_layer: int) -> dict[str, int]:
        """The names and widths of the side inputs that are made before `first_layer`, and read from there on."""
        architecture = self.architecture
        widths = {}
        for name, (attention, _) in architecture.stack.borrowed_kv(first_layer).items():
            heads = attention.heads.of_one_rank(self.parallel.shard.size)
            widths[name] = 2 * heads.kv * heads.dim
        if architecture.per_layer_inputs:
            for layer in range(first_layer, len(architecture.layers)):
                widths[per_layer_name(layer)] = architecture.per_layer_inputs.width
        return widths

    def _keep_for_draft(self, layer: int, residual: Tensor, update: Tensor | None, draft_inputs: Tensor) -> None:
        """Copies out the input of `layer`, if the draft reads it."""
        for place, index in enumerate(self.draft_layers):
            if index == layer:
                torch.add(residual, 0 if update is None else update, out=draft_inputs[:, place])

    def _whole_embedding(self, weights: Weights) -> Weight:
        if self.embed and weights.shard.size == 1:
            return self.embed.table
        return weights.kernels.pack_table(weights.checkpoint.weight(self.architecture.embedding))
