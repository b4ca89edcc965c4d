"""Parses a caller's message, once its entries have been counted in its bytes.

protobuf parses a message in one step that holds the interpreter's lock, so a thread would not help. A message of
millions of empty entries takes it seconds, and many times the message's size in memory.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.services.validation import DEFAULT_ENTRY_LIMIT, EntryLimit
from lorakeet.scheduler.workers.pace import Pace

FIELDS_PER_TURN = 256  # that are counted for one tenant in one turn of the event loop
BYTES_PER_FIELD = 512  # Parsing this many bytes costs about as much as counting one field.
SHORT_MAP_ENTRY = 32  # bytes. So short an entry can hide nothing, and is not looked into.

# The wire format: https://protobuf.dev/programming-guides/encoding/
VARINT = 0
LENGTH_DELIMITED = 2
FIXED_WIDTHS = {1: 8, 5: 4}  # bytes, by wire type
WIRE_TYPE_BITS = 3
WIRE_TYPE_MASK = 0b111
CONTINUES = 0x80  # the bit that is set in every byte of a varint but its last
VARINT_SHIFTS = range(0, 64, 7)
NOT_NUMBERS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE)


@dataclass(frozen=True, eq=False)
class _Field:
    path: str
    limit: EntryLimit
    holds_numbers: bool = False
    is_map: bool = False
    fields: Mapping[int, "_Field"] | None = None  # by number, if it holds messages


UNKNOWN_FIELD = _Field("a field that this server does not know", DEFAULT_ENTRY_LIMIT)


class Parser:
    """Parses messages of one type. `limits` are by a field's name, and hold for the sum over the whole message."""

    def __init__(self, descriptor: Descriptor, limits: Mapping[str, EntryLimit]) -> None:
        self._message_class = GetMessageClass(descriptor)
        self._name = descriptor.name
        self._fields = _describe_fields(descriptor, limits, prefix="")
        self._pace = Pace(FIELDS_PER_TURN)

    async def parse(self, data: bytes) -> Message:
        try:
            await self._check_entries(data)
            if len(data) > BYTES_PER_FIELD:
                await self._pace.spend(len(data) // BYTES_PER_FIELD)
            return self._message_class.FromString(data)
        except DecodeError as error:
            raise InvalidArgumentError(f"the message is not a valid {self._name}: {error}") from None

    async def _check_entries(self, data: bytes) -> None:
        totals: Counter[_Field] = Counter()
        for position, (field, entries) in enumerate(_walk(data, 0, len(data), self._fields), start=1):
            totals[field] += entries
            if totals[field] > field.limit.entries:
                raise InvalidArgumentError(f"{field.path} has too many entries: {field.limit.describe()}")
            if position % FIELDS_PER_TURN == 0:
                await self._pace.spend(FIELDS_PER_TURN)


def _describe_fields(descriptor: Descriptor, limits: Mapping[str, EntryLimit], prefix: str) -> dict[int, _Field]:
    """Gives a limit even to a field that is not repeated, since the wire format lets any field come many times."""
    fields = {}
    for field in descriptor.fields:
        path = prefix + field.name
        limit = limits.get(field.name, DEFAULT_ENTRY_LIMIT)
        nested = field.message_type
        if nested is None:
            fields[field.number] = _Field(path, limit, holds_numbers=field.type not in NOT_NUMBERS)
        else:
            nested_fields = _describe_fields(nested, limits, prefix=f"{path}.")
            fields[field.number] = _Field(path, limit, is_map=nested.GetOptions().map_entry, fields=nested_fields)
    return fields


def _walk(data: bytes, start: int, end: int, fields: Mapping[int, _Field]) -> Iterator[tuple[_Field, int]]:
    """Yields each field of the message in `data[start:end]`, nested ones too, with the entries that it adds."""
    while start < end:
        tag, start = _read_varint(data, start)
        wire_type = tag & WIRE_TYPE_MASK
        value_start, value_end = _locate_value(data, start, wire_type)
        if value_end > end:
            raise DecodeError("it ends in the middle of a field")
        start = value_end

        field = fields.get(tag >> WIRE_TYPE_BITS, UNKNOWN_FIELD)
        if wire_type != LENGTH_DELIMITED:
            yield field, 1
        elif field.holds_numbers:
            yield field, max(1, _count_varints(data, value_start, value_end))
        else:
            yield field, 1
            is_short_map_entry = field.is_map and value_end - value_start <= SHORT_MAP_ENTRY
            if field.fields is not None and not is_short_map_entry:
                yield from _walk(data, value_start, value_end, field.fields)


def _locate_value(data: bytes, start: int, wire_type: int) -> tuple[int, int]:
    """Returns where a field's value starts and ends, given where its tag ends."""
    if wire_type == LENGTH_DELIMITED:
        length, start = _read_varint(data, start)
        return start, start + length
    if wire_type == VARINT:
        _, end = _read_varint(data, start)
        return start, end
    if wire_type in FIXED_WIDTHS:
        return start, start + FIXED_WIDTHS[wire_type]
    raise DecodeError(f"it has a field of wire type {wire_type}, which proto3 does not use")


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns a varint's value, and where it ends."""
    value = 0
    for shift in VARINT_SHIFTS:
        if start == len(data):
            break
        byte = data[start]
        start += 1
        value |= (byte & ~CONTINUES) << shift
        if byte < CONTINUES:
            return value, start
    raise DecodeError("it has a number without an end")


def _count_varints(data: bytes, start: int, end: int) -> int:
    packed = np.frombuffer(data, np.uint8, count=end - start, offset=start)
    return int(np.count_nonzero(packed < CONTINUES))
