"""Runs a mixture of experts."""

from torch import Tensor

from lorakeet.executor.model.layers.basics import Branch, Linear, Pass
from lorakeet.executor.model.layers.mlp import GatedMLP
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import Activation
from lorakeet.kernels.mixture import Mixture
from lorakeet.models import parts
from lorakeet.models.modules import Scope


class Experts(Branch):
    """Every rank routes every token, and runs its own share of the experts. One sum over the ranks then serves all."""

    def __init__(self, weights: Weights, part: parts.Experts, scope: Scope) -> None:
        super().__init__(weights)
        self._parallel = weights.parallel
        self._router = Linear(weights, part.router_module(scope))
        stacks = part.stacks(scope)
        choice_bias = part.choice_bias(scope)
        self._mixture = Mixture(
            routing=part.router.routing,
            choice_bias=weights.vector(choice_bias) if choice_bias else None,
            first_expert=weights.shard.experts_of(stacks.gate).start,
            gate=weights.stack(stacks.gate),
            up=weights.stack(stacks.up),
            down=weights.stack(stacks.down),
            clamp=part.clamp,
        )
        self._shared: GatedMLP | None = None
        if part.shared:
            self._shared = GatedMLP(weights, part.shared, scope.inside(part.name), sums_over_ranks=False)
            self._shared_gate = Linear(weights, part.shared_gate(scope))

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        step = current.step
        y = self._kernels.mix_experts(x, self._router(x, step), self._mixture, step.segments)
        if self._shared:
            shared = self._shared(x, current)
            gate = self._kernels.activate(self._shared_gate(x, step), Activation.SIGMOID, step.segments)
            self._kernels.scale(shared, gate, step.segments)
            self._kernels.add(y, shared, step.segments)
        return self._parallel.all_reduce(y)
