"""The RMS norm and the layer norm, with the addition to the residual that comes before them."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.adapter import load_vector
from lorakeet.kernels.gpu.constants import ENTRY_DENSE, ENTRY_FIELDS, ENTRY_SHIFT, LINE


@triton.jit(do_not_specialize=["module"])
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    stride: tl.tensor,  # of all three matrices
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
    token = tl.program_id(0)
    columns = tl.arange(0, LINES * LINE)[None, :]
    offsets = token.to(tl.int64) * stride + tl.program_id(1) * WIDTH + columns
    mask = columns < WIDTH
    x = tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    if HAS_UPDATE:
        x += tl.load(update + offsets, mask, other=0.0).to(tl.float32)
        tl.store(residual + offsets, x.to(residual.dtype.element_ty), mask)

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
    tl.store(y + offsets, (normalised * scale + shift).to(y.dtype.element_ty), mask)
