"""Launches the Triton kernels, and replays decoding steps as CUDA graphs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from lorakeet.kernels.gpu import attention, convolution, lora, pointwise, quantized, sampling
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
from lorakeet.kernels.pool import LINE, PagedPool, lines
from lorakeet.kernels.row_major import RowMajorKernels
from lorakeet.kernels.step import Segments, Step, StepShape

# Sums are split until a launch has about this many programs: a few for each multiprocessor.
PROGRAMS = 512
PREFILL_QUERIES = 64


class TritonKernels(RowMajorKernels):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._lines = 8 // dtype.itemsize  # in a block of adapter weights: 512 bytes of each vector
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Their shared memory pool ends with the last of them.

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        rank = _padded_rank(rank)
        if tokens > spans:
            return StepShape(tokens, max(1, PREFILL_QUERIES // group), rank, replayable=False)
        padded = next_power_of_2(tokens) if tokens <= 16 else cdiv(tokens, 16) * 16
        return StepShape(min(padded, max_tokens), 1, rank, replayable=True)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":
            # `forward` holds the step that it was made for, so the interpreter repeats a graph's very launches.
            return forward
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # Another thread may be waiting for the previous step's tokens meanwhile.
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        y = self._multiply_base(x, weight)
        if not segments.rank:
            return y
        tiles, count, rank = len(segments.tiles), len(slices.widths), _padded_rank(segments.rank)
        rank_blocks = count * rank // lora.RANK_BLOCK
        splits = _splits(tiles * rank_blocks, most=min(8, lines(weight.inputs) // self._lines))
        shrunk = x.new_empty((len(x), count, splits, rank), dtype=torch.float32)
        shared = _pool_arguments(segments.pool) | {"x": x, "shrunk": shrunk, "tiles": segments.tiles}
        shared |= {"first_part": slices.first_part, "INPUTS": weight.inputs, "SLICES": count}
        shared |= {"SPLITS": splits, "MAX_RANK": rank, "LINES": self._lines}
        self.launch(lora.shrink, (tiles, rank_blocks, splits), **shared)
        widths = {f"WIDTH{index}": width for index, width in enumerate((*slices.widths, 0, 0)[:MAX_SLICES])}
        grid = tiles, sum(cdiv(width, self._lines * LINE) for width in slices.widths)
        self.launch(lora.expand, grid, y=y, ALIGNMENT=math.gcd(16, *slices.widths), num_stages=1, **widths, **shared)
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        return self._norm(residual, update, torch.empty_like(residual), norm, segments)

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        self._norm(x, None, x, norm, segments)

    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        tokens, width = len(gate_up), gate_up.shape[1] // 2
        y = gate_up.new_empty((tokens, width))
        self.launch(
            pointwise.gated_activation,
            (tokens, cdiv(width, 1024)),
            gate_up,
            y,
            WIDTH=width,
            ACTIVATION=activation.value,
            BLOCK=1024,
        )
        return y

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        self.launch(
            pointwise.activate,
            (len(x), cdiv(x.shape[1], 1024)),
            x,
            WIDTH=x.shape[1],
            ACTIVATION=activation.value,
            BLOCK=1024,
        )
        return x

    def short_conv(self, bcx: Tensor, state: Tensor, conv: Convolution, step: Step) -> Tensor:
        _, kept, width = state.shape
        y, grid = bcx.new_empty((len(bcx), width)), (len(bcx), cdiv(width, 8 * LINE))
        shared = {"rows": step.rows, "positions": step.positions, "WIDTH": width, "KEPT": kept, "LINES": 8}
        shared |= {"row_table": step.page_table, "row_pages": step.page_table.shape[1]}
        layer = {"part": conv.part, "TAPS": len(conv.weight), "HAS_BIAS": conv.bias is not None}
        tensors = bcx, state, y, conv.weight, _or(conv.bias, conv.weight), step.segments.slots
        self.launch(convolution.convolve, grid, *tensors, **shared, **layer, **_pool_arguments(step.segments.pool))
        self.launch(convolution.keep_inputs, grid, bcx, state, **shared)
        return y

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        tokens, kv_heads, dim = len(qkv), cache.shape[1], heads.dim
        sizes = {"HEADS": heads.count, "DIM": dim, "DIM_BLOCK": max(16, next_power_of_2(dim))}
        paged = sizes | {"page_table": step.page_table, "row_pages": step.page_table.shape[1], "KV_HEADS": kv_heads}
        paged |= {"kv_scales": _or(heads.kv_scales, qkv), "FP8": cache.dtype == FP8_CACHE}
        rope = qkv[:, :0] if heads.rope is None else step.ropes[heads.rope]
        grid, rotated = (tokens, cdiv(heads.count + 2 * kv_heads, 16)), rope.shape[1]
        tensors = qkv, cache, rope if rotated else qkv, step.rows, step.positions
        self.launch(attention.rotate_and_store, grid, *tensors, HEAD_BLOCK=16, ROTATED=rotated, **paged)

        splits = _splits(len(step.blocks) * kv_heads, most=16) if step.shape.query_block == 1 else 1
        y = qkv.new_empty((tokens, heads.count * dim))
        parts = y if splits == 1 else qkv.new_empty((tokens, heads.count, splits, dim), dtype=torch.float32)
        log_totals = qkv.new_empty((tokens, heads.count, splits), dtype=torch.float32)
        queries = max(16, next_power_of_2(step.shape.query_block * heads.count // kv_heads))
        paged |= {"QUERIES": queries, "KEYS": 128 // self.dtype.itemsize, "SPLITS": splits, "num_stages": 2}
        paged |= {"BEHIND": heads.behind, "AHEAD": heads.ahead, "SCALE": heads.scale, "SOFTCAP": heads.softcap}
        grid3 = len(step.blocks), kv_heads, splits
        self.launch(attention.attend, grid3, qkv, cache, parts, log_totals, step.blocks, **paged)
        if splits > 1:
            grid = tokens, heads.count
            self.launch(attention.join_splits, grid, parts, log_totals, y, step.rows, SPLITS=splits, **sizes)
        return y

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = logits.new_empty(len(logits), dtype=torch.int32)
        arguments = logits.contiguous(), draws.floats, draws.integers, tokens, logits.shape[1]
        self.launch(sampling.sample, (len(logits),), *arguments, BLOCK=4096, num_warps=8)
        return tokens

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
        kernel[grid](*arguments, **keywords)

    def _multiply_base(self, x: Tensor, weight: Weight) -> Tensor:
        if (scaling := weight.scaling) is None:
            return functional.linear(x, weight.data, weight.bias)
        y, rows = x.new_empty((len(x), weight.outputs)), 16 if len(x) <= 32 else 64
        sizes = {
            "OUTPUTS": weight.outputs,
            "COLUMNS": scaling.columns,
            "GROUP": scaling.group,
            "M": rows,
            "N": 2 * rows,
        }
        sizes |= {"K": min(128 // self.dtype.itemsize, max(16, next_power_of_2(scaling.group)))}
        sizes |= {
            "CODE": scaling.code.value,
            "HAS_ZEROS": scaling.zeros is not None,
            "HAS_BIAS": weight.bias is not None,
        }
        tensors = scaling.ordered(x), weight.data, scaling.scales, _or(scaling.zeros, y), _or(weight.bias, y), y
        self.launch(quantized.product, (cdiv(len(x), rows), cdiv(weight.outputs, 2 * rows)), *tensors, len(x), **sizes)
        return y

    def _norm(self, residual: Tensor, update: Tensor | None, y: Tensor, norm: Norm, segments: Segments) -> Tensor:
        width = len(norm.weight)
        tensors = residual, _or(update, residual), y, norm.weight, _or(norm.bias, norm.weight)
        sizes = {"WIDTH": width, "LINES": next_power_of_2(lines(width)), "ADAPTERS": segments.rank > 0}
        sizes |= {"ADD": update is not None, "CENTRE": norm.bias is not None, "part": norm.part}
        grid, pool = (len(y), y.shape[1] // width), _pool_arguments(segments.pool)
        self.launch(pointwise.add_norm, grid, *tensors, norm.eps, y.stride(0), segments.slots, **sizes, **pool)
        return y


def _or(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A kernel takes a pointer even for a tensor that it is told not to read."""
    return stand_in if tensor is None else tensor


def _padded_rank(rank: int) -> int:
    """Sizes the grid and the scratch space only: programs past an adapter's own rank do nothing."""
    return rank and max(lora.RANK_BLOCK, next_power_of_2(rank))


def _splits(programs: int, most: int) -> int:
    """A power of two, so that few variants are compiled."""
    return 1 << max(1, min(most, PROGRAMS // programs)).bit_length() - 1


def _pool_arguments(pool: PagedPool) -> dict[str, object]:
    return {
        "storage": pool.storage,
        "page_table": pool.page_table,
        "directory": pool.directory,
        "pool_pages": pool.page_table.shape[1],
        "PARTS": pool.directory.shape[1],
        "PAGE_SHIFT": pool.page_lines.bit_length() - 1,
    }
