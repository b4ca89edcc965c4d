"""The work of a step, row by row. A busy step has hundreds of chunks, so neither process makes an object for each."""

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple, Self, overload

import numpy as np
import numpy.typing as npt


class Chunk(NamedTuple):
    """Runs `count` tokens of a row from position `start`."""

    slot: int  # the adapter, or 0 for none
    row: int
    start: int
    count: int  # type: ignore[assignment]  # It hides tuple.count, which nothing needs.
    scored: int  # how many of the first tokens score the prompt token that follows them
    samples: int  # how many of the last tokens sample the next: more than 1 if they end with a draft


FIELDS = len(Chunk._fields)
PACKING = struct.Struct(f"<{FIELDS}i")


class ChunkColumns(NamedTuple):
    """An array for each field of Chunk."""

    slots: npt.NDArray[np.int64]
    rows: npt.NDArray[np.int64]
    starts: npt.NDArray[np.int64]
    counts: npt.NDArray[np.int64]
    scored: npt.NDArray[np.int64]
    samples: npt.NDArray[np.int64]


class PackedChunks(Sequence[Chunk]):
    """Chunks in the form in which they travel."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def of(cls, chunks: Sequence[tuple[int, ...]]) -> Self:
        if isinstance(chunks, cls):
            return chunks
        return cls(struct.pack(f"<{FIELDS * len(chunks)}i", *chain.from_iterable(chunks)))

    @cached_property
    def columns(self) -> ChunkColumns:
        table = np.frombuffer(self.data, "<i4").reshape(-1, FIELDS)
        return ChunkColumns(*table.T.astype(np.int64, order="C"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"PackedChunks.of({list(self)})"

    def __len__(self) -> int:
        return len(self.data) // PACKING.size

    def __iter__(self) -> Iterator[Chunk]:
        make_chunk = partial(tuple.__new__, Chunk)  # Chunk's own constructors run in Python.
        return map(make_chunk, PACKING.iter_unpack(self.data))

    @overload
    def __getitem__(self, index: int) -> Chunk: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Chunk]: ...
    def __getitem__(self, index: int | slice) -> Chunk | Sequence[Chunk]:
        if isinstance(index, slice):
            return list(self)[index]
        offsets = range(0, len(self.data), PACKING.size)
        return Chunk(*PACKING.unpack_from(self.data, offsets[index]))

    def followed_by(self, chunks: Sequence[Chunk]) -> "PackedChunks":
        if not chunks:
            return self
        return PackedChunks(self.data + PackedChunks.of(chunks).data)


def split_by_chunk(tokens: list[int], samples: list[int]) -> list[list[int]]:
    """Cuts a step's sampled tokens into a list for each chunk, given how many each has."""
    if samples.count(1) == len(samples):  # as in most steps
        return [[token] for token in tokens]
    rest = iter(tokens)
    return [list(islice(rest, count)) for count in samples]
