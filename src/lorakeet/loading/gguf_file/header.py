"""A GGUF file's metadata, and where each of its tensors is.

The gguf package's reader takes seconds for a vocabulary, and believes every count in the file. This one checks each
count against a limit and against the file's size before it acts on it.
"""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import gguf
from gguf import GGUFValueType as ValueType

from lorakeet.common.errors import quoted

MAX_HEADER_BYTES = 128 << 20
MAX_FIELDS = 4096
MAX_TENSORS = 65536
MAX_LIST_ITEMS = 1 << 22  # in all lists together
MAX_NAME_BYTES = 1024
MAX_AXES = 4
LONGEST_KEPT_LIST = 1024

MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"
VERSIONS = (2, 3)
SWAPPED_VERSIONS = tuple(version << 24 for version in VERSIONS)
STRUCT_CODES: dict[int, str] = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    offset: int
    size: int
    part: int = 0  # which of its header's files it is in


@dataclass(frozen=True)
class LongList:
    """Where a list is that a header does not keep."""

    item_type: int
    length: int
    offset: int


@dataclass(frozen=True)
class Header:
    files: list[Path]  # several for a split model, whose fields are in the first
    fields: dict[str, Any]  # without the tokenizer's long lists
    entries: dict[str, Entry]
    long_lists: dict[str, LongList] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.fields or name in self.long_lists

    @property
    def architecture(self) -> str:
        return str(self.fields["general.architecture"])

    def file_of(self, entry: Entry) -> Path:
        return self.files[entry.part]


def read_header(path: Path) -> Header:
    """Raises ValueError if the file is damaged or past a limit. Every entry lies in the file, and apart from others."""
    status = path.stat()
    return _read_header(path, (status.st_ino, status.st_size, status.st_mtime_ns))


def read_header_once(path: Path) -> Header:
    """As `read_header`, but it leaves the cache to the header with the vocabulary, which is slow to read."""
    with _open(path) as reader:
        _check_version(reader)
        tensor_count = _within(reader.uint64(), MAX_TENSORS, "tensors")
        field_count = _within(reader.uint64(), MAX_FIELDS, "fields")
        values = _read_values(reader, field_count)
        entries = _read_entries(reader, tensor_count, _alignment(values))
        _check_places(entries, reader.file_size)
    fields = {name: value for name, value in values.items() if not isinstance(value, LongList)}
    long_lists = {name: value for name, value in values.items() if isinstance(value, LongList)}
    return Header([path], fields, entries, long_lists)


def read_list(path: Path, name: str, item_type: type | tuple[type, ...]) -> list[Any]:
    """Returns a field that is a list of any length, or an empty list if the file lacks the field."""
    header = read_header(path)
    items = header.fields.get(name, [])
    if name in header.long_lists:
        long_list = header.long_lists[name]
        with _open(path, long_list.offset) as reader:
            items = reader.items(long_list.item_type, long_list.length)
    # A list's items all have one type.
    if not isinstance(items, list) or (items and not isinstance(items[0], item_type)):
        raise ValueError(f"its {name} is not a list of the right type")
    return items


class _Reader:
    """Reads the values of a header in order."""

    def __init__(self, file: BinaryIO) -> None:
        self.position = file.tell()
        self.file_size = os.fstat(file.fileno()).st_size
        self._file = file
        self._items_left = MAX_LIST_ITEMS

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self.file_size:
            raise ValueError("it ends inside its header")
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {MAX_HEADER_BYTES} bytes")
        return self._file.read(size)

    def uint32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def name(self) -> str:
        size = _within(self.uint64(), MAX_NAME_BYTES, "bytes in a name")
        return self.take(size).decode()

    def value(self) -> Any:
        """Reads a field's type and value. A long list is passed over, and stands as a `LongList`."""
        value_type = self.uint32()
        if value_type != ValueType.ARRAY:
            return self.items(value_type, 1)[0]

        item_type = self.uint32()
        length = self.uint64()
        self._items_left -= length
        if self._items_left < 0:
            raise ValueError(f"its lists are past the limit of {MAX_LIST_ITEMS} items in all")
        if length <= LONGEST_KEPT_LIST:
            return self.items(item_type, length)
        long_list = LongList(item_type, length, self.position)
        self._skip(item_type, length)
        return long_list

    def items(self, item_type: int, length: int) -> list[Any]:
        if item_type == ValueType.STRING:
            return [self.take(self.uint64()).decode() for _ in range(length)]
        layout = _layout(item_type, length)
        return list(layout.unpack(self.take(layout.size)))

    def _skip(self, item_type: int, length: int) -> None:
        if item_type != ValueType.STRING:
            self.take(_layout(item_type, length).size)
            return
        for _ in range(length):
            self.take(self.uint64())


@contextmanager
def _open(path: Path, offset: int = 0) -> Iterator[_Reader]:
    with path.open("rb") as file:
        file.seek(offset)
        try:
            yield _Reader(file)
        except ValueError as error:
            raise ValueError(f"{path.name} is truncated, damaged or not GGUF: {error}") from error


@lru_cache(maxsize=1)
def _read_header(path: Path, _identity: tuple[int, ...]) -> Header:
    return read_header_once(path)


def _check_version(reader: _Reader) -> None:
    if reader.take(len(MAGIC)) != MAGIC:
        raise ValueError(f"it does not start with {MAGIC.decode()}")
    version = reader.uint32()
    if version in SWAPPED_VERSIONS:
        raise ValueError("it has the byte order of another kind of processor")
    if version not in VERSIONS:
        raise ValueError(f"its version is {version}; supported: {list(VERSIONS)}")


def _read_values(reader: _Reader, count: int) -> dict[str, Any]:
    values = {}
    for _ in range(count):
        name = reader.name()
        if name in values:
            raise ValueError(f"it has the field {quoted(name)} twice")
        values[name] = reader.value()
    return values


def _alignment(values: dict[str, Any]) -> int:
    alignment = values.get(ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"its {ALIGNMENT} is not a power of two")
    return alignment


def _read_entries(reader: _Reader, count: int, alignment: int) -> dict[str, Entry]:
    entries = {}
    for _ in range(count):
        name = reader.name()
        if name in entries:
            raise ValueError(f"it has the tensor {quoted(name)} twice")
        entries[name] = _read_entry(reader, name)
    # The file counts offsets from the first aligned byte after the header.
    padding = -reader.position % alignment
    data_start = reader.position + padding
    return {name: replace(entry, offset=data_start + entry.offset) for name, entry in entries.items()}


def _read_entry(reader: _Reader, name: str) -> Entry:
    axes = _within(reader.uint32(), MAX_AXES, "axes in a tensor")
    shape = tuple(reversed(reader.items(ValueType.UINT64, axes)))  # GGUF lists the innermost axis first.
    type_number = reader.uint32()
    offset = reader.uint64()
    if type_number not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"its tensor {quoted(name)} has the unknown type {type_number}")
    if not shape or 0 in shape:
        raise ValueError(f"its tensor {quoted(name)} is empty")

    stored_type = gguf.GGMLQuantizationType(type_number)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    if shape[-1] % block_values:
        raise ValueError(f"the rows of its tensor {quoted(name)} are not whole blocks of {stored_type.name}")
    return Entry(shape, stored_type, offset, size=math.prod(shape) // block_values * block_bytes)


def _check_places(entries: dict[str, Entry], file_size: int) -> None:
    """Tensors that shared bytes would let a small file fill any amount of memory."""
    previous_end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.offset < previous_end:
            raise ValueError(f"its tensor {quoted(name)} overlaps another")
        previous_end = entry.offset + entry.size
        if previous_end > file_size:
            raise ValueError(f"it ends before its tensor {quoted(name)} does")


def _layout(item_type: int, length: int) -> struct.Struct:
    if item_type == ValueType.ARRAY:
        raise ValueError("it has a list of lists")
    if item_type not in STRUCT_CODES:
        raise ValueError(f"it has a value of the unknown type {item_type}")
    return struct.Struct(f"<{length}{STRUCT_CODES[item_type]}")


def _within(count: int, limit: int, things: str) -> int:
    if count > limit:
        raise ValueError(f"it has {count} {things}, past the limit of {limit}")
    return count
