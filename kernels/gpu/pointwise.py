"""The norm with its residual, and the activations."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.lora import DENSE, FIELDS, LINE, SHIFT, load_vector
from lorakeet.kernels.interface import Activation

SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)


@triton.jit(do_not_specialize=["part"])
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
    part: tl.tensor,
    pool_pages: tl.tensor,
    PARTS: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,  # a power of two that covers WIDTH
    ADD: tl.constexpr,
    CENTRE: tl.constexpr,
    ADAPTERS: tl.constexpr,
) -> None:
    """Grid: tokens, runs of WIDTH columns."""
    columns = tl.arange(0, LINES * LINE)[None, :]
    at, mask = tl.program_id(0).to(tl.int64) * stride + tl.program_id(1) * WIDTH + columns, columns < WIDTH
    x = tl.load(residual + at, mask, other=0.0).to(tl.float32)
    if ADD:
        x += tl.load(update + at, mask, other=0.0).to(tl.float32)
        tl.store(residual + at, x.to(residual.dtype.element_ty), mask)
    scale, shift = tl.load(weight + columns, mask, other=0.0), tl.zeros((1, LINES * LINE), tl.float32)
    if CENTRE:
        x, shift = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0), tl.load(bias + columns, mask, other=0.0)
    if ADAPTERS:
        slot = tl.load(slots + tl.program_id(0))
        entry = directory + (slot * PARTS + part) * FIELDS
        weight_change, bias_change = tl.load(entry + DENSE), tl.load(entry + SHIFT)
        if (weight_change | bias_change) != 0:
            pages = page_table + slot * pool_pages
            scale += load_vector(storage, pages, weight_change, 0, (WIDTH + LINE - 1) // LINE, LINES, PAGE_SHIFT)
            shift += load_vector(storage, pages, bias_change, 0, (WIDTH + LINE - 1) // LINE, LINES, PAGE_SHIFT)
    tl.store(y + at, (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale + shift).to(y.dtype.element_ty), mask)


@triton.jit
def activation_of(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        share = tl.sigmoid(x)
    elif ACTIVATION == GELU:
        share = 0.5 + 0.5 * tl.erf(x * 0.707106781)
    else:
        share = tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    return x * share


@triton.jit
def activate(values: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: tokens, blocks of columns. In place."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = values + tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(at, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(at, activation_of(x, ACTIVATION).to(values.dtype.element_ty), columns < WIDTH)


@triton.jit
def gated_activation(
    gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Grid: tokens, blocks of columns."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, mask, other=0.0).to(tl.float32)
    tl.store(y + token * WIDTH + columns, (activation_of(gate, ACTIVATION) * up).to(y.dtype.element_ty), mask)
