"""The layers that models are made of. Each applies its tokens' adapters itself."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.executor.weights import Weights
from lorakeet.kernels.step import Step
from lorakeet.spec import Kind, ModelSpec


@dataclass(frozen=True)
class KvState:
    """A layer's declaration that it keeps keys and values in pages."""

    kv_heads: int
    head_dim: int


class Linear:
    def __init__(self, weights: Weights, name: str) -> None:
        self._kernels, self._parallel = weights.kernels, weights.parallel
        self._weight, self._slices = weights.linear(name)
        self._is_partial = weights.spec.parts_of(name)[0].kind is Kind.ROW

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        y = self._kernels.linear(x, self._weight, self._slices, step.segments)
        return self._parallel.all_reduce(y) if self._is_partial else y


class RMSNorm:
    def __init__(self, weights: Weights, name: str) -> None:
        self._kernels, self._eps = weights.kernels, weights.spec.norm_eps
        self._weight, self._part = weights.norm(name), weights.spec.modules[name].part

    def __call__(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        """Adds `update` to `residual` in place first."""
        return self._kernels.add_rms_norm(residual, update, self._weight, self._eps, self._part, step.segments)


class Attention:
    def __init__(self, weights: Weights, name: str, rope: Tensor) -> None:
        spec, ranks = weights.spec, weights.parallel.size
        self._kernels, self._rope, self._heads = weights.kernels, rope, spec.heads // ranks
        self._qkv, self._out = Linear(weights, f"{name}.qkv_proj"), Linear(weights, f"{name}.o_proj")
        self.state = KvState(spec.kv_heads // ranks, spec.head_dim)

    def __call__(self, x: Tensor, cache: Tensor, step: Step) -> Tensor:
        return self._out(self._kernels.attention(self._qkv(x, step), cache, self._rope, self._heads, step), step)


class GatedMLP:
    def __init__(self, weights: Weights, name: str) -> None:
        self._kernels = weights.kernels
        self._gate_up, self._down = Linear(weights, f"{name}.gate_up_proj"), Linear(weights, f"{name}.down_proj")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._kernels.swiglu(self._gate_up(x, step), step.segments), step)


def rope_table(spec: ModelSpec, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines. The angles are float32, as they were in training."""
    rope = spec.rope
    frequencies = 1 / rope["theta"] ** (torch.arange(0, spec.head_dim, 2) / spec.head_dim)
    if rope["type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope["factor"]
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
