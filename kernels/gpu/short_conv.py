"""LFM2's short convolution, C * conv(B * x). Its state is paged like keys and values: see interface.py."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.adapter import load_vector
from lorakeet.kernels.gpu.causal_conv import LINES, ROW_ARGUMENTS
from lorakeet.kernels.gpu.constants import ENTRY_DENSE, ENTRY_FIELDS, ENTRY_SHIFT, LINE, PAGE_TOKENS
from lorakeet.kernels.gpu.launching import POOL_SIZES, Launch, adapter_arguments, optional
from lorakeet.kernels.interface import Convolution
from lorakeet.kernels.pool import lines
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import Step


def run(launch: Launch, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
    _, kept, channels = state.shape
    y = bcx.new_empty((len(bcx), channels))
    grid = (len(bcx), ceil_div(lines(channels), LINES.value))
    shared = {
        "bcx": bcx,
        "bcx_stride": bcx.stride(0),
        "state": state,
        "page_stride": state.stride(0),
        "rows": step.rows,
        "positions": step.positions,
        "row_table": step.page_table,
        "row_pages": step.page_table.shape[1],
        "CHANNELS": channels,
        "KEPT": kept,
    }
    launch(
        convolve,
        grid,
        **shared,
        y=y,
        weight=convolution.weight,
        bias=optional(convolution.bias, stand_in=convolution.weight),
        slots=step.segments.slots,
        module=convolution.module,
        **adapter_arguments(step.segments.pool),
        CONV_WIDTH=len(convolution.weight),
        HAS_BIAS=convolution.bias is not None,
    )
    launch(keep_inputs, grid, **shared)
    return y


@triton.jit
def gated_input(places: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Returns B * x, rounded as the state rounds it. `places` are the addresses of B."""
    b = tl.load(places, mask, other=0.0)
    x = tl.load(places + 2 * CHANNELS, mask, other=0.0)
    return (b.to(tl.float32) * x.to(tl.float32)).to(b.dtype)


@triton.jit
def place_in_state(
    pages: tl.tensor, position: tl.tensor, page_stride: tl.tensor, CHANNELS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Returns the offset at which the state keeps a position of the row that has `pages`."""
    page = tl.load(pages + position // PAGE_TOKENS).to(tl.int64)
    return page * page_stride + position % PAGE_TOKENS % KEPT * CHANNELS


@triton.jit(do_not_specialize=["slots", "module", *ROW_ARGUMENTS, *POOL_SIZES])
def convolve(
    bcx: tl.tensor,
    bcx_stride: tl.tensor,
    state: tl.tensor,
    page_stride: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    row_table: tl.tensor,  # the step's page table
    row_pages: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,  # the adapter pool's
    directory: tl.tensor,
    module: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    """Computes y, which is zero for padding. It only reads the state.

    Grid: tokens, blocks of channels.
    """
    token = tl.program_id(0).to(tl.int64)
    first_line = tl.program_id(1) * LINES
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    slot = tl.load(slots + token)
    channels = first_line * LINE + tl.arange(0, LINES * LINE)[None, :]
    mask = channels < CHANNELS
    total = tl.zeros((1, LINES * LINE), tl.float32)
    if row >= 0:  # It is not padding.
        vector_lines: tl.constexpr = (CHANNELS + LINE - 1) // LINE
        entry = directory + (slot * MODULES + module) * ENTRY_FIELDS
        adapter_pages = page_table + slot * slot_pages
        dense = tl.load(entry + ENTRY_DENSE)
        shift = tl.load(entry + ENTRY_SHIFT)

        total += load_vector(storage, adapter_pages, shift, first_line, vector_lines, LINES, page_shift)
        if HAS_BIAS:
            total += tl.load(bias + channels, mask, other=0.0)
        for weight_row in tl.static_range(CONV_WIDTH):
            source_token = token - (CONV_WIDTH - 1 - weight_row)
            source_position = position - (CONV_WIDTH - 1 - weight_row)

            # The input is in this step or in the state, unless it lies before position 0. A width of 0 loads zeros.
            in_step = tl.load(rows + source_token, source_token >= 0, other=-1) == row
            width_in_step = tl.where(in_step, CHANNELS, 0)
            width_in_row = tl.where(source_position >= 0, CHANNELS, 0)
            width_in_state = tl.where(in_step, 0, width_in_row)
            place = place_in_state(
                row_table + row * row_pages, tl.maximum(source_position, 0), page_stride, CHANNELS, KEPT
            )
            from_state = tl.load(state + place + channels, channels < width_in_state, other=0.0)
            from_step = gated_input(bcx + source_token * bcx_stride + channels, channels < width_in_step, CHANNELS)
            inputs = from_state + from_step

            address = tl.where(dense != 0, dense + weight_row * vector_lines, 0)
            change = load_vector(storage, adapter_pages, address, first_line, vector_lines, LINES, page_shift)
            weights = tl.load(weight + weight_row * CHANNELS + channels, mask, other=0.0) + change
            total += weights * inputs.to(tl.float32)

        total *= tl.load(bcx + token * bcx_stride + CHANNELS + channels, mask, other=0.0).to(tl.float32)
    tl.store(y + token * CHANNELS + channels, total.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def keep_inputs(
    bcx: tl.tensor,
    bcx_stride: tl.tensor,
    state: tl.tensor,
    page_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Writes each token's B * x to the state, unless a later token of this step takes the same place.

    Grid: tokens, blocks of channels.
    """
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    successor_row = tl.load(rows + token + KEPT, token + KEPT < tl.num_programs(0), other=-1)
    keeps_its_place = (successor_row != row) | (position % PAGE_TOKENS + KEPT >= PAGE_TOKENS)
    if (row >= 0) & keeps_its_place:
        channels = tl.program_id(1) * LINES * LINE + tl.arange(0, LINES * LINE)
        mask = channels < CHANNELS
        place = place_in_state(row_table + row * row_pages, position, page_stride, CHANNELS, KEPT)
        tl.store(state + place + channels, gated_input(bcx + token * bcx_stride + channels, mask, CHANNELS), mask)
