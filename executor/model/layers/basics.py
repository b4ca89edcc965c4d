"""What every branch is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from lorakeet.executor.model.state import Caches, State
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.step import Step
from lorakeet.models import parts
from lorakeet.models.modules import Module, Unit, members


@dataclass(frozen=True)
class Pass:
    """One forward pass, as the branches see it."""

    step: Step
    caches: Caches
    # What some layers need besides the residual stream, by name. Each has a row for every token.
    side_inputs: dict[str, Tensor] = field(default_factory=dict)


class Branch(ABC):
    """What a residual block computes."""

    def __init__(self, weights: Weights) -> None:
        self._kernels = weights.kernels
        self.states: dict[str, State] = {}  # It finds each under the same name in a pass's caches.

    @abstractmethod
    def __call__(self, x: Tensor, current: Pass) -> Tensor: ...


class Linear:
    def __init__(self, weights: Weights, unit: Unit, sums_over_ranks: bool = True) -> None:
        """Unless `sums_over_ranks`, the caller does that."""
        self._kernels = weights.kernels
        self._parallel = weights.parallel
        self._products = weights.linear(unit)
        self._is_partial_sum = sums_over_ranks and members(unit)[0].is_summed_over_ranks
        if weights.shard.size > 1:
            self._kernels.records = False  # Summing over ranks calls torch.

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        outputs = [self._kernels.linear(x, weight, slices, step.segments) for weight, slices in self._products]
        y = outputs[0] if len(outputs) == 1 else self._kernels.join(outputs, step.segments)
        if self._is_partial_sum:
            return self._parallel.all_reduce(y)
        return y


class Norm:
    def __init__(self, weights: Weights, part: parts.Norm, module: Module) -> None:
        self._kernels = weights.kernels
        self._parallel = weights.parallel
        self._norm = weights.norm(module, part.eps)
        self._is_divided = module.split is not None and weights.shard.size > 1

    def __call__(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum normalised."""
        return self._kernels.add_norm(residual, update, self._norm, step.segments)

    def in_place(self, x: Tensor, step: Step) -> None:
        """Normalises each run of its own width, such as each head."""
        correction = self._correction_for_other_ranks(x) if self._is_divided else None
        self._kernels.norm_heads(x, self._norm, step.segments)
        if correction is not None:
            self._kernels.scale(x, correction, step.segments)

    def _correction_for_other_ranks(self, x: Tensor) -> Tensor:
        """The kernel divides by the root mean square of this rank's part, where that of the whole vector is wanted."""
        own = x.float().square().mean(1, keepdim=True) + self._norm.eps
        whole = self._parallel.all_reduce(own.clone()) / self._parallel.shard.size
        return (own / whole).sqrt()
