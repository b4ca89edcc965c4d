"""Segmented LoRA: one shrink and one expand launch for a fused layer, each adapter at its own rank.

A kernel is compiled for a layer's shape and the tile sizes alone. Ranks and counts reach it at run time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.kernels.gpu.launching import Launch, adapter_arguments, count_splits
from lorakeet.kernels.gpu.segmented.expand import expand, expand_tokens
from lorakeet.kernels.gpu.segmented.layout import MOST_SPLITS, MOST_TURNS, RANK_BLOCK
from lorakeet.kernels.gpu.segmented.project import DENSE_COLUMNS, add_dense, shrink
from lorakeet.kernels.interface import MAX_SLICES, Slices
from lorakeet.kernels.pool import LINE, lines
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import TILE_TOKENS, Segments

REPLAYED_RANK = 512
MOST_RANK_PROGRAMS = 4  # that share one adapter's blocks of ranks
MOST_USEFUL_ALIGNMENT = 16
WARP_BYTES = 512  # that a warp reads with one load of the widest kind
DENSE_BYTES = 512  # of each vector of a dense difference, that one program takes at a time


@dataclass(frozen=True)
class TileSizes:
    shrink_bytes: int = 512  # of each vector of A, that one program takes at a time
    shrink_stages: int = 3  # Finding the pages takes half of them, so 3 has one block in flight, and 5 has two.
    expand_bytes: int = 512  # of each vector of B, that one program of `expand` takes
    few_tokens: int = 32  # A product of at most this many is expanded token by token, and not in tiles.
    programs: int = 2048  # Past about this many in a launch, each takes several tiles.
    overlap: int = 1  # 1 if a graph runs `shrink` beside the base product, and 0 if before it

    def __post_init__(self) -> None:
        choices = {
            "shrink_bytes": (256, 512, 1024),
            "shrink_stages": (1, 3, 5),
            "expand_bytes": (256, 512),
            "few_tokens": (0, 16, 32, 64, 128, 256),
            "overlap": (0, 1),
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
        if not isinstance(self.programs, int) or self.programs < 1:
            raise ValueError(f"programs must be a whole number above 0, not {self.programs!r}")


CANDIDATES = (
    TileSizes(),
    TileSizes(overlap=0),
    TileSizes(shrink_stages=5),
    TileSizes(shrink_bytes=256, shrink_stages=5),
    TileSizes(shrink_bytes=1024),
    TileSizes(few_tokens=0),
    TileSizes(few_tokens=0, expand_bytes=256, programs=4096),
    TileSizes(few_tokens=64),
)


class AdapterClass(NamedTuple):
    """What the launches for a step's adapters depend on."""

    rank: int  # sizes the scratch space, of which an adapter touches only what its own rank needs
    dense: bool


NO_ADAPTERS = AdapterClass(rank=0, dense=False)
# The steps of any other class run without a graph.
REPLAYED_CLASSES = (AdapterClass(REPLAYED_RANK, dense=True), AdapterClass(REPLAYED_RANK, dense=False), NO_ADAPTERS)


def classify(rank: int, dense: bool) -> AdapterClass:
    """Returns the least class that covers some adapters, of which the largest has `rank`."""
    if rank == 0:
        return NO_ADAPTERS
    return AdapterClass(max(rank, REPLAYED_RANK), dense)


def run(
    launch: Launch,
    sizes: TileSizes,
    side_stream: torch.cuda.Stream | None,
    slices: Slices,
    segments: Segments,
    x: Tensor,
    base_product: Callable[[], Tensor],
) -> Tensor:
    """Returns the base product of `x`, with each token's adapter applied. `base_product` returns it contiguous."""
    update = _Update(launch, sizes, slices, segments, x)
    # Outside a graph, a small step is bound by the host, to which a fork adds work. A large one fills the GPU anyway.
    if sizes.overlap and side_stream is not None and torch.cuda.is_current_stream_capturing():
        y = _side_by_side(base_product, update.shrink, side_stream)
    else:
        update.shrink()
        y = base_product()
    if segments.dense:
        update.add_dense(y)  # It comes first, because expanding applies the gain to the whole sum.
    if len(x) <= sizes.few_tokens:
        update.expand_tokens(y)
    else:
        update.expand_tiles(y)
    return y


def _side_by_side(main: Callable[[], Tensor], side: Callable[[], None], side_stream: torch.cuda.Stream) -> Tensor:
    """The allocator is not told of the side stream, so every tensor that `side` uses must outlive this call."""
    main_stream = torch.cuda.current_stream()
    side_stream.wait_stream(main_stream)
    try:
        with torch.cuda.stream(side_stream):
            side()
        return main()
    finally:
        main_stream.wait_stream(side_stream)  # A capture that ends unjoined raises, and would hide the first error.


class _Splits(NamedTuple):
    """How the sum over a token's inputs is shared among programs."""

    programs: int
    lines_each: int


def _split_inputs(tokens: int, inputs: int, block_lines: int) -> _Splits:
    """The splits decide how a sum is rounded, so they take no account of the step's adapters."""
    blocks = ceil_div(lines(inputs), block_lines)
    most = count_splits(programs=ceil_div(tokens, TILE_TOKENS), most=MOST_SPLITS.value)
    blocks_each = ceil_div(blocks, most)
    return _Splits(programs=ceil_div(blocks, blocks_each), lines_each=blocks_each * block_lines)


class _Update:
    """The launches that apply the adapters to one product, and the scratch space between them."""

    def __init__(self, launch: Launch, sizes: TileSizes, slices: Slices, segments: Segments, x: Tensor) -> None:
        self.launch = launch
        self.sizes = sizes
        self.widths = slices.widths
        self.segments = segments
        self.x = x
        self.tokens, self.inputs = x.shape
        self.splits = _split_inputs(self.tokens, self.inputs, self._lines(sizes.shrink_bytes))
        self.rank_blocks = ceil_div(segments.rank, RANK_BLOCK.value)

        shape = (self.rank_blocks, self.tokens, len(self.widths), self.splits.programs, RANK_BLOCK.value)
        self.scratch_arguments = {
            "shrunk": x.new_empty(shape, dtype=torch.float32),
            "token_count": self.tokens,
            "slice_count": len(self.widths),
            "splits": self.splits.programs,
        }
        self.adapter_arguments = {"first_module": slices.first_module, **adapter_arguments(segments.pool)}
        self.tile_arguments = {"tiles": segments.tiles, "tile_count": len(segments.tiles)}

    def shrink(self) -> None:
        parts = len(self.widths) * self.splits.programs
        self.launch(
            shrink,
            grid=(parts, self._tile_programs(parts), min(self.rank_blocks, MOST_RANK_PROGRAMS)),
            x=self.x,
            x_stride=self.x.stride(0),
            **self.scratch_arguments,
            split_lines=self.splits.lines_each,
            **self.tile_arguments,
            **self.adapter_arguments,
            INPUTS=self.inputs,
            LINES=self._lines(self.sizes.shrink_bytes),
            num_stages=self.sizes.shrink_stages,
        )

    def add_dense(self, y: Tensor) -> None:
        blocks = self._column_blocks(DENSE_COLUMNS.value)
        self.launch(
            add_dense,
            grid=(blocks, self._tile_programs(blocks)),
            x=self.x,
            x_stride=self.x.stride(0),
            y=y,
            **self.tile_arguments,
            **self.adapter_arguments,
            INPUTS=self.inputs,
            LINES=self._lines(DENSE_BYTES),
            **self._width_arguments(),
        )

    def expand_tiles(self, y: Tensor) -> None:
        block_lines = self._lines(self.sizes.expand_bytes)
        blocks = self._column_blocks(block_lines * LINE)
        self.launch(
            expand,
            grid=(blocks, self._tile_programs(blocks)),
            y=y,
            **self.scratch_arguments,
            **self.tile_arguments,
            **self.adapter_arguments,
            LINES=block_lines,
            **self._width_arguments(),
            num_stages=1,
        )

    def expand_tokens(self, y: Tensor) -> None:
        block_lines = self._lines(WARP_BYTES)
        self.launch(
            expand_tokens,
            grid=(self._column_blocks(block_lines * LINE), self.tokens),
            y=y,
            **self.scratch_arguments,
            slots=self.segments.slots,
            **self.adapter_arguments,
            LINES=block_lines,
            **self._width_arguments(),
            num_warps=1,  # Each thread then holds every rank of its columns, and sums them by itself.
            num_stages=1,
        )

    def _lines(self, size: int) -> int:
        return size // (LINE * self.x.itemsize)

    def _column_blocks(self, block_width: int) -> int:
        return sum(ceil_div(width, block_width) for width in self.widths)

    def _tile_programs(self, programs_per_tile: int) -> int:
        """Returns how many programs share the tiles. A graph has room for far more tiles than most steps have."""
        room = len(self.segments.tiles)
        for_a_prompt = ceil_div(self.tokens, TILE_TOKENS)
        to_fill_the_gpu = ceil_div(self.sizes.programs, programs_per_tile)
        to_reach_every_tile = ceil_div(room, MOST_TURNS.value)
        return min(room, max(for_a_prompt, to_fill_the_gpu, to_reach_every_tile))

    def _width_arguments(self) -> dict[str, int]:
        widths = self.widths + (0,) * (MAX_SLICES - len(self.widths))
        return {
            "WIDTH0": widths[0],
            "WIDTH1": widths[1],
            "WIDTH2": widths[2],
            "ALIGNMENT": math.gcd(MOST_USEFUL_ALIGNMENT, *widths),
        }
