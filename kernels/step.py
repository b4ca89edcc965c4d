"""One step's metadata. It is written once, to fixed addresses, so that a captured forward pass can be replayed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.kernels.pool import PagedPool

PAGE_TOKENS = 16
TILE_TOKENS = 16
BLOCK_FIELDS = 5


class Span(Protocol):
    """Consecutive tokens of one row, under one adapter."""

    @property
    def slot(self) -> int: ...
    @property
    def row(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def count(self) -> int: ...


@dataclass(frozen=True)
class StepShape:
    """All that a back end's launches may depend on, so steps of one replayable shape share a capture."""

    tokens: int  # with padding
    query_block: int  # the most tokens of one row that attend together
    rank: int  # at least the largest rank in use, and 0 only if no token has an adapter
    replayable: bool


@dataclass(frozen=True)
class Segments:
    """Which adapter each token of a flat batch has."""

    pool: PagedPool
    rank: int  # as in StepShape
    token_count: Tensor  # [1], without padding
    slots: Tensor  # [tokens]
    tiles: Tensor  # [n, 3]: first token, count, slot. None has slot 0. Padding has count 0 and comes last.


@dataclass(frozen=True)
class Step:
    shape: StepShape
    segments: Segments
    rows: Tensor  # [tokens], -1 for padding
    positions: Tensor  # [tokens]
    blocks: Tensor  # [n, 5]: first token, count, row, first position, row's length. Padding has count 0, and is last.
    page_table: Tensor  # [rows, pages]
    ropes: tuple[Tensor, ...]  # each [tokens, its rotated width] float32: cosines, then sines. The model fills them.


def staged(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that `device` can copy from without making the host wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    return staged(np.asarray(values, dtype), device).to(device, non_blocking=True)


def adapter_runs(pieces: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Joins neighbouring (slot, token count) pieces into (slot, first token, end), leaving out the base model's."""
    first = 0
    for slot, group in groupby(pieces, itemgetter(0)):
        end = first + sum(count for _, count in group)
        if slot:
            yield slot, first, end
        first = end


def cut_tiles(pieces: Iterable[tuple[int, int]]) -> list[tuple[int, int, int]]:
    runs = adapter_runs(pieces)
    return [
        (at, min(TILE_TOKENS, end - at), slot) for slot, first, end in runs for at in range(first, end, TILE_TOKENS)
    ]


def make_segments(pool: PagedPool, slots: Sequence[int], rank: int) -> Segments:
    """Segments for a call that is never captured, such as the head's."""
    tiles = cut_tiles((slot, 1) for slot in slots)
    flat = upload([len(slots), *slots, *(v for tile in tiles for v in tile)], np.int32, pool.storage.device)
    token_count, token_slots, flat_tiles = flat.split([1, len(slots), 3 * len(tiles)])
    return Segments(pool, rank if tiles else 0, token_count, token_slots, flat_tiles.view(-1, 3))


class StepBuffers:
    def __init__(self, pool: PagedPool, page_table: Tensor, max_tokens: int, rope_widths: Sequence[int]) -> None:
        self._pool = pool
        self._ropes = [torch.zeros(max_tokens, width, device=page_table.device) for width in rope_widths]
        self._page_table = page_table
        self._buffer = torch.zeros(self._bounds(max_tokens)[-1], dtype=torch.int32, device=page_table.device)
        self._replayable: dict[StepShape, Step] = {}

    def prepare(self, spans: Sequence[Span], shape: StepShape) -> Step:
        """Overwrites the buffers with this step, in one copy."""
        tiles = cut_tiles((span.slot, span.count) for span in spans)
        blocks, total = [], 0
        for span in spans:
            for at in range(0, span.count, shape.query_block):
                count = min(shape.query_block, span.count - at)
                blocks.append((total + at, count, span.row, span.start + at, span.start + span.count))
            total += span.count

        bounds = self._bounds(shape.tokens)
        host = np.zeros(bounds[-1], np.int32)
        counts = np.array([span.count for span in spans])
        per_span = np.array([(span.slot, span.row, span.start) for span in spans])
        per_span[:, 2] -= counts.cumsum() - counts
        per_token = host[bounds[0] : bounds[1]].reshape(3, shape.tokens)
        per_token[:, :total] = per_span.repeat(counts, axis=0).T
        per_token[1, total:] = -1
        per_token[2, :total] += np.arange(total, dtype=np.int32)
        host[0] = total
        host[bounds[1] : bounds[1] + 3 * len(tiles)] = np.ravel(tiles)
        host[bounds[2] : bounds[2] + BLOCK_FIELDS * len(blocks)] = np.ravel(blocks)
        self._buffer[: len(host)].copy_(staged(host, self._buffer.device), non_blocking=True)

        if not shape.replayable:
            return self._view(shape, len(tiles), len(blocks))
        if shape not in self._replayable:
            self._replayable[shape] = self._view(shape, shape.tokens, shape.tokens)
        return self._replayable[shape]

    @staticmethod
    def _bounds(tokens: int) -> tuple[int, int, int, int]:
        """Where the count, the per-token arrays, the tiles and the blocks end."""
        return 1, 1 + 3 * tokens, 1 + 6 * tokens, 1 + (6 + BLOCK_FIELDS) * tokens

    def _view(self, shape: StepShape, tile_count: int, block_count: int) -> Step:
        token_count, per_token, tiles, blocks, _ = self._buffer.tensor_split(self._bounds(shape.tokens))
        slots, rows, positions = per_token.view(3, -1)
        segments = Segments(self._pool, shape.rank, token_count, slots, tiles.view(-1, 3)[:tile_count])
        blocks = blocks.view(-1, BLOCK_FIELDS)[:block_count]
        ropes = tuple(rope[: shape.tokens] for rope in self._ropes)
        return Step(shape, segments, rows, positions, blocks, self._page_table, ropes)
