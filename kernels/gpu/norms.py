"""The RMS norm and the layer norm, with the addition to the residual that comes before them."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.adapter import load_vector
from lorakeet.kernels.gpu.constants import ENTRY_DENSE, ENTRY_FIELDS, ENTRY_SHIFT, LINE
from lorakeet.kernels.gpu.launching import (
    Launch,
    optional,
    pool_arguments,
)
from lorakeet.kernels.interface import Norm
from lorakeet.kernels.pool import lines
from lorakeet.kernels.sizes import next_power_of_two
from lorakeet.kernels.step import Segments


def run(launch: Launch, norm: Norm, segments: Segments, *, residual: Tensor, update: Tensor | None, y: Tensor) -> None:
    """Adds `update` to `residual`, and writes each run of len(norm.weight) columns to `y`, normalised."""
    width = len(norm.weight)
    update_or_residual = optional(update, stand_in=residual)
    launch(
        add_norm,
        grid=(len(y), y.shape[1] // width),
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
        **pool_arguments(segments.pool),
        WIDTH=width,
        LINES=next_power_of_two(lines(width)),
        HAS_UPDATE=update is not None,
        HAS_BIAS=norm.bias is not None,
        HAS_ADAPTERS=segments.rank > 0 and norm.module is not None,
    )


@triton.jit(do_not_specialize=["module"])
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
    MODULES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,  # a power of two that covers WIDTH
    HAS_UPDATE: tl.constexpr,
    HAS_BIAS: tl.constexpr,  # and so is a layer norm
    HAS_ADAPTERS: tl.constexpr,
) -> None:
    """Adds `update` to `residual` in place, and writes the normalised sum to `y`.

    Grid: tokens, runs of WIDTH columns.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, LINES * LINE)[None, :]
    in_token = tl.program_id(1) * WIDTH + columns
    mask = columns < WIDTH
    x = tl.load(residual + token * residual_stride + in_token, mask, other=0.0).to(tl.float32)
    if HAS_UPDATE:
        x += tl.load(update + token * update_stride + in_token, mask, other=0.0).to(tl.float32)
        tl.store(residual + token * residual_stride + in_token, x.to(residual.dtype.element_ty), mask)

    scale = tl.load(weight + columns, mask, other=0.0)
    shift = tl.zeros((1, LINES * LINE), tl.float32)
    if HAS_BIAS:
        mean = tl.sum(x) / WIDTH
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
            scale += load_vector(storage, pages, weight_change, 0, width_lines, LINES, PAGE_SHIFT)
            shift += load_vector(storage, pages, bias_change, 0, width_lines, LINES, PAGE_SHIFT)

    mean_square = tl.sum(x * x) / WIDTH
    normalised = x * tl.rsqrt(mean_square + eps)
    tl.store(y + token * y_stride + in_token, (normalised * scale + shift).to(y.dtype.element_ty), mask)
