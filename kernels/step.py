"""One step's metadata. It is written once, to fixed addresses, so that a captured forward pass can be replayed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.kernels.pool import PagedPool

PAGE_TOKENS = 16
TILE_TOKENS = 16
NO_ROW = -1  # the row of a padding token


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


class AdapterRun(NamedTuple):
    """The tokens [first, end) of a flat batch, which share an adapter."""

    slot: int
    first: int
    end: int


class TokenTile(NamedTuple):
    """Up to TILE_TOKENS consecutive tokens of a flat batch, which share an adapter."""

    first: int
    tokens: int
    slot: int


class QueryBlock(NamedTuple):
    """Consecutive tokens of one row that attend together."""

    first: int  # in the flat batch
    tokens: int
    row: int
    position: int  # of the first token, in its row
    length: int  # of the row, with all of this step's tokens


class Guesses(NamedTuple):
    """A recurrent state cannot be wound back, so it takes a guessed token in only once the guess has proved right."""

    accepted: int  # how many guesses of the row's last span were right. They lie just before this span.
    drafted: int  # how many of this span's last tokens are guesses


class RowSpan(NamedTuple):
    """All of one row's tokens in a step, which a recurrence takes in order."""

    first: int  # in the flat batch
    tokens: int
    row: int
    position: int  # of the first token, in its row
    accepted: int  # as in Guesses
    drafted: int


SPAN_FIELDS = len(RowSpan._fields)
TILE_FIELDS = len(TokenTile._fields)
BLOCK_FIELDS = len(QueryBlock._fields)


@dataclass(frozen=True)
class StepShape:
    """All that a back end's launches may depend on, so steps of one replayable shape share a capture."""

    tokens: int  # with padding
    query_block: int  # the most tokens of one row that attend together
    rank: int  # at least the largest rank in use, and 0 only if no token has an adapter
    dense: bool  # False only if no adapter in use has a dense difference for a linear module
    replayable: bool


@dataclass(frozen=True)
class Segments:
    """Which adapter each token of a flat batch has. The tensors are int32."""

    pool: PagedPool
    rank: int  # as in StepShape
    dense: bool
    token_count: Tensor  # [1], without padding
    slots: Tensor  # [tokens]
    tiles: Tensor  # a TokenTile in each row. The base model has no tiles. Padding is all zeros, and comes last.


@dataclass(frozen=True)
class Step:
    """What the kernels know of one step's tokens. All the tensors but `ropes` are int32."""

    shape: StepShape
    segments: Segments
    rows: Tensor  # [tokens], NO_ROW for padding
    positions: Tensor  # [tokens]
    blocks: Tensor  # a QueryBlock in each row. Padding is all zeros, and comes last.
    spans: Tensor  # a RowSpan in each row, padded likewise. Only a model with a recurrent state has any.
    page_table: Tensor  # [rows, pages]
    ropes: tuple[Tensor, ...]  # each [tokens, its rotated width] float32: cosines, then sines. The model fills them.


def staged(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Returns a host tensor that `device` can copy from without making the host wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    """Returns `values` as a tensor on `device`, without making the host wait."""
    return staged(np.asarray(values, dtype), device).to(device, non_blocking=True)


def adapter_runs(pieces: Iterable[tuple[int, int]]) -> Iterator[AdapterRun]:
    """Joins neighbouring (slot, token count) pieces that share a slot. It leaves out the base model's runs."""
    first = 0
    for slot, neighbours in groupby(pieces, key=itemgetter(0)):
        end = first + sum(count for _, count in neighbours)
        if slot != 0:
            yield AdapterRun(slot, first, end)
        first = end


def make_segments(pool: PagedPool, slots: Sequence[int], rank: int, dense: bool = True) -> Segments:
    """Returns segments for a call that is never captured, such as the head's. `slots` has one entry for each token."""
    tiles = _flatten(_cut_tiles((slot, 1) for slot in slots))
    uploaded = upload([len(slots), *slots, *tiles], np.int32, pool.storage.device)
    token_count, token_slots, flat_tiles = uploaded.split([1, len(slots), len(tiles)])
    return Segments(
        pool=pool,
        rank=rank if tiles else 0,
        dense=dense,
        token_count=token_count,
        slots=token_slots,
        tiles=flat_tiles.view(-1, TILE_FIELDS),
    )


class _Layout:
    """Where each array of a step lies in the one flat buffer. There is room for each kind of record for every token."""

    def __init__(self, tokens: int) -> None:
        self.size = 0
        self.token_count = self._append(1)
        self.slots = self._append(tokens)
        self.rows = self._append(tokens)
        self.positions = self._append(tokens)
        self.tiles = self._append(tokens * TILE_FIELDS)
        self.blocks = self._append(tokens * BLOCK_FIELDS)
        self.spans = self._append(tokens * SPAN_FIELDS)

    def _append(self, length: int) -> slice:
        start = self.size
        self.size += length
        return slice(start, self.size)


class StepBuffers:
    """The device memory that holds one step at a time."""

    def __init__(self, pool: PagedPool, page_table: Tensor, max_tokens: int, rope_widths: Sequence[int]) -> None:
        device = page_table.device
        self._pool = pool
        self._page_table = page_table
        self._ropes = [torch.zeros(max_tokens, width, device=device) for width in rope_widths]
        self._buffer = torch.zeros(_Layout(max_tokens).size, dtype=torch.int32, device=device)
        self._replayable_steps: dict[StepShape, Step] = {}

    def prepare(self, spans: Sequence[Span], shape: StepShape, guesses: Sequence[Guesses] = ()) -> Step:
        """Overwrites the buffers with this step, in one copy. A recurrent model gives `guesses` for every span."""
        tiles = _cut_tiles((span.slot, span.count) for span in spans)
        blocks = _cut_blocks(spans, shape.query_block)
        layout = _Layout(shape.tokens)
        host = _write_on_host(spans, tiles, blocks, layout)
        if guesses:
            host[layout.spans][: len(spans) * SPAN_FIELDS] = _flatten(_row_spans(spans, guesses))
        self._buffer[: len(host)].copy_(staged(host, self._buffer.device), non_blocking=True)

        if not shape.replayable:
            return self._view(shape, tile_count=len(tiles), block_count=len(blocks), span_count=len(guesses))
        if shape not in self._replayable_steps:
            # A capture serves every step of its shape, so it sees all the room for records.
            room = shape.tokens
            self._replayable_steps[shape] = self._view(shape, tile_count=room, block_count=room, span_count=room)
        return self._replayable_steps[shape]

    def _view(self, shape: StepShape, tile_count: int, block_count: int, span_count: int) -> Step:
        layout = _Layout(shape.tokens)
        buffer = self._buffer
        segments = Segments(
            pool=self._pool,
            rank=shape.rank,
            dense=shape.dense,
            token_count=buffer[layout.token_count],
            slots=buffer[layout.slots],
            tiles=buffer[layout.tiles].view(-1, TILE_FIELDS)[:tile_count],
        )
        return Step(
            shape=shape,
            segments=segments,
            rows=buffer[layout.rows],
            positions=buffer[layout.positions],
            blocks=buffer[layout.blocks].view(-1, BLOCK_FIELDS)[:block_count],
            spans=buffer[layout.spans].view(-1, SPAN_FIELDS)[:span_count],
            page_table=self._page_table,
            ropes=tuple(rope[: shape.tokens] for rope in self._ropes),
        )


def _cut_tiles(pieces: Iterable[tuple[int, int]]) -> list[TokenTile]:
    tiles = []
    for slot, start, end in adapter_runs(pieces):
        for first in range(start, end, TILE_TOKENS):
            tokens = min(TILE_TOKENS, end - first)
            tiles.append(TokenTile(first, tokens, slot))
    return tiles


def _cut_blocks(spans: Sequence[Span], block_tokens: int) -> list[QueryBlock]:
    blocks = []
    first = 0
    for span in spans:
        length = span.start + span.count
        for position in range(span.start, length, block_tokens):
            tokens = min(block_tokens, length - position)
            blocks.append(QueryBlock(first, tokens, span.row, position, length))
            first += tokens
    return blocks


def _row_spans(spans: Sequence[Span], guesses: Sequence[Guesses]) -> Iterator[RowSpan]:
    first = 0
    for span, guessed in zip(spans, guesses, strict=True):
        yield RowSpan(first, span.count, span.row, span.start, guessed.accepted, guessed.drafted)
        first += span.count


def _write_on_host(
    spans: Sequence[Span], tiles: Sequence[TokenTile], blocks: Sequence[QueryBlock], layout: _Layout
) -> npt.NDArray[np.int32]:
    counts = np.array([span.count for span in spans])
    slots = np.array([span.slot for span in spans])
    rows = np.array([span.row for span in spans])
    starts = np.array([span.start for span in spans])
    ends_in_batch = counts.cumsum()
    tokens = int(ends_in_batch[-1])
    index_to_position = starts + counts - ends_in_batch  # what each span adds to its tokens' places in the batch

    host = np.zeros(layout.size, np.int32)
    host[layout.token_count] = tokens
    host[layout.slots][:tokens] = slots.repeat(counts)
    host[layout.rows][:tokens] = rows.repeat(counts)
    host[layout.rows][tokens:] = NO_ROW
    host[layout.positions][:tokens] = np.arange(tokens) + index_to_position.repeat(counts)
    host[layout.tiles][: len(tiles) * TILE_FIELDS] = _flatten(tiles)
    host[layout.blocks][: len(blocks) * BLOCK_FIELDS] = _flatten(blocks)
    return host


def _flatten(records: Iterable[tuple[int, ...]]) -> list[int]:
    return list(chain.from_iterable(records))
