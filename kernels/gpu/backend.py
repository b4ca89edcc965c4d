"""Launches the Triton kernels, and replays decoding steps as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.gpu import (
    activations,
    attention,
    causal_conv,
    kv_cache,
    lora,
    norms,
    quantized,
    sampling,
    short_conv,
)
from lorakeet.kernels.gpu.delta import rule as delta_rule
from lorakeet.kernels.gpu.launching import TERM_BLOCK_BYTES, dot_size, optional
from lorakeet.kernels.interface import Activation, Convolution, DeltaRule, Draws, Heads, Norm, Slices, Weight
from lorakeet.kernels.quantized import Scaling
from lorakeet.kernels.row_major import RowMajorKernels
from lorakeet.kernels.sizes import ceil_div, next_power_of_two, round_up
from lorakeet.kernels.step import Segments, Step, StepShape

DECODE_PADDING = 16  # A larger decoding batch is padded to a multiple of this, and a smaller one to a power of two.

# What one program takes at a time.
PREFILL_QUERIES = 64
LOGIT_BLOCK = 4096
FEW_TOKENS = 32  # Up to this many tokens, the quantized product takes small blocks.
SMALL_TOKEN_BLOCK = 16
LARGE_TOKEN_BLOCK = 64


class TritonKernels(RowMajorKernels):
    """The kernels for NVIDIA GPUs. On the CPU they run in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._term_block = TERM_BLOCK_BYTES // dtype.itemsize
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Their shared memory pool ends with the last of them.

    def delta_state_shape(self, rule: DeltaRule) -> tuple[int, ...]:
        return delta_rule.state_shape(rule)

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        rank = lora.padded_rank(rank)
        if tokens > spans:  # Some row has several tokens.
            query_block = max(1, PREFILL_QUERIES // group)
            return StepShape(tokens=tokens, query_block=query_block, rank=rank, replayable=False)
        padded = min(_padded_batch(tokens), max_tokens)
        return StepShape(tokens=padded, query_block=1, rank=rank, replayable=True)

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
        if weight.scaling is None:
            y = functional.linear(x, weight.data, weight.bias)
        else:
            y = self._quantized_product(x, weight, weight.scaling)
        if segments.rank > 0:
            lora.run(self.launch, slices, segments, x=x, y=y)
        return y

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
        return attention.run(self.launch, qkv, cache, heads, step)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, width = logits.shape
        tokens = logits.new_empty(rows, dtype=torch.int32)
        self.launch(
            sampling.sample,
            grid=(rows,),
            all_logits=logits.contiguous(),
            all_floats=draws.floats,
            all_integers=draws.integers,
            tokens=tokens,
            width=width,
            BLOCK=LOGIT_BLOCK,
            num_warps=8,
        )
        return tokens

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: object) -> None:
        """Runs a kernel. Every launch comes through here, so that a test can compile the kernel instead."""
        kernel[grid](**arguments)

    def _quantized_product(self, x: Tensor, weight: Weight, scaling: Scaling) -> Tensor:
        tokens = len(x)
        token_block = SMALL_TOKEN_BLOCK if tokens <= FEW_TOKENS else LARGE_TOKEN_BLOCK
        output_block = 2 * token_block
        y = x.new_empty((tokens, weight.outputs))
        self.launch(
            quantized.product,
            grid=(ceil_div(tokens, token_block), ceil_div(weight.outputs, output_block)),
            x=scaling.ordered(x).contiguous(),
            values=weight.data,
            scales=scaling.scales,
            offsets=optional(scaling.offsets, stand_in=y),
            table=optional(scaling.table, stand_in=y),
            bias=optional(weight.bias, stand_in=y),
            y=y,
            tokens=tokens,
            OUTPUTS=weight.outputs,
            COLUMNS=scaling.columns,
            GROUP=scaling.group,
            CODE=scaling.code.value,
            HAS_OFFSETS=scaling.offsets is not None,
            HAS_BIAS=weight.bias is not None,
            TOKEN_BLOCK=token_block,
            OUTPUT_BLOCK=output_block,
            COLUMN_BLOCK=min(self._term_block, dot_size(scaling.group)),
        )
        return y


def _padded_batch(tokens: int) -> int:
    """Returns the size at which a decoding batch runs. There are few such sizes, so few graphs are captured."""
    if tokens <= DECODE_PADDING:
        return next_power_of_two(tokens)
    return round_up(tokens, DECODE_PADDING)
