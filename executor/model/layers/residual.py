"""Runs a layer's residual blocks. A block leaves its update to the next norm, which adds it as it reads."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lorakeet.executor.model.layers.attention import Attention
from lorakeet.executor.model.layers.basics import Branch, Norm, Pass
from lorakeet.executor.model.layers.experts import Experts
from lorakeet.executor.model.layers.mlp import MLP, GatedMLP
from lorakeet.executor.model.layers.per_layer import PerLayerGate
from lorakeet.executor.model.layers.recurrent import GatedDeltaNet, ShortConv
from lorakeet.executor.model.state import State
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.step import Step
from lorakeet.models import parts
from lorakeet.models.modules import Scope

BRANCHES: dict[type[parts.Branch], Callable[[Weights, Any, Scope], Branch]] = {
    parts.Attention: Attention,
    parts.ShortConv: ShortConv,
    parts.GatedDeltaNet: GatedDeltaNet,
    parts.GatedMLP: GatedMLP,
    parts.MLP: MLP,
    parts.Experts: Experts,
    parts.PerLayerGate: PerLayerGate,
}


class Residual:
    def __init__(self, weights: Weights, part: parts.Residual, scope: Scope) -> None:
        self._kernels = weights.kernels
        self._norm = _load_norm(weights, part.norm, scope)
        self.branch = BRANCHES[type(part.branch)](weights, part.branch, scope)
        self._post_norm = _load_norm(weights, part.post_norm, scope)
        sum_scale = part.sum_scale(scope)
        self._sum_scale = float(weights.vector(sum_scale)) if sum_scale else 1.0
        self._update_scale = part.scale * self._sum_scale

    def __call__(self, residual: Tensor, update: Tensor | None, current: Pass) -> Tensor:
        """Adds the last block's `update` to `residual`, and returns its own."""
        step = current.step
        update = self.branch(self._branch_input(residual, update, step), current)
        if self._post_norm:
            update = self._post_norm(update, None, step)
        if self._update_scale != 1:
            self._kernels.scale(update, self._update_scale, step.segments)
        if self._sum_scale != 1:
            self._kernels.scale(residual, self._sum_scale, step.segments)
        return update

    def _branch_input(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        if self._norm:
            return self._norm(residual, update, step)
        if update is not None:
            self._kernels.add(residual, update, step.segments)
        return residual


class Layer:
    def __init__(self, weights: Weights, stack: parts.Stack, index: int) -> None:
        self.index = index
        self.blocks = [Residual(weights, part, stack.scope_of(index)) for part in stack.layers[index]]

    @property
    def states(self) -> dict[str, State]:
        return {name: state for block in self.blocks for name, state in block.branch.states.items()}

    def __call__(self, residual: Tensor, update: Tensor | None, current: Pass) -> Tensor:
        """Returns its last update, which is not yet added to `residual`."""
        for block in self.blocks:
            update = block(residual, update, current)
        assert update is not None
        return update


def _load_norm(weights: Weights, part: parts.Norm | None, scope: Scope) -> Norm | None:
    if part is None:
        return None
    return Norm(weights, part, part.module(scope))
