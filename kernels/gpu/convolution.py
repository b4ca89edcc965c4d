"""LFM2's short convolution. Its state is paged like keys and values: see interface.py."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.attention import PAGE
from lorakeet.kernels.gpu.lora import DENSE, FIELDS, LINE, SHIFT, load_vector


@triton.jit
def gated_input(
    bcx: tl.tensor, token: tl.tensor, columns: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """B * x, rounded as the state rounds it."""
    at = bcx + token * 3 * WIDTH + columns
    b, x = tl.load(at, mask, other=0.0), tl.load(at + 2 * WIDTH, mask, other=0.0)
    return (b.to(tl.float32) * x.to(tl.float32)).to(b.dtype)


@triton.jit
def kept_row(pages: tl.tensor, position: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    return tl.load(pages + position // PAGE).to(tl.int64) * KEPT + position % PAGE % KEPT


@triton.jit(do_not_specialize=["part"])
def convolve(
    bcx: tl.tensor,
    state: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    part: tl.tensor,
    pool_pages: tl.tensor,
    PARTS: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    LINES: tl.constexpr,
    TAPS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    """Grid: tokens, blocks of columns."""
    token, line = tl.program_id(0).to(tl.int64), tl.program_id(1) * LINES
    row, position, slot = tl.load(rows + token), tl.load(positions + token), tl.load(slots + token)
    if row >= 0:
        columns = line * LINE + tl.arange(0, LINES * LINE)[None, :]
        mask, stride = columns < WIDTH, (WIDTH + LINE - 1) // LINE
        entry, pages = directory + (slot * PARTS + part) * FIELDS, page_table + slot * pool_pages
        dense = tl.load(entry + DENSE)
        total = load_vector(storage, pages, tl.load(entry + SHIFT), line, stride, LINES, PAGE_SHIFT)
        if HAS_BIAS:
            total += tl.load(bias + columns, mask, other=0.0)
        for tap in tl.static_range(TAPS):
            source, earlier = token - (TAPS - 1 - tap), position - (TAPS - 1 - tap)
            in_step = tl.load(rows + source, source >= 0, other=-1) == row
            kept = state + kept_row(row_table + row * row_pages, tl.maximum(earlier, 0), KEPT) * WIDTH + columns
            old = tl.load(kept, columns < tl.where(in_step, 0, tl.where(earlier >= 0, WIDTH, 0)), other=0.0)
            inputs = old + gated_input(bcx, source, columns, columns < tl.where(in_step, WIDTH, 0), WIDTH)
            address = tl.where(dense != 0, dense + tap * stride, 0)
            change = load_vector(storage, pages, address, line, stride, LINES, PAGE_SHIFT)
            total += (tl.load(weight + tap * WIDTH + columns, mask, other=0.0) + change) * inputs.to(tl.float32)
        total *= tl.load(bcx + (token * 3 + 1) * WIDTH + columns, mask, other=0.0).to(tl.float32)
        tl.store(y + token * WIDTH + columns, total.to(y.dtype.element_ty), mask)


@triton.jit
def keep_inputs(
    bcx: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Grid: tokens, blocks of columns. A token stands back if a later one of this step takes its place."""
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + token), tl.load(positions + token)
    successor = tl.load(rows + token + KEPT, token + KEPT < tl.num_programs(0), other=-1)
    if (row >= 0) & ((successor != row) | (position % PAGE + KEPT >= PAGE)):
        columns = tl.program_id(1) * LINES * LINE + tl.arange(0, LINES * LINE)
        kept = state + kept_row(row_table + row * row_pages, position, KEPT) * WIDTH + columns
        tl.store(kept, gated_input(bcx, token, columns, columns < WIDTH, WIDTH), columns < WIDTH)
