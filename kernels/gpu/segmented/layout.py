"""Which tiles and columns a program takes, and where the shrunk inputs lie between the kernels."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.constants import TILE_COUNT, TILE_FIELDS, TILE_FIRST, TILE_SLOT

RANK_BLOCK = tl.constexpr(16)  # the least that tl.dot takes
MOST_SPLITS = tl.constexpr(8)  # of the sum over a token's inputs
MOST_TURNS = tl.constexpr(16)  # The programs along a grid's second axis take the tiles in turns.


@triton.jit
def count_turns(tiles: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    """Returns how many tiles this program has. Padding comes last, and takes no turn."""
    own = tl.program_id(1) + tl.arange(0, MOST_TURNS) * tl.num_programs(1)
    counts = tl.load(tiles + own * TILE_FIELDS + TILE_COUNT, own < tile_count, other=0)
    return tl.sum((counts > 0).to(tl.int32))


@triton.jit
def load_tile(tiles: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's TokenTile for one turn."""
    tile = tiles + (tl.program_id(1) + turn * tl.num_programs(1)) * TILE_FIELDS
    first = tl.load(tile + TILE_FIRST).to(tl.int64)
    count = tl.load(tile + TILE_COUNT)
    slot = tl.load(tile + TILE_SLOT)
    return first, count, slot


@triton.jit
def shrunk_offset(
    block: tl.tensor,
    token: tl.tensor,
    member: tl.tensor,
    token_count: tl.tensor,
    slice_count: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    """Returns the offset of a first split in [blocks of ranks, tokens, slices, splits, RANK_BLOCK].

    The blocks come first, so that low ranks use a compact part of the space that high ones need.
    """
    return ((block * token_count + token) * slice_count + member) * splits * RANK_BLOCK


@triton.jit
def find_block(
    BLOCK_WIDTH: tl.constexpr, WIDTH0: tl.constexpr, WIDTH1: tl.constexpr, WIDTH2: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's slice, its block of columns within that slice, and the slice's first column and width."""
    blocks0: tl.constexpr = (WIDTH0 + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    blocks1: tl.constexpr = (WIDTH1 + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    program = tl.program_id(0)
    member = tl.where(program < blocks0, 0, 1) + tl.where(program < blocks0 + blocks1, 0, 1)
    block = program - pick(member, 0, blocks0, blocks0 + blocks1)
    slice_start = tl.multiple_of(pick(member, 0, WIDTH0, WIDTH0 + WIDTH1), ALIGNMENT)
    width = tl.multiple_of(pick(member, WIDTH0, WIDTH1, WIDTH2), ALIGNMENT)
    return member, block, slice_start, width


@triton.jit
def pick(index: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr) -> tl.tensor:
    """Returns (FIRST, SECOND, THIRD)[index], for an index that is known only when the kernel runs."""
    if_not_first = tl.where(index == 1, SECOND, THIRD)
    return tl.where(index == 0, FIRST, if_not_first)
