"""An executor's share of a model: an embedding, a range of layers, a head, and perhaps an image encoder."""

from collections.abc import Sequence

from torch import Tensor

from lorakeet.executor.layers import Norm
from lorakeet.executor.models.lfm2 import lfm2_layer
from lorakeet.executor.models.llama import llama_layer
from lorakeet.executor.models.vision import ImageEncoder
from lorakeet.executor.rotary import Rotary
from lorakeet.executor.vocabulary import Embedding, Head
from lorakeet.executor.weights import Weights
from lorakeet.kernels.step import Step

LAYERS = {"llama": llama_layer, "lfm2": lfm2_layer}


class Model:
    def __init__(self, weights: Weights) -> None:
        spec, shard = weights.spec, weights.parallel.shard
        self.spec, self.parallel = spec, weights.parallel
        self.rotary = Rotary(spec.rope, weights.kernels.device)
        self.query_group = spec.heads // max(spec.kv_heads, shard.size)
        # The largest tensors come first, so that their passing copies do not add to the peak of memory.
        self.embed = Embedding(weights) if shard.is_first else None
        self.head = Head(weights, self.embed) if shard.is_last and spec.generates else None
        self.layers = [LAYERS[spec.family](weights, index) for index in shard.layers]
        self.norm = Norm(weights, spec.final_norm) if shard.is_last else None
        self.encoder = ImageEncoder(weights, spec.vision) if shard.is_first and spec.vision else None
        self.states = [layer.mixer.state for layer in self.layers]

    def forward(self, residual: Tensor, states: Sequence[Tensor], step: Step) -> Tensor:
        """Works on [tokens, hidden] in place. Returns the head's input, or in an earlier stage what is left to add."""
        update = None
        for layer, state in zip(self.layers, states, strict=True):
            update = layer(residual, update, state, step)
        assert update is not None
        return self.norm(residual, update, step) if self.norm else update
