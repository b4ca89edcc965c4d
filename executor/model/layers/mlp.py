"""Runs the parts that work on each token by itself."""

from torch import Tensor

from lorakeet.executor.model.layers.basics import Branch, Linear, Pass
from lorakeet.executor.model.weights import Weights
from lorakeet.models import parts
from lorakeet.models.modules import Scope


class GatedMLP(Branch):
    def __init__(self, weights: Weights, part: parts.GatedMLP, scope: Scope, sums_over_ranks: bool = True) -> None:
        super().__init__(weights)
        self._gate_up = Linear(weights, part.gate_up(scope))
        self._activation = part.activation
        self._down = Linear(weights, part.down(scope), sums_over_ranks)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        step = current.step
        inner = self._kernels.gated_activation(self._gate_up(x, step), self._activation, step.segments)
        return self._down(inner, step)


class MLP(Branch):
    def __init__(self, weights: Weights, part: parts.MLP, scope: Scope) -> None:
        super().__init__(weights)
        self._up = Linear(weights, part.up(scope))
        self._activation = part.activation
        self._down = Linear(weights, part.down(scope))

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        step = current.step
        inner = self._kernels.activate(self._up(x, step), self._activation, step.segments)
        return self._down(inner, step)
