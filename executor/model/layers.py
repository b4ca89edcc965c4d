"""The layers that models are made of. Each applies its tokens' adapters itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.interface import UNLIMITED, Activation, Heads
from lorakeet.kernels.step import Step
from lorakeet.loading.spec import Kind


@dataclass(frozen=True)
class PagedState:
    """A layer's declaration of what it keeps for each page of tokens."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Linear:
    def __init__(self, weights: Weights, name: str) -> None:
        self._kernels, self._parallel = weights.kernels, weights.parallel
        self._products = weights.linear(name)
        self._is_partial = weights.spec.parts_of(name)[0].kind is Kind.ROW
        self._kernels.records &= len(self._products) == 1 and self._parallel.shard.size == 1

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        outputs = [self._kernels.linear(x, weight, slices, step.segments) for weight, slices in self._products]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return self._parallel.all_reduce(y) if self._is_partial else y


class Norm:
    """An RMS norm, or a layer norm if the module has a bias."""

    def __init__(self, weights: Weights, name: str, eps: float | None = None) -> None:
        self._kernels, self._norm = weights.kernels, weights.norm(name, weights.spec.norm_eps if eps is None else eps)

    def __call__(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        """Adds `update` to `residual` in place first."""
        return self._kernels.add_norm(residual, update, self._norm, step.segments)


class Attention:
    def __init__(self, weights: Weights, name: str, window: int, out: str = "o_proj", head_norms: bool = False) -> None:
        spec, ranks, self._kernels = weights.spec, weights.parallel.shard.size, weights.kernels
        heads, kv_heads, dim = spec.heads // ranks, max(1, spec.kv_heads // ranks), spec.head_dim
        # A causal window counts the token itself. A bidirectional one reaches that far each way.
        reach = (window - spec.causal) if window else UNLIMITED
        self._heads = Heads(
            count=heads,
            dim=dim,
            scale=dim**-0.5,
            rope=0,
            behind=reach,
            ahead=0 if spec.causal else reach,
            kv_scales=weights.kv_scales(name),
        )
        self._qkv, self._out = Linear(weights, f"{name}.qkv_proj"), Linear(weights, f"{name}.{out}")
        columns = {"q": slice(heads * dim), "k": slice(heads * dim, (heads + kv_heads) * dim)} if head_norms else {}
        self._norms = [(cut, weights.norm(f"{name}.{x}_layernorm", spec.norm_eps)) for x, cut in columns.items()]
        self.state = PagedState(self._kernels.kv_page_shape(kv_heads, dim), weights.kv_dtype)

    def __call__(self, x: Tensor, cache: Tensor, step: Step) -> Tensor:
        qkv = self._qkv(x, step)
        for columns, norm in self._norms:
            self._kernels.norm_heads(qkv[:, columns], norm, step.segments)
        return self._out(self._kernels.attention(qkv, cache, self._heads, step), step)


class ShortConv:
    def __init__(self, weights: Weights, name: str) -> None:
        self._kernels, self._taps = weights.kernels, weights.taps(f"{name}.conv")
        self._in, self._out = Linear(weights, f"{name}.in_proj"), Linear(weights, f"{name}.out_proj")
        taps, width = self._taps.weight.shape  # A rejected draft must not have overwritten what came before it.
        self.state = PagedState((max(1, taps - 1 + weights.draft_tokens), width), self._kernels.activation_dtype)

    def __call__(self, x: Tensor, state: Tensor, step: Step) -> Tensor:
        return self._out(self._kernels.short_conv(self._in(x, step), state, self._taps, step), step)


class GatedMLP:
    def __init__(self, weights: Weights, gate_up: str, down: str) -> None:
        self._kernels = weights.kernels
        self._gate_up, self._down = Linear(weights, gate_up), Linear(weights, down)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._kernels.gated_activation(self._gate_up(x, step), Activation.SILU, step.segments), step)


class GeluMLP:
    def __init__(self, weights: Weights, up: str, down: str, activation: str) -> None:
        self._kernels = weights.kernels
        self._activation = Activation.GELU if activation == "gelu" else Activation.GELU_TANH
        self._up, self._down = Linear(weights, up), Linear(weights, down)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._kernels.activate(self._up(x, step), self._activation, step.segments), step)


@dataclass(frozen=True)
class Block:
    """One layer of a language model: tokens are mixed, then channels."""

    mixer_norm: Norm
    mixer: Attention | ShortConv
    mlp_norm: Norm
    mlp: GatedMLP

    def __call__(self, residual: Tensor, update: Tensor | None, state: Tensor, step: Step) -> Tensor:
        """Returns its last update to the residual, which the next norm adds."""
        update = self.mixer(self.mixer_norm(residual, update, step), state, step)
        return self.mlp(self.mlp_norm(residual, update, step), step)
