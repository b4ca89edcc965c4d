"""A whole model: an embedding, a range of one family's layers, a head, and perhaps an image encoder."""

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
        self.spec = spec = weights.spec
        self.rotary = Rotary(spec.rope, weights.kernels.device)
        # The largest tensors come first, so that their passing copies do not add to the peak of memory.
        self.embed = Embedding(weights)
        self.head = Head(weights, self.embed) if spec.generates else None
        self.layers = [LAYERS[spec.family](weights, index) for index in weights.parallel.layers]
        self.norm = Norm(weights, spec.final_norm)
        self.encoder = ImageEncoder(weights, spec.vision) if spec.vision else None
        self.states = [layer.mixer.state for layer in self.layers]

    def forward(self, residual: Tensor, states: Sequence[Tensor], step: Step) -> Tensor:
        """From embeddings [tokens, hidden], which it overwrites, to the head's input."""
        update = None
        for layer, state in zip(self.layers, states, strict=True):
            update = layer(residual, update, state, step)
        return self.norm(residual, update, step)
