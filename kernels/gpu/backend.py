"""Launches the Triton kernels, and replays decoding steps as CUDA graphs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.gpu import activations, attention, kv_cache, lora, norms, quantized, sampling, short_conv
from lorakeet.kernels.interface import (
    FP8_CACHE,
    MAX_SLICES,
    Activation,
    Convolution,
    Draws,
    Heads,
    Norm,
    Slices,
    Weight,
)
from lorakeet.kernels.pool import LINE, lines
from lorakeet.kernels.quantized import Scaling
from lorakeet.kernels.row_major import RowMajorKernels
from lorakeet.kernels.sizes import ceil_div, next_power_of_two, round_up
from lorakeet.kernels.step import Segments, Step, StepShape

# Sums are split until a launch has about this many programs: a few for each multiprocessor.
ENOUGH_PROGRAMS = 512
MOST_SHRINK_SPLITS = 8
MOST_ATTENTION_SPLITS = 16

DECODE_PADDING = 16  # A larger decoding batch is padded to a multiple of this, and a smaller one to a power of two.
LEAST_DOT_SIZE = 16  # of each side of a tl.dot
MOST_USEFUL_ALIGNMENT = 16

# What one program takes at a time.
PREFILL_QUERIES = 64
HEAD_BLOCK = 16
ACTIVATION_BLOCK = 1024
CONV_LINES = 8
LOGIT_BLOCK = 4096
ADAPTER_BLOCK_BYTES = 512  # of each vector
TERM_BLOCK_BYTES = 128  # of each row, along the sum of a product
FEW_TOKENS = 32  # Up to this many tokens, the quantized product takes small blocks.
SMALL_TOKEN_BLOCK = 16
LARGE_TOKEN_BLOCK = 64


class TritonKernels(RowMajorKernels):
    """The kernels for NVIDIA GPUs. On the CPU they run in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._adapter_lines = ADAPTER_BLOCK_BYTES // (LINE * dtype.itemsize)
        self._term_block = TERM_BLOCK_BYTES // dtype.itemsize
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Their shared memory pool ends with the last of them.

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        rank = _padded_rank(rank)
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
            shrunk = self._shrink(x, slices, segments)
            self._expand(slices, segments, x=x, shrunk=shrunk, y=y)
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        y = torch.empty_like(residual)
        self._norm(norm, segments, residual=residual, update=update, y=y)
        return y

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        self._norm(norm, segments, residual=x, update=None, y=x)

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        tokens, width = x.shape
        grid = (tokens, ceil_div(width, ACTIVATION_BLOCK))
        self.launch(activations.activate, grid, x=x, WIDTH=width, ACTIVATION=activation.value, BLOCK=ACTIVATION_BLOCK)
        return x

    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        tokens = len(gate_up)
        width = gate_up.shape[1] // 2
        y = gate_up.new_empty((tokens, width))
        self.launch(
            activations.gated_activation,
            grid=(tokens, ceil_div(width, ACTIVATION_BLOCK)),
            gate_up=gate_up,
            y=y,
            WIDTH=width,
            ACTIVATION=activation.value,
            BLOCK=ACTIVATION_BLOCK,
        )
        return y

    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        _, kept, channels = state.shape
        pool = step.segments.pool
        y = bcx.new_empty((len(bcx), channels))
        grid = (len(bcx), ceil_div(channels, CONV_LINES * LINE))
        self.launch(
            short_conv.convolve,
            grid,
            bcx=bcx,
            state=state,
            y=y,
            weight=convolution.weight,
            bias=_or(convolution.bias, stand_in=convolution.weight),
            slots=step.segments.slots,
            rows=step.rows,
            positions=step.positions,
            row_table=step.page_table,
            row_pages=step.page_table.shape[1],
            storage=pool.storage,
            page_table=pool.page_table,
            directory=pool.directory,
            module=convolution.module,
            slot_pages=pool.slot_pages,
            MODULES=pool.modules,
            PAGE_SHIFT=pool.page_shift,
            CHANNELS=channels,
            KEPT=kept,
            LINES=CONV_LINES,
            CONV_WIDTH=len(convolution.weight),
            HAS_BIAS=convolution.bias is not None,
        )
        self.launch(
            short_conv.keep_inputs,
            grid,
            bcx=bcx,
            state=state,
            rows=step.rows,
            positions=step.positions,
            row_table=step.page_table,
            row_pages=step.page_table.shape[1],
            CHANNELS=channels,
            KEPT=kept,
            LINES=CONV_LINES,
        )
        return y

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        self._rotate_and_store(qkv, cache, heads, step)

        tokens = len(qkv)
        splits = 1
        if step.shape.query_block == 1:
            kv_heads = cache.shape[1]
            splits = _splits(programs=len(step.blocks) * kv_heads, most=MOST_ATTENTION_SPLITS)
        y = qkv.new_empty((tokens, heads.count * heads.dim))
        log_totals = qkv.new_empty((tokens, heads.count, splits), dtype=torch.float32)
        if splits == 1:
            self._attend(qkv, cache, heads, step, y=y, log_totals=log_totals)
            return y

        parts = qkv.new_empty((tokens, heads.count, splits, heads.dim), dtype=torch.float32)
        self._attend(qkv, cache, heads, step, y=parts, log_totals=log_totals)
        self.launch(
            attention.join_splits,
            grid=(tokens, heads.count),
            parts=parts,
            log_totals=log_totals,
            y=y,
            rows=step.rows,
            HEADS=heads.count,
            DIM=heads.dim,
            DIM_BLOCK=_dot_size(heads.dim),
            SPLITS=splits,
        )
        return y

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
            x=scaling.ordered(x),
            values=weight.data,
            scales=scaling.scales,
            zeros=_or(scaling.zeros, stand_in=y),
            table=_or(scaling.table, stand_in=y),
            bias=_or(weight.bias, stand_in=y),
            y=y,
            tokens=tokens,
            OUTPUTS=weight.outputs,
            COLUMNS=scaling.columns,
            GROUP=scaling.group,
            CODE=scaling.code.value,
            HAS_ZEROS=scaling.zeros is not None,
            HAS_BIAS=weight.bias is not None,
            TOKEN_BLOCK=token_block,
            OUTPUT_BLOCK=output_block,
            COLUMN_BLOCK=min(self._term_block, _dot_size(scaling.group)),
        )
        return y

    def _shrink(self, x: Tensor, slices: Slices, segments: Segments) -> Tensor:
        """Returns x · A^T as float32 [tokens, slices, splits of the sum, padded rank]."""
        tokens, inputs = x.shape
        pool = segments.pool
        tile_count = len(segments.tiles)
        slice_count = len(slices.widths)
        max_rank = _padded_rank(segments.rank)
        rank_blocks = slice_count * max_rank // lora.RANK_BLOCK.value
        input_blocks = lines(inputs) // self._adapter_lines
        splits = _splits(programs=tile_count * rank_blocks, most=min(MOST_SHRINK_SPLITS, input_blocks))
        shrunk = x.new_empty((tokens, slice_count, splits, max_rank), dtype=torch.float32)
        self.launch(
            lora.shrink,
            grid=(tile_count, rank_blocks, splits),
            x=x,
            shrunk=shrunk,
            tiles=segments.tiles,
            storage=pool.storage,
            page_table=pool.page_table,
            directory=pool.directory,
            first_module=slices.first_module,
            slot_pages=pool.slot_pages,
            MODULES=pool.modules,
            PAGE_SHIFT=pool.page_shift,
            INPUTS=inputs,
            SLICES=slice_count,
            SPLITS=splits,
            MAX_RANK=max_rank,
            LINES=self._adapter_lines,
        )
        return shrunk

    def _expand(self, slices: Slices, segments: Segments, *, x: Tensor, shrunk: Tensor, y: Tensor) -> None:
        _, slice_count, splits, max_rank = shrunk.shape
        pool = segments.pool
        column_blocks = sum(ceil_div(width, self._adapter_lines * LINE) for width in slices.widths)
        widths = slices.widths + (0,) * (MAX_SLICES - slice_count)
        self.launch(
            lora.expand,
            grid=(len(segments.tiles), column_blocks),
            x=x,
            shrunk=shrunk,
            y=y,
            tiles=segments.tiles,
            storage=pool.storage,
            page_table=pool.page_table,
            directory=pool.directory,
            first_module=slices.first_module,
            slot_pages=pool.slot_pages,
            MODULES=pool.modules,
            PAGE_SHIFT=pool.page_shift,
            INPUTS=x.shape[1],
            SLICES=slice_count,
            SPLITS=splits,
            MAX_RANK=max_rank,
            LINES=self._adapter_lines,
            WIDTH0=widths[0],
            WIDTH1=widths[1],
            WIDTH2=widths[2],
            ALIGNMENT=math.gcd(MOST_USEFUL_ALIGNMENT, *widths),
            num_stages=1,
        )

    def _norm(self, norm: Norm, segments: Segments, *, residual: Tensor, update: Tensor | None, y: Tensor) -> None:
        width = len(norm.weight)
        pool = segments.pool
        self.launch(
            norms.add_norm,
            grid=(len(y), y.shape[1] // width),
            residual=residual,
            update=_or(update, stand_in=residual),
            y=y,
            weight=norm.weight,
            bias=_or(norm.bias, stand_in=norm.weight),
            eps=norm.eps,
            stride=y.stride(0),
            slots=segments.slots,
            storage=pool.storage,
            page_table=pool.page_table,
            directory=pool.directory,
            module=norm.module,
            slot_pages=pool.slot_pages,
            MODULES=pool.modules,
            PAGE_SHIFT=pool.page_shift,
            WIDTH=width,
            LINES=next_power_of_two(lines(width)),
            HAS_UPDATE=update is not None,
            HAS_BIAS=norm.bias is not None,
            HAS_ADAPTERS=segments.rank > 0,
        )

    def _rotate_and_store(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> None:
        kv_heads = cache.shape[1]
        rope = None if heads.rope is None else step.ropes[heads.rope]
        self.launch(
            kv_cache.rotate_and_store,
            grid=(len(qkv), ceil_div(heads.count + 2 * kv_heads, HEAD_BLOCK)),
            qkv=qkv,
            cache=cache,
            rope=_or(rope, stand_in=qkv),
            rows=step.rows,
            positions=step.positions,
            kv_scales=_or(heads.kv_scales, stand_in=qkv),
            page_table=step.page_table,
            row_pages=step.page_table.shape[1],
            HEADS=heads.count,
            KV_HEADS=kv_heads,
            DIM=heads.dim,
            ROTATED=0 if rope is None else rope.shape[1],
            HEAD_BLOCK=HEAD_BLOCK,
            DIM_BLOCK=_dot_size(heads.dim),
            FP8=cache.dtype == FP8_CACHE,
        )

    def _attend(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step, *, y: Tensor, log_totals: Tensor) -> None:
        kv_heads = cache.shape[1]
        splits = log_totals.shape[2]
        queries = step.shape.query_block * heads.count // kv_heads
        self.launch(
            attention.attend,
            grid=(len(step.blocks), kv_heads, splits),
            qkv=qkv,
            cache=cache,
            y=y,
            log_totals=log_totals,
            blocks=step.blocks,
            kv_scales=_or(heads.kv_scales, stand_in=qkv),
            page_table=step.page_table,
            row_pages=step.page_table.shape[1],
            HEADS=heads.count,
            KV_HEADS=kv_heads,
            DIM=heads.dim,
            DIM_BLOCK=_dot_size(heads.dim),
            QUERIES=_dot_size(queries),
            KEYS=self._term_block,
            SCALE=heads.scale,
            SOFTCAP=heads.softcap,
            BEHIND=heads.behind,
            AHEAD=heads.ahead,
            FP8=cache.dtype == FP8_CACHE,
            SPLITS=splits,
            num_stages=2,
        )


def _or(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A kernel takes a pointer even for a tensor that it is told not to read."""
    return stand_in if tensor is None else tensor


def _dot_size(size: int) -> int:
    """Returns the least side of a tl.dot that covers `size`."""
    return max(LEAST_DOT_SIZE, next_power_of_two(size))


def _padded_batch(tokens: int) -> int:
    """Returns the size at which a decoding batch runs. There are few such sizes, so few graphs are captured."""
    if tokens <= DECODE_PADDING:
        return next_power_of_two(tokens)
    return round_up(tokens, DECODE_PADDING)


def _padded_rank(rank: int) -> int:
    """Returns the rank that sizes the grid and the scratch space. Programs past an adapter's own rank do nothing."""
    if rank == 0:
        return 0
    return _dot_size(rank)


def _splits(programs: int, most: int) -> int:
    """Returns how many ways to split the sum of each of `programs`: a power of two, so few variants are compiled."""
    wanted = max(1, min(most, ENOUGH_PROGRAMS // programs))
    return 1 << (wanted.bit_length() - 1)
