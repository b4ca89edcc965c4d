"""One step's metadata. It is written once, to fixed addresses, so that a captured forward pass can be replayed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.kernels import attention_work
from lorakeet.kernels.attention_work import ITEM_FIELDS, JOIN_FIELDS, AttentionWork, Room
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.records import Integers, Records, empty_records, flat, spread
from lorakeet.kernels.sizes import round_up

PAGE_TOKENS = 16
TILE_TOKENS = 16
NO_ROW = -1  # the row of a padding token
ALIGNMENT = 4  # int32 values. Triton compiles another variant of a kernel for an array that is not on 16 bytes.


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
class SpanTable:
    """A step's spans, with an array for each field."""

    slots: Integers
    rows: Integers
    starts: Integers
    counts: Integers

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        values = [(span.slot, span.row, span.start, span.count) for span in spans]
        return cls(*np.array(values, np.intp).T)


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
    splits_keys: bool = False  # whether attention needs work items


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
    work: AttentionWork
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


def make_segments(pool: PagedPool, slots: Sequence[int] | Integers, rank: int, dense: bool = True) -> Segments:
    """Returns segments for a call that is never captured, such as the head's. `slots` has one entry for each token."""
    token_slots = np.asarray(slots, np.int32)
    tiles = _cut_tiles(token_slots)
    layout = _SegmentsLayout(len(token_slots), tile_room=len(tiles))
    host = np.zeros(layout.size, np.int32)
    layout.write_segments(host, token_slots, tiles)
    device = pool.storage.device
    buffer = staged(host, device).to(device, non_blocking=True)
    return layout.view_segments(buffer, pool, rank if len(tiles) else 0, dense)


def move_back(step: Step, by: Tensor) -> None:
    """Moves a step's first tokens `by` positions back, for distances that only the device knows.

    Each of the step's spans must have one token, and no guesses.
    """
    step.positions[: len(by)].sub_(by)
    blocks = step.blocks[: len(by)]
    blocks[:, QueryBlock._fields.index("position")].sub_(by)
    blocks[:, QueryBlock._fields.index("length")].sub_(by)


class _SegmentsLayout:
    """Where each array of some segments lies in one flat buffer."""

    def __init__(self, tokens: int, tile_room: int) -> None:
        self.size = 0
        self.token_count = self._append(1)
        self.slots = self._append(tokens)
        self.tiles = self._append(tile_room * TILE_FIELDS)

    def write_segments(self, host: Integers, slots: Integers, tiles: Records) -> None:
        host[self.token_count] = len(slots)
        _write(host[self.slots], slots)
        _write(host[self.tiles], flat(tiles))

    def view_segments(
        self, buffer: Tensor, pool: PagedPool, rank: int, dense: bool, tile_count: int | None = None
    ) -> Segments:
        return Segments(
            pool=pool,
            rank=rank,
            dense=dense,
            token_count=buffer[self.token_count],
            slots=buffer[self.slots],
            tiles=_table(buffer, self.tiles, TILE_FIELDS, tile_count),
        )

    def _append(self, length: int) -> slice:
        start = self.size
        self.size += round_up(length, ALIGNMENT)
        return slice(start, start + length)


class _Layout(_SegmentsLayout):
    """Where each array of a step lies. It has room for the records of any step of its shape that the rows can hold."""

    def __init__(self, shape: StepShape, rows: int, context: int) -> None:
        tokens = shape.tokens
        spans = min(tokens, rows)
        blocks = _most_cuts(tokens, spans, shape.query_block)
        work = Room(items=0, joins=0)
        if shape.splits_keys:
            work = attention_work.room_for(tokens, blocks, shape.query_block, context)

        super().__init__(tokens, tile_room=_most_cuts(tokens, spans, TILE_TOKENS))
        self.rows = self._append(tokens)
        self.positions = self._append(tokens)
        self.blocks = self._append(blocks * BLOCK_FIELDS)
        self.spans = self._append(spans * SPAN_FIELDS)
        self.items = self._append(work.items * ITEM_FIELDS)
        self.joins = self._append(work.joins * JOIN_FIELDS)
        self.join_count = self._append(1)


class _Counts(NamedTuple):
    """How many records of each kind the kernels see. None stands for all the room."""

    tiles: int | None = None
    blocks: int | None = None
    spans: int | None = None
    items: int | None = None


class StepBuffers:
    """The device memory that holds one step at a time. A step has at most one span for each row of `page_table`."""

    def __init__(self, pool: PagedPool, page_table: Tensor, max_tokens: int, rope_widths: Sequence[int]) -> None:
        device = page_table.device
        self._pool = pool
        self._page_table = page_table
        self._rows = len(page_table)
        self._context = page_table.shape[1] * PAGE_TOKENS
        self._ropes = [torch.zeros(max_tokens, width, device=device) for width in rope_widths]
        # Blocks of one token are the most numerous, but longer ones may need a join for every token.
        shape = StepShape(max_tokens, query_block=1, rank=0, dense=False, replayable=True, splits_keys=True)
        size = _Layout(shape, self._rows, self._context).size + max_tokens * JOIN_FIELDS
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._replayable: dict[StepShape, tuple[_Layout, Step]] = {}

    def prepare(self, spans: SpanTable | Sequence[Span], shape: StepShape, guesses: Sequence[Guesses] = ()) -> Step:
        """Overwrites the buffers with this step, in one copy. A recurrent model gives `guesses` for every span."""
        if not isinstance(spans, SpanTable):
            spans = SpanTable.of(spans)
        if not shape.replayable:
            layout = _Layout(shape, self._rows, self._context)
            counts = self._upload(layout, spans, shape, guesses)
            return self._view(shape, layout, counts)

        if shape not in self._replayable:
            # A capture serves every step of its shape, so it sees all the room for records.
            layout = _Layout(shape, self._rows, self._context)
            self._replayable[shape] = layout, self._view(shape, layout, _Counts())
        layout, step = self._replayable[shape]
        self._upload(layout, spans, shape, guesses)
        return step

    def _upload(self, layout: _Layout, spans: SpanTable, shape: StepShape, guesses: Sequence[Guesses]) -> _Counts:
        host = np.zeros(layout.size, np.int32)
        counts = _write_step(host, layout, spans, shape, guesses)
        self._buffer[: layout.size].copy_(staged(host, self._buffer.device), non_blocking=True)
        return counts

    def _view(self, shape: StepShape, layout: _Layout, counts: _Counts) -> Step:
        buffer = self._buffer
        work = AttentionWork(
            items=_table(buffer, layout.items, ITEM_FIELDS, counts.items),
            joins=buffer[layout.joins].view(-1, JOIN_FIELDS),
            join_count=buffer[layout.join_count],
        )
        return Step(
            shape=shape,
            segments=layout.view_segments(buffer, self._pool, shape.rank, shape.dense, counts.tiles),
            rows=buffer[layout.rows],
            positions=buffer[layout.positions],
            blocks=_table(buffer, layout.blocks, BLOCK_FIELDS, counts.blocks),
            work=work,
            spans=_table(buffer, layout.spans, SPAN_FIELDS, counts.spans),
            page_table=self._page_table,
            ropes=tuple(rope[: shape.tokens] for rope in self._ropes),
        )


def _write_step(
    host: Integers, layout: _Layout, spans: SpanTable, shape: StepShape, guesses: Sequence[Guesses]
) -> _Counts:
    owners, indices = spread(spans.counts)  # each token's span, and its index there

    slots = spans.slots[owners]
    tiles = _cut_tiles(slots)
    layout.write_segments(host, slots, tiles)

    rows = spans.rows[owners]
    positions = spans.starts[owners] + indices
    host[layout.rows] = NO_ROW
    _write(host[layout.rows], rows)
    _write(host[layout.positions], positions)

    firsts = (indices % shape.query_block == 0).nonzero()[0]
    first_positions = positions[firsts]
    lengths = (spans.starts + spans.counts)[owners[firsts]]
    blocks = empty_records(len(firsts), QueryBlock._fields)
    blocks["first"] = firsts
    blocks["tokens"] = np.minimum(lengths - first_positions, shape.query_block)
    blocks["row"] = rows[firsts]
    blocks["position"] = first_positions
    blocks["length"] = lengths
    _write(host[layout.blocks], flat(blocks))

    if guesses:
        _write(host[layout.spans], flat(_row_spans(spans.rows, spans.starts, spans.counts, guesses)))
    item_count = 0
    if shape.splits_keys:
        item_count = _write_work(host, layout, blocks)
    return _Counts(tiles=len(tiles), blocks=len(blocks), spans=len(guesses), items=item_count)


def _write_work(host: Integers, layout: _Layout, blocks: Records) -> int:
    """Returns the number of work items."""
    items, joins = attention_work.plan(blocks)
    _write(host[layout.items], flat(items))
    _write(host[layout.joins], flat(joins))
    host[layout.join_count] = len(joins)
    return len(items)


def _cut_tiles(slots: Integers) -> Records:
    """Returns the TokenTiles of a flat batch whose tokens have `slots`."""
    if not np.count_nonzero(slots):
        return empty_records(0, TokenTile._fields)
    changes = (slots[1:] != slots[:-1]).nonzero()[0] + 1
    run_bounds = np.concatenate(([0], changes, [len(slots)]))
    runs, indices = spread(run_bounds[1:] - run_bounds[:-1])
    firsts = np.logical_and(indices % TILE_TOKENS == 0, slots).nonzero()[0]
    tiles = empty_records(len(firsts), TokenTile._fields)
    tiles["first"] = firsts
    tiles["tokens"] = np.minimum(run_bounds[1:][runs[firsts]] - firsts, TILE_TOKENS)
    tiles["slot"] = slots[firsts]
    return tiles


def _row_spans(rows: Integers, starts: Integers, counts: Integers, guesses: Sequence[Guesses]) -> Records:
    if len(guesses) != len(rows):
        raise ValueError(f"A step of {len(rows)} spans has guesses for {len(guesses)}.")
    spans = empty_records(len(rows), RowSpan._fields)
    spans["first"] = counts.cumsum() - counts
    spans["tokens"] = counts
    spans["row"] = rows
    spans["position"] = starts
    spans["accepted"] = [guessed.accepted for guessed in guesses]
    spans["drafted"] = [guessed.drafted for guessed in guesses]
    return spans


def _most_cuts(tokens: int, spans: int, size: int) -> int:
    """Returns the most stretches of up to `size` tokens that `spans` spans can make. Each may end with a lone token."""
    return spans + (tokens - spans) // size


def _write(room: Integers, values: Integers) -> None:
    if len(values) > len(room):
        raise ValueError("A step has more tokens than its shape, or does not fit its page table.")
    room[: len(values)] = values


def _table(buffer: Tensor, room: slice, fields: int, count: int | None) -> Tensor:
    """Returns the first `count` records in `room`, or all of them."""
    if count is not None:
        room = slice(room.start, room.start + count * fields)
    return buffer[room].view(-1, fields)
