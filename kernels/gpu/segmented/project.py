"""The products of a layer's inputs with an adapter's matrices: its A, and its dense difference."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.adapter import load_vectors
from lorakeet.kernels.gpu.constants import ENTRY_A, ENTRY_DENSE, ENTRY_FIELDS, ENTRY_RANK, LINE, TILE_TOKENS
from lorakeet.kernels.gpu.launching import POOL_SIZES
from lorakeet.kernels.gpu.segmented.layout import RANK_BLOCK, count_turns, find_block, load_tile, shrunk_offset

DENSE_COLUMNS = tl.constexpr(32)  # that one program takes. They are few, since it reads a whole vector for each.

UNSPECIALISED = ("tiles", "tile_count", "first_module", *POOL_SIZES)


@triton.jit(do_not_specialize=["token_count", "slice_count", "splits", "split_lines", *UNSPECIALISED])
def shrink(
    x: tl.tensor,  # [tokens, INPUTS]
    x_stride: tl.tensor,
    shrunk: tl.tensor,  # float32, as shrunk_offset describes it
    token_count: tl.tensor,
    slice_count: tl.tensor,
    splits: tl.tensor,
    split_lines: tl.tensor,  # a multiple of LINES
    tiles: tl.tensor,
    tile_count: tl.tensor,
    first_module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    INPUTS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Computes x · A^T in splits of the sum. The next kernel adds the splits up, so no atomics are needed.

    Grid: slices * splits, tiles, blocks of ranks. The programs that a low rank leaves idle therefore come last.
    """
    member = tl.program_id(0) // splits
    split = tl.program_id(0) % splits
    begin = split * split_lines
    end = tl.minimum(begin + split_lines, (INPUTS + LINE - 1) // LINE)

    # These loops mostly run once, so hoisting work out of them would only hold registers.
    for turn in tl.range(count_turns(tiles, tile_count), disable_licm=True):
        first, count, slot = load_tile(tiles, turn)
        entry = directory + (slot * MODULES + first_module + member) * ENTRY_FIELDS
        rank = tl.load(entry + ENTRY_RANK)
        a_address = tl.load(entry + ENTRY_A)
        in_tile = tl.arange(0, TILE_TOKENS)
        live = in_tile < count

        for block in tl.range(tl.program_id(2), tl.cdiv(rank, RANK_BLOCK), tl.num_programs(2), disable_licm=True):
            ranks = block * RANK_BLOCK + tl.arange(0, RANK_BLOCK)
            total = project(
                x_rows=x + first * x_stride + in_tile * x_stride,
                live=live,
                storage=storage,
                pages=page_table + slot * slot_pages,
                page_shift=page_shift,
                address=a_address,
                vectors=ranks,
                wanted=ranks < rank,
                begin=begin,
                end=end,
                INPUTS=INPUTS,
                LINES=LINES,
            )
            out = shrunk + shrunk_offset(block, first, member, token_count, slice_count, splits) + split * RANK_BLOCK
            token_offsets = in_tile * (slice_count * splits * RANK_BLOCK)
            tl.store(out + token_offsets[:, None] + tl.arange(0, RANK_BLOCK)[None, :], total, live[:, None])


@triton.jit(do_not_specialize=UNSPECIALISED)
def add_dense(
    x: tl.tensor,  # [tokens, INPUTS]
    x_stride: tl.tensor,
    y: tl.tensor,  # [tokens, WIDTH0 + WIDTH1 + WIDTH2]
    tiles: tl.tensor,
    tile_count: tl.tensor,
    first_module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    INPUTS: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # divides every width
) -> None:
    """Adds x · dense^T to y.

    Grid: blocks of columns of every slice in turn, tiles.
    """
    member, block, slice_start, width = find_block(DENSE_COLUMNS, WIDTH0, WIDTH1, WIDTH2, ALIGNMENT)
    columns = block * DENSE_COLUMNS + tl.arange(0, DENSE_COLUMNS)

    for turn in tl.range(count_turns(tiles, tile_count), disable_licm=True):
        first, count, slot = load_tile(tiles, turn)
        dense = tl.load(directory + (slot * MODULES + first_module + member) * ENTRY_FIELDS + ENTRY_DENSE)
        if dense != 0:
            tokens = first + tl.arange(0, TILE_TOKENS)
            live = tl.arange(0, TILE_TOKENS) < count
            total = project(
                x_rows=x + tokens * x_stride,
                live=live,
                storage=storage,
                pages=page_table + slot * slot_pages,
                page_shift=page_shift,
                address=dense,
                vectors=columns,
                wanted=columns < width,
                begin=0,
                end=(INPUTS + LINE - 1) // LINE,
                INPUTS=INPUTS,
                LINES=LINES,
            )
            out = y + (tokens * (WIDTH0 + WIDTH1 + WIDTH2))[:, None] + (slice_start + columns)[None, :]
            mask = live[:, None] & (columns < width)[None, :]
            total += tl.load(out, mask, other=0.0).to(tl.float32)
            tl.store(out, total.to(y.dtype.element_ty), mask)


@triton.jit
def project(
    x_rows: tl.tensor,  # the address of each token's inputs
    live: tl.tensor,  # whether each of the tile's tokens exists
    storage: tl.tensor,
    pages: tl.tensor,
    page_shift: tl.tensor,
    address: tl.tensor,
    vectors: tl.tensor,
    wanted: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    LINES: tl.constexpr,
) -> tl.tensor:
    """Returns [TILE_TOKENS, len(vectors)]: x times the chosen vectors, summed over lines [begin, end)."""
    input_lines: tl.constexpr = (INPUTS + LINE - 1) // LINE
    total = tl.zeros((TILE_TOKENS, vectors.shape[0]), tl.float32)
    for line in range(begin, end, LINES):
        columns = line * LINE + tl.arange(0, LINES * LINE)
        x = tl.load(x_rows[:, None] + columns[None, :], live[:, None] & (columns[None, :] < INPUTS), other=0.0)
        weights = load_vectors(storage, pages, address, vectors, wanted, line, input_lines, LINES, page_shift)
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
    return total
