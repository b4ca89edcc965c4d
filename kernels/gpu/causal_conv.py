"""The convolution before the delta rule, silu(conv(x)). Each row keeps its latest inputs in a ring: see interface.py.

The ring is read in one launch and written in the next, so no program sees another's writes.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.adapter import load_vector
from lorakeet.kernels.gpu.constants import ENTRY_DENSE, ENTRY_FIELDS, LINE
from lorakeet.kernels.gpu.launching import POOL_SIZES, Launch, adapter_arguments
from lorakeet.kernels.interface import Convolution
from lorakeet.kernels.pool import lines
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import Step

LINES = tl.constexpr(16)  # of channels, that one program takes
# Their sizes and alignments change with the step and the caches, and must not make new variants of a kernel.
ROW_ARGUMENTS = ("rows", "positions", "row_table", "row_pages")


def run(launch: Launch, x: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
    _, kept, channels = state.shape
    y = x.new_empty(x.shape)
    grid = (len(x), ceil_div(lines(channels), LINES.value))
    shared = {
        "x": x,
        "x_stride": x.stride(0),
        "state": state,
        "state_stride": state.stride(0),
        "rows": step.rows,
        "positions": step.positions,
        "row_table": step.page_table,
        "row_pages": step.page_table.shape[1],
        "CHANNELS": channels,
        "KEPT": kept,
    }
    launch(
        convolve_with_ring,
        grid,
        **shared,
        y=y,
        weight=convolution.weight,
        slots=step.segments.slots,
        module=convolution.module,
        **adapter_arguments(step.segments.pool),
        CONV_WIDTH=len(convolution.weight),
    )
    launch(keep_in_ring, grid, **shared)
    return y


@triton.jit(do_not_specialize=["slots", "module", *ROW_ARGUMENTS, *POOL_SIZES])
def convolve_with_ring(
    x: tl.tensor,
    x_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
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
) -> None:
    """Computes y, which is zero for padding.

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
        ring = state + tl.load(row_table + row * row_pages).to(tl.int64) * state_stride
        adapter_pages = page_table + slot * slot_pages
        dense = tl.load(directory + (slot * MODULES + module) * ENTRY_FIELDS + ENTRY_DENSE)

        for back in tl.static_range(CONV_WIDTH):
            # The input is in this step or in the ring, unless it lies before position 0. A width of 0 loads zeros.
            in_step = tl.load(rows + token - back, token >= back, other=-1) == row
            width_in_step = tl.where(in_step, CHANNELS, 0)
            width_in_row = tl.where(position >= back, CHANNELS, 0)
            width_in_ring = tl.where(in_step, 0, width_in_row)
            place = tl.maximum(position - back, 0) % KEPT
            from_ring = tl.load(ring + place * CHANNELS + channels, channels < width_in_ring, other=0.0)
            from_step = tl.load(x + (token - back) * x_stride + channels, channels < width_in_step, other=0.0)

            weight_row = CONV_WIDTH - 1 - back
            address = tl.where(dense != 0, dense + weight_row * vector_lines, 0)
            change = load_vector(storage, adapter_pages, address, first_line, vector_lines, LINES, page_shift)
            weights = tl.load(weight + weight_row * CHANNELS + channels, mask, other=0.0) + change
            total += weights * (from_ring + from_step).to(tl.float32)

    tl.store(y + token * CHANNELS + channels, (total * tl.sigmoid(total)).to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def keep_in_ring(
    x: tl.tensor,
    x_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Writes each token's input to its row's ring, unless a later token of this step takes the same place.

    Grid: tokens, blocks of channels.
    """
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    successor_row = tl.load(rows + token + KEPT, token + KEPT < tl.num_programs(0), other=-1)
    if (row >= 0) & (successor_row != row):
        channels = tl.program_id(1) * LINES * LINE + tl.arange(0, LINES * LINE)
        mask = channels < CHANNELS
        ring = state + tl.load(row_table + row * row_pages).to(tl.int64) * state_stride
        place = tl.load(positions + token) % KEPT
        tl.store(ring + place * CHANNELS + channels, tl.load(x + token * x_stride + channels, mask), mask)
