"""The adapters' share of a grouped product. A tile's tokens have any adapters, which take turns at the whole tile."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.adapter import load_vector, load_vectors
from lorakeet.kernels.gpu.constants import (
    ENTRY_A,
    ENTRY_B,
    ENTRY_EXPERTS,
    ENTRY_FIELDS,
    ENTRY_GAIN,
    ENTRY_RANK,
    ENTRY_SCALE,
    ENTRY_SHIFT,
    LINE,
)
from lorakeet.kernels.gpu.experts.routing import read_tile
from lorakeet.kernels.gpu.launching import POOL_SIZES
from lorakeet.kernels.gpu.segmented.layout import RANK_BLOCK


@triton.jit
def find_entry(
    storage: tl.tensor, pages: tl.tensor, stack_entry: tl.tensor, expert: tl.tensor, page_shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns where an adapter has one expert's entry, and whether it has any. pool.py describes the table."""
    line_fields: tl.constexpr = LINE * storage.dtype.element_ty.primitive_bitwidth // 32
    table = tl.load(stack_entry + ENTRY_EXPERTS)
    line = table + expert * ENTRY_FIELDS // line_fields
    page = tl.load(pages + (line >> page_shift), table > 0, other=0).to(tl.int64)
    start = storage + ((page << page_shift) + (line & ((1 << page_shift) - 1))) * LINE
    return start.to(tl.pointer_type(tl.int32)) + expert * ENTRY_FIELDS % line_fields, table > 0


@triton.jit
def next_slot(slots: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Returns the highest of `slots` below `slot`, or the base model's 0."""
    return tl.max(tl.where(slots < slot, slots, 0))


@triton.jit(do_not_specialize=["module", *POOL_SIZES])
def shrink_experts(
    x: tl.tensor,  # [choices / CHOICES_OF_ROW, INPUTS]
    shrunk: tl.tensor,  # [choices, rank_room]
    rank_room: tl.tensor,
    sorted_choices: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    token_slots: tl.tensor,
    module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    INPUTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHOICES_OF_ROW: tl.constexpr,
    TILE: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Computes x · A^T for each choice, with its own adapter's A for its expert. Grid: room for tiles."""
    if tl.program_id(0) >= tl.load(tile_count):
        return
    expert, choices, has_row = read_tile(tiles, tl.program_id(0), sorted_choices, TILE)
    slots = tl.load(token_slots + choices // CHOSEN, has_row, other=0)
    x_rows = x + choices // CHOICES_OF_ROW * INPUTS
    input_lines: tl.constexpr = (INPUTS + LINE - 1) // LINE

    slot = tl.max(slots)
    while slot > 0:
        pages = page_table + slot * slot_pages
        stack_entry = directory + (slot * MODULES + module) * ENTRY_FIELDS
        entry, has_entry = find_entry(storage, pages, stack_entry, expert, page_shift)
        rank = tl.load(entry + ENTRY_RANK, has_entry, other=0)
        address = tl.load(entry + ENTRY_A, has_entry, other=0)
        is_own = slots == slot
        for first_rank in range(0, rank, RANK_BLOCK):
            ranks = first_rank + tl.arange(0, RANK_BLOCK)
            total = tl.zeros((TILE, RANK_BLOCK), tl.float32)
            for line in range(0, input_lines, LINES):
                columns = line * LINE + tl.arange(0, LINES * LINE)[None, :]
                inputs = tl.load(x_rows + columns, is_own & (columns < INPUTS), other=0.0)
                a = load_vectors(storage, pages, address, ranks, ranks < rank, line, input_lines, LINES, page_shift)
                total = tl.dot(inputs, tl.trans(a), total, input_precision="ieee")
            tl.store(shrunk + choices * rank_room + ranks[None, :], total.to(shrunk.dtype.element_ty), is_own)
        slot = next_slot(slots, slot)


@triton.jit
def apply_adapters(
    totals: tl.tensor,  # [tile, a whole number of lines] float32: some columns of the base product
    first_line: tl.tensor,
    expert: tl.tensor,
    slots: tl.tensor,  # of the tile's rows, as one column
    shrunk_rows: tl.tensor,
    module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    lines: tl.constexpr = totals.shape[1] // LINE
    output_lines: tl.constexpr = (OUTPUTS + LINE - 1) // LINE
    slot = tl.max(slots)
    while slot > 0:
        pages = page_table + slot * slot_pages
        stack_entry = directory + (slot * MODULES + module) * ENTRY_FIELDS
        entry, has_entry = find_entry(storage, pages, stack_entry, expert, page_shift)
        rank = tl.load(entry + ENTRY_RANK, has_entry, other=0)
        scale = tl.load(entry + ENTRY_SCALE, has_entry, other=0).to(tl.float32, bitcast=True)
        address = tl.load(entry + ENTRY_B, has_entry, other=0)
        is_own = slots == slot
        for first_rank in range(0, rank, RANK_BLOCK):
            ranks = first_rank + tl.arange(0, RANK_BLOCK)
            shrunk = tl.load(shrunk_rows + ranks[None, :], is_own, other=0.0)
            b = load_vectors(storage, pages, address, ranks, ranks < rank, first_line, output_lines, lines, page_shift)
            totals += tl.dot(shrunk, b, input_precision="ieee") * scale

        gain_address = tl.load(entry + ENTRY_GAIN, has_entry, other=0)
        shift_address = tl.load(entry + ENTRY_SHIFT, has_entry, other=0)
        if (gain_address > 0) | (shift_address > 0):
            gain = load_vector(storage, pages, gain_address, first_line, output_lines, lines, page_shift)
            shift = load_vector(storage, pages, shift_address, first_line, output_lines, lines, page_shift)
            totals = tl.where(is_own, totals * (1 + gain) + shift, totals)
        slot = next_slot(slots, slot)
    return totals
