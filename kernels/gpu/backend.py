"""Launches the Triton kernels, and replays steps as CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.gpu import (
    activations,
    adjusting,
    attention,
    causal_conv,
    kv_cache,
    lora,
    norms,
    quantized,
    sampling,
    shapes,
    short_conv,
)
from lorakeet.kernels.gpu.delta import rule as delta_rule
from lorakeet.kernels.gpu.experts import layer as experts
from lorakeet.kernels.gpu.tuning import Tuning
from lorakeet.kernels.interface import (
    Activation,
    Adjustments,
    Convolution,
    DeltaRule,
    Draws,
    Heads,
    Norm,
    Slices,
    TokenMasks,
    Weight,
)
from lorakeet.kernels.mixture import Mixture
from lorakeet.kernels.row_major import RowMajorKernels
from lorakeet.kernels.step import Segments, Step, StepShape


class TritonKernels(RowMajorKernels):
    """The kernels for NVIDIA GPUs. On the CPU they run in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, tuning: Tuning | None = None) -> None:
        super().__init__(device, dtype)
        self.tuning = tuning or Tuning()
        self._side_stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Their shared memory pool ends with the last of them.

    def delta_state_shape(self, rule: DeltaRule) -> tuple[int, ...]:
        return delta_rule.state_shape(rule)

    def step_shape(
        self, tokens: int, spans: int, rank: int, group: int, max_tokens: int, dense: bool = True
    ) -> StepShape:
        return shapes.step_shape(tokens, spans, rank, dense, group, max_tokens)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":
            # `forward` holds the step that it was made for, so the interpreter repeats a graph's very launches.
            return forward
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # Another thread may be waiting for the previous step's tokens meanwhile.
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        base_product = partial(self._base_product, x, weight)
        if segments.rank == 0:
            return base_product()
        return lora.run(self.launch, self.tuning.lora, self._side_stream, slices, segments, x, base_product)

    def mix_experts(self, x: Tensor, logits: Tensor, mixture: Mixture, segments: Segments) -> Tensor:
        return experts.run(self.launch, x, logits, mixture, segments)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        y = residual.new_empty(residual.shape)
        norms.run(self.launch, norm, segments, residual=residual, update=update, y=y)
        return y

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        norms.run(self.launch, norm, segments, residual=x, update=None, y=x)

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        activations.run(self.launch, activation, x=x, multiplier=None, y=x)
        return x

    def gate(self, x: Tensor, gate: Tensor, activation: Activation, segments: Segments) -> Tensor:
        y = x.new_empty(x.shape)
        activations.run(self.launch, activation, x=gate, multiplier=x, y=y)
        return y

    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        return short_conv.run(self.launch, bcx, state, convolution, step)

    def causal_conv(self, x: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        return causal_conv.run(self.launch, x, state, convolution, step)

    def delta_rule(self, qkv: Tensor, gates: Tensor, state: Tensor, rule: DeltaRule, step: Step) -> Tensor:
        return delta_rule.run(self.launch, qkv, gates, state, rule, step)

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        kv_cache.run(self.launch, qkv, cache, heads, step)
        return attention.run(self.launch, self.tuning.attention, qkv, cache, heads, step)

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        adjusting.adjust(self.launch, logits, adjustments)

    def mask(self, logits: Tensor, masks: TokenMasks) -> Tensor:
        return adjusting.mask(self.launch, logits, masks)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.run(self.launch, logits, draws)

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: object) -> None:
        """Runs a kernel. Every launch comes through here, so that a test can compile the kernel instead."""
        kernel[grid](**arguments)

    def _base_product(self, x: Tensor, weight: Weight) -> Tensor:
        if weight.scaling is None:
            return functional.linear(x, weight.data, weight.bias)
        return quantized.run(self.launch, self.tuning.quantized, x, weight, weight.scaling)
