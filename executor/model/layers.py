"""The class that runs each part of `lorakeet.models.parts`. Kernels apply each token's adapter as they go."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lorakeet.executor.model.state import Caches, PagedState, State
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import UNLIMITED, Heads
from lorakeet.kernels.step import Step
from lorakeet.models import parts
from lorakeet.models.modules import Scope, Unit, members


class Linear:
    def __init__(self, weights: Weights, unit: Unit) -> None:
        self._kernels = weights.kernels
        self._parallel = weights.parallel
        self._products = weights.linear(unit)
        self._is_partial_sum = members(unit)[0].is_summed_over_ranks
        if len(self._products) > 1 or weights.shard.size > 1:
            self._kernels.records = False  # Joining products and summing over ranks both call torch.

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        outputs = [self._kernels.linear(x, weight, slices, step.segments) for weight, slices in self._products]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        if self._is_partial_sum:
            return self._parallel.all_reduce(y)
        return y


class Norm:
    def __init__(self, weights: Weights, part: parts.Norm, scope: Scope) -> None:
        self._kernels = weights.kernels
        self._norm = weights.norm(part, scope)

    def __call__(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum normalised."""
        return self._kernels.add_norm(residual, update, self._norm, step.segments)

    def of_each_head(self, heads: Tensor, step: Step) -> None:
        """Normalises in place."""
        self._kernels.norm_heads(heads, self._norm, step.segments)


class Branch(ABC):
    """What a residual block computes. One that declares a `state` finds its pages at `caches[self.path]`."""

    def __init__(self, weights: Weights, part: Any, scope: Scope) -> None:
        self._kernels = weights.kernels
        self.path = scope.inside(part.name).path
        self.state: PagedState | None = None

    @abstractmethod
    def __call__(self, x: Tensor, caches: Caches, step: Step) -> Tensor: ...


class Attention(Branch):
    def __init__(self, weights: Weights, part: parts.Attention, scope: Scope) -> None:
        super().__init__(weights, part, scope)
        heads = part.heads.of_one_rank(weights.shard.size if scope.sharded else 1)
        rope = weights.architecture.ropes.index(part.rope) if part.rope else None
        self._heads = replace(kernel_heads(part, rope), count=heads.query, kv_scales=weights.kv_scales(part, scope))
        self._qkv = Linear(weights, part.qkv(scope))
        self._output = Linear(weights, part.output(scope))
        window = part.window if part.causal else None
        self.state = PagedState(self._kernels.kv_page_shape(heads.kv, heads.dim), weights.kv_dtype, window)

        q_columns = slice(0, heads.query * heads.dim)
        k_columns = slice(q_columns.stop, q_columns.stop + heads.kv * heads.dim)
        self._head_norms: list[tuple[Norm, slice]] = []
        for norm, columns in ((part.q_norm, q_columns), (part.k_norm, k_columns)):
            if norm:
                self._head_norms.append((Norm(weights, norm, part.head_scope(scope)), columns))

    def __call__(self, x: Tensor, caches: Caches, step: Step) -> Tensor:
        qkv = self._qkv(x, step)
        for norm, columns in self._head_norms:
            norm.of_each_head(qkv[:, columns], step)
        cache = caches[self.path]
        attended = self._kernels.attention(qkv, cache.pages, self._heads, cache.seen_by(step))
        return self._output(attended, step)


def kernel_heads(part: parts.Attention, rope: int | None) -> Heads:
    """What the kernels need to know of a whole attention part. `rope` is its table's place in the step."""
    if part.window is None or part.window > UNLIMITED:
        reach = UNLIMITED
    elif part.causal:
        reach = part.window - 1  # A causal window counts the token itself.
    else:
        reach = part.window
    return Heads(
        count=part.heads.query,
        dim=part.heads.dim,
        scale=part.softmax_scale,
        softcap=part.softcap,
        rope=rope,
        behind=reach,
        ahead=0 if part.causal else reach,
    )


class ShortConv(Branch):
    def __init__(self, weights: Weights, part: parts.ShortConv, scope: Scope) -> None:
        super().__init__(weights, part, scope)
        self._input = Linear(weights, part.input(scope))
        self._convolution = weights.convolution(part.convolution(scope))
        self._output = Linear(weights, part.output(scope))
        # A draft that is rejected must not have overwritten the inputs that came before it.
        kept_tokens = max(1, part.conv_width - 1 + weights.draft_tokens)
        channels = self._convolution.weight.shape[1]
        self.state = PagedState((kept_tokens, channels), self._kernels.activation_dtype)

    def __call__(self, x: Tensor, caches: Caches, step: Step) -> Tensor:
        cache = caches[self.path]
        mixed = self._kernels.short_conv(self._input(x, step), cache.pages, self._convolution, cache.seen_by(step))
        return self._output(mixed, step)


class GatedMLP(Branch):
    def __init__(self, weights: Weights, part: parts.GatedMLP, scope: Scope) -> None:
        super().__init__(weights, part, scope)
        self._gate_up = Linear(weights, part.gate_up(scope))
        self._activation = part.activation
        self._down = Linear(weights, part.down(scope))

    def __call__(self, x: Tensor, caches: Caches, step: Step) -> Tensor:
        inner = self._kernels.gated_activation(self._gate_up(x, step), self._activation, step.segments)
        return self._down(inner, step)


class MLP(Branch):
    def __init__(self, weights: Weights, part: parts.MLP, scope: Scope) -> None:
        super().__init__(weights, part, scope)
        self._up = Linear(weights, part.up(scope))
        self._activation = part.activation
        self._down = Linear(weights, part.down(scope))

    def __call__(self, x: Tensor, caches: Caches, step: Step) -> Tensor:
        inner = self._kernels.activate(self._up(x, step), self._activation, step.segments)
        return self._down(inner, step)


BRANCHES: dict[type[parts.Branch], type[Branch]] = {
    parts.Attention: Attention,
    parts.ShortConv: ShortConv,
    parts.GatedMLP: GatedMLP,
    parts.MLP: MLP,
}


class Residual:
    def __init__(self, weights: Weights, part: parts.Residual, scope: Scope) -> None:
        self._norm = Norm(weights, part.norm, scope)
        self.branch = BRANCHES[type(part.branch)](weights, part.branch, scope)
        self._post_norm = Norm(weights, part.post_norm, scope) if part.post_norm else None

    def __call__(self, residual: Tensor, update: Tensor | None, caches: Caches, step: Step) -> Tensor:
        """Adds the last block's `update` to `residual`, and returns its own for the next norm to add."""
        update = self.branch(self._norm(residual, update, step), caches, step)
        if self._post_norm:
            return self._post_norm(update, None, step)
        return update


class Layer:
    def __init__(self, weights: Weights, stack: parts.Stack, index: int) -> None:
        self.index = index
        self.blocks = [Residual(weights, part, stack.scope_of(index)) for part in stack.layers[index]]

    @property
    def states(self) -> dict[str, State]:
        return {block.branch.path: block.branch.state for block in self.blocks if block.branch.state}

    def __call__(self, residual: Tensor, update: Tensor | None, caches: Caches, step: Step) -> Tensor:
        """Returns its last update, which is not yet added to `residual`."""
        for block in self.blocks:
            update = block(residual, update, caches, step)
        assert update is not None
        return update
