"""Segmented LoRA: one shrink and one expand launch for a fused layer, each adapter at its own rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.adapter import load_vector, load_vectors
from lorakeet.kernels.gpu.constants import (
    ENTRY_A,
    ENTRY_B,
    ENTRY_DENSE,
    ENTRY_FIELDS,
    ENTRY_GAIN,
    ENTRY_RANK,
    ENTRY_SCALE,
    ENTRY_SHIFT,
    LINE,
    TILE_COUNT,
    TILE_FIELDS,
    TILE_FIRST,
    TILE_SLOT,
    TILE_TOKENS,
)
from lorakeet.kernels.gpu.launching import (
    Launch,
    count_splits,
    dot_size,
    pool_arguments,
)
from lorakeet.kernels.interface import MAX_SLICES, Slices
from lorakeet.kernels.pool import lines
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import Segments

RANK_BLOCK = tl.constexpr(16)  # the least that tl.dot takes
MOST_SHRINK_SPLITS = 8
MOST_USEFUL_ALIGNMENT = 16


@dataclass(frozen=True)
class TileSizes:
    block_bytes: int = 512  # of each vector, that one program takes at a time


CANDIDATES = tuple(TileSizes(block_bytes) for block_bytes in (256, 512))


class AdapterClass(NamedTuple):
    """What the launches for a step's adapters depend on."""

    rank: int  # sizes the grid and the scratch space. Programs past an adapter's own rank do nothing.
    dense: bool


NO_ADAPTERS = AdapterClass(rank=0, dense=False)
# The steps of any other class run without a graph.
REPLAYED_CLASSES = (AdapterClass(rank=256, dense=True), AdapterClass(rank=64, dense=False), NO_ADAPTERS)


def classify(rank: int, dense: bool) -> AdapterClass:
    """Returns the least class that covers some adapters, of which the largest has `rank`."""
    if rank == 0:
        return NO_ADAPTERS
    for replayed in reversed(REPLAYED_CLASSES):
        if rank <= replayed.rank and dense <= replayed.dense:
            return replayed
    return AdapterClass(dot_size(rank), dense)


def run(
    launch: Launch,
    sizes: TileSizes,
    side_stream: torch.cuda.Stream | None,
    slices: Slices,
    segments: Segments,
    x: Tensor,
    base_product: Callable[[], Tensor],
) -> Tensor:
    """Returns the base product of `x`, with each token's adapter applied."""
    y = base_product()
    tokens, inputs = x.shape
    tile_count = len(segments.tiles)
    slice_count = len(slices.widths)
    max_rank = dot_size(segments.rank)
    block_lines = sizes.block_bytes // (LINE.value * x.itemsize)
    rank_blocks = slice_count * max_rank // RANK_BLOCK.value
    input_blocks = lines(inputs) // block_lines
    splits = count_splits(programs=tile_count * rank_blocks, most=min(MOST_SHRINK_SPLITS, input_blocks))
    shared = {
        "x": x,
        "x_stride": x.stride(0),
        "shrunk": x.new_empty((tokens, slice_count, splits, max_rank), dtype=torch.float32),
        "tiles": segments.tiles,
        "first_module": slices.first_module,
        **pool_arguments(segments.pool),
        "INPUTS": inputs,
        "SLICES": slice_count,
        "SPLITS": splits,
        "MAX_RANK": max_rank,
        "LINES": block_lines,
    }
    launch(shrink, grid=(tile_count, rank_blocks, splits), **shared)

    column_blocks = sum(ceil_div(width, block_lines * LINE.value) for width in slices.widths)
    widths = slices.widths + (0,) * (MAX_SLICES - slice_count)
    launch(
        expand,
        grid=(tile_count, column_blocks),
        y=y,
        **shared,
        WIDTH0=widths[0],
        WIDTH1=widths[1],
        WIDTH2=widths[2],
        ALIGNMENT=math.gcd(MOST_USEFUL_ALIGNMENT, *widths),
        num_stages=1,
    )
    return y


@triton.jit
def project(
    x_rows: tl.tensor,  # the address of each token's inputs
    live: tl.tensor,  # whether each of the tile's tokens exists
    storage: tl.tensor,
    pages: tl.tensor,
    address: tl.tensor,
    vectors: tl.tensor,
    wanted: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    LINES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
) -> tl.tensor:
    """Returns [TILE_TOKENS, len(vectors)]: x times the chosen vectors, summed over lines [begin, end)."""
    input_lines: tl.constexpr = (INPUTS + LINE - 1) // LINE
    total = tl.zeros((TILE_TOKENS, vectors.shape[0]), tl.float32)
    for line in range(begin, end, LINES):
        columns = line * LINE + tl.arange(0, LINES * LINE)
        x = tl.load(x_rows[:, None] + columns[None, :], live[:, None] & (columns[None, :] < INPUTS), other=0.0)
        weights = load_vectors(storage, pages, address, vectors, wanted, line, input_lines, LINES, PAGE_SHIFT)
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["first_module"])
def shrink(
    x: tl.tensor,  # [tokens, INPUTS]
    x_stride: tl.tensor,
    shrunk: tl.tensor,  # [tokens, SLICES, SPLITS, MAX_RANK] float32
    tiles: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    first_module: tl.tensor,
    slot_pages: tl.tensor,
    MODULES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Computes x · A^T in splits of the sum. `expand` adds the splits up, so no atomics are needed.

    Grid: tiles, slices * blocks of ranks, splits.
    """
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    count = tl.load(tile + TILE_COUNT)
    slot = tl.load(tile + TILE_SLOT)
    member = tl.program_id(1) % SLICES
    first_rank = tl.program_id(1) // SLICES * RANK_BLOCK
    split = tl.program_id(2)

    entry = directory + (slot * MODULES + first_module + member) * ENTRY_FIELDS
    rank = tl.load(entry + ENTRY_RANK)
    if first_rank < rank:  # Padding tiles have slot 0, whose ranks are 0.
        tokens = (tl.load(tile + TILE_FIRST) + tl.arange(0, TILE_TOKENS)).to(tl.int64)
        live = tl.arange(0, TILE_TOKENS) < count
        ranks = first_rank + tl.arange(0, RANK_BLOCK)
        round_inputs: tl.constexpr = SPLITS * LINES * LINE  # that all the splits cover with one block each
        split_lines: tl.constexpr = (INPUTS + round_inputs - 1) // round_inputs * LINES
        total = project(
            x_rows=x + tokens * x_stride,
            live=live,
            storage=storage,
            pages=page_table + slot * slot_pages,
            address=tl.load(entry + ENTRY_A),
            vectors=ranks,
            wanted=ranks < rank,
            begin=split * split_lines,
            end=split * split_lines + split_lines,
            INPUTS=INPUTS,
            LINES=LINES,
            PAGE_SHIFT=PAGE_SHIFT,
        )
        out = shrunk + ((tokens * SLICES + member) * SPLITS + split) * MAX_RANK
        tl.store(out[:, None] + ranks[None, :], total, live[:, None])


@triton.jit(do_not_specialize=["first_module"])
def expand(
    x: tl.tensor,
    x_stride: tl.tensor,
    shrunk: tl.tensor,
    y: tl.tensor,  # [tokens, WIDTH0 + WIDTH1 + WIDTH2], holding the base product
    tiles: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    first_module: tl.tensor,
    slot_pages: tl.tensor,
    MODULES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # divides every width
) -> None:
    """Adds scale * shrunk · B to y, and applies the rest of the formula in pool.py.

    Grid: tiles, blocks of columns of every slice in turn.
    """
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    count = tl.load(tile + TILE_COUNT)
    slot = tl.load(tile + TILE_SLOT)

    # Finds this program's slice, and its block of columns within that slice.
    block_width: tl.constexpr = LINES * LINE
    blocks0: tl.constexpr = (WIDTH0 + block_width - 1) // block_width
    blocks1: tl.constexpr = (WIDTH1 + block_width - 1) // block_width
    block = tl.program_id(1)
    member = tl.where(block < blocks0, 0, 1) + tl.where(block < blocks0 + blocks1, 0, 1)
    first_line = (block - pick(member, 0, blocks0, blocks0 + blocks1)) * LINES
    width = tl.multiple_of(pick(member, WIDTH0, WIDTH1, WIDTH2), ALIGNMENT)
    slice_start = tl.multiple_of(pick(member, 0, WIDTH0, WIDTH0 + WIDTH1), ALIGNMENT)

    entry = directory + (slot * MODULES + first_module + member) * ENTRY_FIELDS
    rank = tl.load(entry + ENTRY_RANK)
    dense = tl.load(entry + ENTRY_DENSE)
    gain = tl.load(entry + ENTRY_GAIN)
    shift = tl.load(entry + ENTRY_SHIFT)
    if (rank | dense | gain | shift) != 0:
        tokens = (tl.load(tile + TILE_FIRST) + tl.arange(0, TILE_TOKENS)).to(tl.int64)
        live = tl.arange(0, TILE_TOKENS) < count
        columns = first_line * LINE + tl.arange(0, block_width)
        pages = page_table + slot * slot_pages
        width_lines = (width + LINE - 1) // LINE
        b_address = tl.load(entry + ENTRY_B)

        total = tl.zeros((TILE_TOKENS, block_width), tl.float32)
        for first_rank in range(0, rank, RANK_BLOCK):
            ranks = first_rank + tl.arange(0, RANK_BLOCK)
            first_split = shrunk + ((tokens * SLICES + member) * SPLITS * MAX_RANK)[:, None] + ranks[None, :]
            low_rank = tl.zeros((TILE_TOKENS, RANK_BLOCK), tl.float32)
            for split in tl.static_range(SPLITS):
                low_rank += tl.load(first_split + split * MAX_RANK, live[:, None], other=0.0)
            b = load_vectors(storage, pages, b_address, ranks, ranks < rank, first_line, width_lines, LINES, PAGE_SHIFT)
            total = tl.dot(low_rank.to(b.dtype), b, total, input_precision="ieee")
        total *= tl.load(entry + ENTRY_SCALE).to(tl.float32, bitcast=True)

        if dense != 0:
            total += project(
                x_rows=x + tokens * x_stride,
                live=live,
                storage=storage,
                pages=pages,
                address=dense,
                vectors=columns,
                wanted=columns < width,
                begin=0,
                end=(INPUTS + LINE - 1) // LINE,
                INPUTS=INPUTS,
                LINES=1,
                PAGE_SHIFT=PAGE_SHIFT,
            )

        out = y + (tokens * (WIDTH0 + WIDTH1 + WIDTH2))[:, None] + (slice_start + columns)[None, :]
        mask = live[:, None] & (columns < width)[None, :]
        total += tl.load(out, mask, other=0.0).to(tl.float32)
        if (gain | shift) != 0:
            total += total * load_vector(storage, pages, gain, first_line, width_lines, LINES, PAGE_SHIFT)
            total += load_vector(storage, pages, shift, first_line, width_lines, LINES, PAGE_SHIFT)
        tl.store(out, total.to(y.dtype.element_ty), mask)


@triton.jit
def pick(index: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr) -> tl.tensor:
    """Returns (FIRST, SECOND, THIRD)[index], for an index that is known only when the kernel runs."""
    if_not_first = tl.where(index == 1, SECOND, THIRD)
    return tl.where(index == 0, FIRST, if_not_first)
