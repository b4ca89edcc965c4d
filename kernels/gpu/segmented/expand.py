"""Adds scale * shrunk · B to a layer's outputs, and then applies the gain and the shift of the formula in pool.py."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.adapter import load_vector, load_vectors
from lorakeet.kernels.gpu.constants import (
    ENTRY_B,
    ENTRY_FIELDS,
    ENTRY_GAIN,
    ENTRY_RANK,
    ENTRY_SCALE,
    ENTRY_SHIFT,
    LINE,
    TILE_TOKENS,
)
from lorakeet.kernels.gpu.launching import POOL_SIZES
from lorakeet.kernels.gpu.segmented.layout import (
    MOST_SPLITS,
    RANK_BLOCK,
    count_turns,
    find_block,
    load_tile,
    shrunk_offset,
)

UNSPECIALISED = ("token_count", "slice_count", "splits", "first_module", *POOL_SIZES)


@triton.jit(do_not_specialize=["tiles", "tile_count", *UNSPECIALISED])
def expand(
    y: tl.tensor,  # [tokens, WIDTH0 + WIDTH1 + WIDTH2], holding the base product and any dense difference's
    shrunk: tl.tensor,
    token_count: tl.tensor,
    slice_count: tl.tensor,
    splits: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    first_module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # divides every width
) -> None:
    """Reads B once for each tile, and multiplies on tensor cores.

    Grid: blocks of columns of every slice in turn, tiles.
    """
    member, column_block, slice_start, width = find_block(LINES * LINE, WIDTH0, WIDTH1, WIDTH2, ALIGNMENT)
    first_line = column_block * LINES
    width_lines = tl.cdiv(width, LINE)
    columns = first_line * LINE + tl.arange(0, LINES * LINE)[None, :]

    # These loops mostly run once, so hoisting work out of them would only hold registers.
    for turn in tl.range(count_turns(tiles, tile_count), disable_licm=True):
        first, count, slot = load_tile(tiles, turn)
        rank, scale, b_address, gain, shift = load_entry(directory, slot * MODULES + first_module + member)
        if (rank | gain | shift) != 0:
            pages = page_table + slot * slot_pages
            in_tile = tl.arange(0, TILE_TOKENS)[:, None]
            out = y + (first + in_tile) * (WIDTH0 + WIDTH1 + WIDTH2) + slice_start + columns
            mask = (in_tile < count) & (columns < width)
            base = tl.load(out, mask, other=0.0)  # It is asked for now, so that it travels together with B.

            total = tl.zeros((TILE_TOKENS, LINES * LINE), tl.float32)
            for block in tl.range(tl.cdiv(rank, RANK_BLOCK), disable_licm=True):
                first_split = shrunk + shrunk_offset(block, first, member, token_count, slice_count, splits)
                low_rank = sum_tile_splits(first_split, count, slice_count, splits)
                ranks = block * RANK_BLOCK + tl.arange(0, RANK_BLOCK)
                wanted = ranks < rank
                b = load_vectors(storage, pages, b_address, ranks, wanted, first_line, width_lines, LINES, page_shift)
                total = tl.dot(low_rank.to(b.dtype), b, total, input_precision="ieee")

            total = total * scale + base.to(tl.float32)
            if (gain | shift) != 0:
                total += total * load_vector(storage, pages, gain, first_line, width_lines, LINES, page_shift)
                total += load_vector(storage, pages, shift, first_line, width_lines, LINES, page_shift)
            tl.store(out, total.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["slots", *UNSPECIALISED])
def expand_tokens(
    y: tl.tensor,  # as in `expand`
    shrunk: tl.tensor,
    token_count: tl.tensor,
    slice_count: tl.tensor,
    splits: tl.tensor,
    slots: tl.tensor,
    first_module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # divides every width
) -> None:
    """Reads B once for each token, and multiplies in registers.

    `expand` spends as many instructions on a lone token as on a full tile. This needs far fewer for each byte of B.

    Grid: blocks of columns of every slice in turn, tokens.
    """
    member, column_block, slice_start, width = find_block(LINES * LINE, WIDTH0, WIDTH1, WIDTH2, ALIGNMENT)
    first_line = column_block * LINES
    width_lines = tl.cdiv(width, LINE)
    columns = first_line * LINE + tl.arange(0, LINES * LINE)[None, :]

    token = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + token)
    rank, scale, b_address, gain, shift = load_entry(directory, slot * MODULES + first_module + member)
    if (rank | gain | shift) != 0:  # Padding has slot 0, whose entries are all zeros.
        pages = page_table + slot * slot_pages
        out = y + token * (WIDTH0 + WIDTH1 + WIDTH2) + slice_start + columns
        base = tl.load(out, columns < width, other=0.0)

        total = tl.zeros((1, LINES * LINE), tl.float32)
        for block in tl.range(tl.cdiv(rank, RANK_BLOCK), disable_licm=True):
            first_split = shrunk + shrunk_offset(block, token, member, token_count, slice_count, splits)
            split = tl.arange(0, MOST_SPLITS)[None, :]
            offsets = split * RANK_BLOCK + tl.arange(0, RANK_BLOCK)[:, None]
            parts = tl.load(first_split + offsets, split < splits, other=0.0)
            ranks = block * RANK_BLOCK + tl.arange(0, RANK_BLOCK)
            b = load_vectors(storage, pages, b_address, ranks, ranks < rank, first_line, width_lines, LINES, page_shift)
            low_rank = tl.sum(parts, axis=1, keep_dims=True)
            total += tl.sum(low_rank * b.to(tl.float32), axis=0, keep_dims=True)

        total = total * scale + base.to(tl.float32)
        if (gain | shift) != 0:
            total += total * load_vector(storage, pages, gain, first_line, width_lines, LINES, page_shift)
            total += load_vector(storage, pages, shift, first_line, width_lines, LINES, page_shift)
        tl.store(out, total.to(y.dtype.element_ty), columns < width)


@triton.jit
def load_entry(directory: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    entry = directory + index * ENTRY_FIELDS
    rank = tl.load(entry + ENTRY_RANK)
    scale = tl.load(entry + ENTRY_SCALE).to(tl.float32, bitcast=True)
    b_address = tl.load(entry + ENTRY_B)
    gain = tl.load(entry + ENTRY_GAIN)
    shift = tl.load(entry + ENTRY_SHIFT)
    return rank, scale, b_address, gain, shift


@triton.jit
def sum_tile_splits(first_split: tl.tensor, count: tl.tensor, slice_count: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Returns [TILE_TOKENS, RANK_BLOCK], given the address of the first token's first split.

    It makes one load, because a load for each split would wait for the one before.
    """
    cells = tl.arange(0, TILE_TOKENS * RANK_BLOCK)[None, :]
    in_tile = cells // RANK_BLOCK
    split = tl.arange(0, MOST_SPLITS)[:, None]
    offsets = in_tile * (slice_count * splits * RANK_BLOCK) + cells % RANK_BLOCK
    # With two cells for each thread, all of a cell's splits are in one thread, and the sum needs no exchange.
    addresses = tl.max_contiguous(first_split + offsets + split * RANK_BLOCK, (1, 2))
    parts = tl.load(addresses, (in_tile < count) & (split < splits), other=0.0)
    return tl.reshape(tl.sum(parts, axis=0), (TILE_TOKENS, RANK_BLOCK))
