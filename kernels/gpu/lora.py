"""Segmented LoRA: one shrink and one expand launch for a fused layer, each adapter at its own rank."""

import triton
import triton.language as tl

from lorakeet.kernels import pool, step
from lorakeet.kernels.pool import Field

RANK_BLOCK = 16  # the least that tl.dot takes

LINE = tl.constexpr(pool.LINE)
TILE = tl.constexpr(step.TILE_TOKENS)
RANKS = tl.constexpr(RANK_BLOCK)
FIELDS = tl.constexpr(len(Field))
RANK, SCALE, A, B, DENSE, GAIN, SHIFT, _ = (tl.constexpr(int(field)) for field in Field)


@triton.jit
def load_vectors(
    storage: tl.tensor,
    pages: tl.tensor,
    address: tl.tensor,
    vectors: tl.tensor,
    wanted: tl.tensor,
    first_line: tl.tensor,
    stride: tl.tensor,
    LINES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
) -> tl.tensor:
    """[len(vectors), LINES * LINE] of the matrix at `address`, whose vectors are stride lines long."""
    line = first_line + tl.arange(0, LINES)
    at = address + vectors[:, None] * stride + line[None, :]
    mask = wanted[:, None] & (line[None, :] < stride)
    page = tl.load(pages + (at >> PAGE_SHIFT), mask, other=0).to(tl.int64)
    start = ((page << PAGE_SHIFT) + (at & ((1 << PAGE_SHIFT) - 1))) * LINE
    values = tl.load(storage + start[:, :, None] + tl.arange(0, LINE)[None, None, :], mask[:, :, None], other=0.0)
    return tl.reshape(values, (vectors.shape[0], LINES * LINE))


@triton.jit
def load_vector(
    storage: tl.tensor,
    pages: tl.tensor,
    address: tl.tensor,
    first_line: tl.tensor,
    stride: tl.tensor,
    LINES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
) -> tl.tensor:
    """[1, LINES * LINE] in float32, or zeros if the address is 0."""
    only = tl.arange(0, 1)
    values = load_vectors(storage, pages, address, only, only + address > 0, first_line, stride, LINES, PAGE_SHIFT)
    return values.to(tl.float32)


@triton.jit
def project(
    x_rows: tl.tensor,
    live: tl.tensor,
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
    """[TILE, len(vectors)]: x times the chosen vectors, summed over lines [begin, end)."""
    total = tl.zeros((TILE, vectors.shape[0]), tl.float32)
    for line in range(begin, end, LINES):
        k = line * LINE + tl.arange(0, LINES * LINE)
        x = tl.load(x_rows[:, None] + k[None, :], live[:, None] & (k[None, :] < INPUTS), other=0.0)
        w = load_vectors(storage, pages, address, vectors, wanted, line, (INPUTS + LINE - 1) // LINE, LINES, PAGE_SHIFT)
        total = tl.dot(x, tl.trans(w), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["first_part"])
def shrink(
    x: tl.tensor,  # [tokens, INPUTS]
    shrunk: tl.tensor,  # [tokens, SLICES, SPLITS, MAX_RANK] float32
    tiles: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    first_part: tl.tensor,
    pool_pages: tl.tensor,
    PARTS: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Grid: tiles, slices * blocks of ranks, splits of the sum. Expand adds the splits up, so no atomics."""
    tile = tiles + tl.program_id(0) * 3
    count, slot = tl.load(tile + 1), tl.load(tile + 2)
    part, first_rank, split = tl.program_id(1) % SLICES, tl.program_id(1) // SLICES * RANKS, tl.program_id(2)
    entry = directory + (slot * PARTS + first_part + part) * FIELDS
    rank = tl.load(entry + RANK)
    if first_rank < rank:  # Padding tiles have slot 0, whose ranks are 0.
        tokens, live = (tl.load(tile) + tl.arange(0, TILE)).to(tl.int64), tl.arange(0, TILE) < count
        ranks = first_rank + tl.arange(0, RANKS)
        share: tl.constexpr = (INPUTS + SPLITS * LINES * LINE - 1) // (SPLITS * LINES * LINE) * LINES
        pages, address, begin = page_table + slot * pool_pages, tl.load(entry + A), split * share
        rows, wanted = x + tokens * INPUTS, ranks < rank
        total = project(
            rows, live, storage, pages, address, ranks, wanted, begin, begin + share, INPUTS, LINES, PAGE_SHIFT
        )
        out = shrunk + ((tokens * SLICES + part) * SPLITS + split) * MAX_RANK
        tl.store(out[:, None] + ranks[None, :], total, live[:, None])


@triton.jit(do_not_specialize=["first_part"])
def expand(
    x: tl.tensor,
    shrunk: tl.tensor,
    y: tl.tensor,  # [tokens, WIDTH0 + WIDTH1 + WIDTH2], holding the base product
    tiles: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    first_part: tl.tensor,
    pool_pages: tl.tensor,
    PARTS: tl.constexpr,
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
    """Grid: tiles, blocks of columns of every slice in turn."""
    tile = tiles + tl.program_id(0) * 3
    count, slot = tl.load(tile + 1), tl.load(tile + 2)
    block: tl.constexpr = LINES * LINE
    blocks0: tl.constexpr = (WIDTH0 + block - 1) // block
    blocks1: tl.constexpr = (WIDTH1 + block - 1) // block
    past0, past1 = (tl.program_id(1) >= blocks0).to(tl.int32), (tl.program_id(1) >= blocks0 + blocks1).to(tl.int32)
    part, line = past0 + past1, (tl.program_id(1) - past0 * blocks0 - past1 * blocks1) * LINES
    width = tl.multiple_of(WIDTH0 + past0 * (WIDTH1 - WIDTH0) + past1 * (WIDTH2 - WIDTH1), ALIGNMENT)
    first_column = tl.multiple_of(past0 * WIDTH0 + past1 * WIDTH1, ALIGNMENT)

    entry = directory + (slot * PARTS + first_part + part) * FIELDS
    rank, dense = tl.load(entry + RANK), tl.load(entry + DENSE)
    gain, shift = tl.load(entry + GAIN), tl.load(entry + SHIFT)
    if (rank | dense | gain | shift) != 0:
        tokens, live = (tl.load(tile) + tl.arange(0, TILE)).to(tl.int64), tl.arange(0, TILE) < count
        columns = line * LINE + tl.arange(0, block)
        pages, stride, address = page_table + slot * pool_pages, (width + LINE - 1) // LINE, tl.load(entry + B)
        total = tl.zeros((TILE, block), tl.float32)
        for first_rank in range(0, rank, RANKS):
            ranks = first_rank + tl.arange(0, RANKS)
            splits = shrunk + ((tokens * SLICES + part) * SPLITS * MAX_RANK)[:, None] + ranks[None, :]
            low = tl.zeros((TILE, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                low += tl.load(splits + split * MAX_RANK, live[:, None], other=0.0)
            b = load_vectors(storage, pages, address, ranks, ranks < rank, line, stride, LINES, PAGE_SHIFT)
            total = tl.dot(low.to(b.dtype), b, total, input_precision="ieee")
        total *= tl.load(entry + SCALE).to(tl.float32, bitcast=True)
        if dense != 0:
            rows, wanted, end = x + tokens * INPUTS, columns < width, (INPUTS + LINE - 1) // LINE
            total += project(rows, live, storage, pages, dense, columns, wanted, 0, end, INPUTS, 1, PAGE_SHIFT)

        out = y + (tokens * (WIDTH0 + WIDTH1 + WIDTH2))[:, None] + (first_column + columns)[None, :]
        mask = live[:, None] & (columns < width)[None, :]
        total += tl.load(out, mask, other=0.0).to(tl.float32)
        if (gain | shift) != 0:
            total += total * load_vector(storage, pages, gain, line, stride, LINES, PAGE_SHIFT)
            total += load_vector(storage, pages, shift, line, stride, LINES, PAGE_SHIFT)
        tl.store(out, total.to(y.dtype.element_ty), mask)
