"""The RMS norm and the layer norm, with the addition to the residual that comes before them."""

import math

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.adapter import load_vector
from lorakeet.kernels.gpu.constants import ENTRY_DENSE, ENTRY_FIELDS, ENTRY_SHIFT, LINE
from lorakeet.kernels.gpu.launching import POOL_SIZES, Launch, adapter_arguments, optional
from lorakeet.kernels.interface import Norm
from lorakeet.kernels.pool import lines
from lorakeet.kernels.sizes import ceil_div, next_power_of_two
from lorakeet.kernels.step import Segments

LEAST_VALUES = 1024  # A program takes several short runs, such as heads, until it has this many.
WARP_VALUES = 512  # Each thread then loads two whole vectors of 16-bit values.
MOST_WARPS = 16


def run(launch: Launch, norm: Norm, segments: Segments, *, residual: Tensor, update: Tensor | None, y: Tensor) -> None:
    """Adds `update` to `residual`, and writes each run of len(norm.weight) columns to `y`, normalised."""
    width = len(norm.weight)
    runs = y.shape[1] // width
    block_lines = next_power_of_two(lines(width))
    block_width = block_lines * LINE.value
    block_runs = math.gcd(runs, ceil_div(LEAST_VALUES, block_width))
    update_or_residual = optional(update, stand_in=residual)
    launch(
        add_norm,
        grid=(len(y), runs // block_runs),
        residual=residual,
        residual_stride=residual.stride(0),
        update=update_or_residual,
        update_stride=update_or_residual.stride(0),
        y=y,
        y_stride=y.stride(0),
        weight=norm.weight,
        bias=optional(norm.bias, stand_in=norm.weight),
        eps=norm.eps,
        slots=segments.slots,
        module=norm.module or 0,
        **adapter_arguments(segments.pool),
        WIDTH=width,
        LINES=block_lines,
        RUNS=block_runs,
        HAS_UPDATE=update is not None,
        HAS_BIAS=norm.bias is not None,
        HAS_ADAPTERS=segments.rank > 0 and norm.module is not None,
        num_warps=min(MOST_WARPS, ceil_div(block_runs * block_width, WARP_VALUES)),
    )


@triton.jit(do_not_specialize=["slots", "module", *POOL_SIZES])
def add_norm(
    residual: tl.tensor,
    residual_stride: tl.tensor,
    update: tl.tensor,
    update_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    slots: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    module: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,  # a power of two that covers WIDTH
    RUNS: tl.constexpr,  # that one program takes
    HAS_UPDATE: tl.constexpr,
    HAS_BIAS: tl.constexpr,  # and so is a layer norm
    HAS_ADAPTERS: tl.constexpr,
) -> None:
    """Adds `update` to `residual` in place, and writes the normalised sum to `y`.

    Grid: tokens, blocks of runs of WIDTH columns.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, LINES * LINE)[None, :]
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    in_token = runs * WIDTH + columns
    mask = columns < WIDTH
    x = tl.load(residual + token * residual_stride + in_token, mask, other=0.0).to(tl.float32)
    if HAS_UPDATE:
        x += tl.load(update + token * update_stride + in_token, mask, other=0.0).to(tl.float32)
        tl.store(residual + token * residual_stride + in_token, x.to(residual.dtype.element_ty), mask)

    scale = tl.load(weight + columns, mask, other=0.0)
    shift = tl.zeros((1, LINES * LINE), tl.float32)
    if HAS_BIAS:
        mean = tl.sum(x, 1, keep_dims=True) / WIDTH
        x = tl.where(mask, x - mean, 0.0)
        shift = tl.load(bias + columns, mask, other=0.0)

    if HAS_ADAPTERS:
        slot = tl.load(slots + token)
        entry = directory + (slot * MODULES + module) * ENTRY_FIELDS
        weight_change = tl.load(entry + ENTRY_DENSE)
        bias_change = tl.load(entry + ENTRY_SHIFT)
        if (weight_change | bias_change) != 0:
            pages = page_table + slot * slot_pages
            width_lines: tl.constexpr = (WIDTH + LINE - 1) // LINE
            scale += load_vector(storage, pages, weight_change, 0, width_lines, LINES, page_shift)
            shift += load_vector(storage, pages, bias_change, 0, width_lines, LINES, page_shift)

    mean_square = tl.sum(x * x, 1, keep_dims=True) / WIDTH
    normalised = x * tl.rsqrt(mean_square + eps)
    tl.store(y + token * y_stride + in_token, (normalised * scale + shift).to(y.dtype.element_ty), mask)
