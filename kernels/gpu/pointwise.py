"""The norm with its residual, and the activation."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.lora import DENSE, FIELDS, LINE, load_vector


@triton.jit(do_not_specialize=["part"])
def add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    slots: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    part: tl.tensor,
    pool_pages: tl.tensor,
    PARTS: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,  # a power of two that covers WIDTH
    ADD: tl.constexpr,
    ADAPTERS: tl.constexpr,
) -> None:
    """Grid: tokens."""
    columns = tl.arange(0, LINES * LINE)[None, :]
    at, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(residual + at, mask, other=0.0).to(tl.float32)
    if ADD:
        x += tl.load(update + at, mask, other=0.0).to(tl.float32)
        tl.store(residual + at, x.to(residual.dtype.element_ty), mask)
    scale = tl.load(weight + columns, mask, other=0.0)
    if ADAPTERS:
        slot = tl.load(slots + tl.program_id(0))
        change = tl.load(directory + (slot * PARTS + part) * FIELDS + DENSE)
        if change != 0:
            pages = page_table + slot * pool_pages
            scale += load_vector(storage, pages, change, 0, (WIDTH + LINE - 1) // LINE, LINES, PAGE_SHIFT)
    tl.store(y + at, (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale).to(y.dtype.element_ty), mask)


@triton.jit
def swiglu(gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: tokens, blocks of columns."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, mask, other=0.0).to(tl.float32)
    tl.store(y + token * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(y.dtype.element_ty), mask)
