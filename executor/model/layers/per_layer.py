"""Makes the input that each layer gets from the token itself, and runs the branch that reads it."""

from torch import Tensor

from lorakeet.executor.model.layers.basics import Branch, Linear, Norm, Pass
from lorakeet.executor.model.vocabulary import Embedding
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.step import Step
from lorakeet.models import parts
from lorakeet.models.modules import Scope


class PerLayerInputs:
    def __init__(self, weights: Weights, part: parts.PerLayerInputs) -> None:
        self._kernels = weights.kernels
        self._width = part.width
        self.embed = Embedding(weights, part.embedding, part.embedding_scale)
        self._projection = Linear(weights, part.projection)
        self._norm = Norm(weights, part.norm, part.norm_module(weights.architecture.scope))

    def __call__(self, embeddings: Tensor, looked_up: Tensor, step: Step) -> dict[str, Tensor]:
        """Returns side inputs. `looked_up` is what `embed` gave for the step's tokens."""
        kernels = self._kernels
        inputs = self._projection(embeddings, step)
        kernels.scale(inputs, embeddings.shape[1] ** -0.5, step.segments)
        self._norm.in_place(inputs, step)
        kernels.add(inputs, looked_up, step.segments)
        kernels.scale(inputs, 2**-0.5, step.segments)
        return {per_layer_name(layer): columns for layer, columns in enumerate(inputs.split(self._width, dim=1))}


class PerLayerGate(Branch):
    def __init__(self, weights: Weights, part: parts.PerLayerGate, scope: Scope) -> None:
        super().__init__(weights)
        self._input_name = per_layer_name(part.layer)
        self._gate = Linear(weights, part.gate(scope))
        self._activation = part.activation
        self._projection = Linear(weights, part.projection(scope))

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        step = current.step
        own_input = current.side_inputs[self._input_name]
        gated = self._kernels.gate(own_input, self._gate(x, step), self._activation, step.segments)
        return self._projection(gated, step)


def per_layer_name(layer: int) -> str:
    """The name of a layer's own input among a pass's side inputs."""
    return f"input of layer {layer}"
