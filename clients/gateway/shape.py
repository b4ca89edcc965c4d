"""Measures a JSON body as it arrives, so that one with too much in it is refused before anything is built."""

from itertools import accumulate

from starlette.exceptions import HTTPException

from lorakeet.clients.gateway.errors import BadRequestError

MAX_BODY = 96 << 20  # bytes. It leaves room for the server's default limit on a message, in base64.
MAX_ENTRIES = 1 << 21  # in all arrays and objects together. Most are token ids.
MAX_STRINGS = 1 << 19  # with the keys. It leaves room for a logit bias on every token of a vocabulary.
MAX_CONTAINERS = 1 << 16
MAX_DEPTH = 160
MAX_UNQUOTED = 16 << 20  # bytes. Long numbers are slow to parse.

# About what each takes in memory, beyond its own bytes.
ENTRY_BYTES = 8
STRING_BYTES = 64

WHITE_SPACE = b" \t\r\n"
DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in DEPTH_STEPS)


class Shape:
    """Counts with the methods of `bytes`, which build no values. Whether the JSON is valid is left to the parser."""

    def __init__(self) -> None:
        self._size = 0
        self._unquoted = 0
        self._quotes = 0
        self._commas = 0
        self._brackets = 0
        self._depth = 0
        self._open_escape = b""  # a backslash that ended the last piece

    @property
    def footprint(self) -> int:
        """Estimates the bytes that the body takes once it is parsed."""
        return self._size + ENTRY_BYTES * self._commas + STRING_BYTES * (self._quotes // 2)

    def add(self, piece: bytes) -> None:
        """Counts the body's next bytes, and raises an error if they pass a limit."""
        self._size += len(piece)
        check_size(self._size)

        structure = self._outside_strings(piece).translate(None, delete=WHITE_SPACE)
        self._commas += structure.count(b",")
        _check(self._commas + 1, MAX_ENTRIES, "entries in its arrays and objects")
        self._unquoted += len(structure)
        _check(self._unquoted, MAX_UNQUOTED, "bytes of numbers and punctuation")
        self._add_brackets(structure.translate(None, delete=NOT_BRACKETS))

    def _outside_strings(self, piece: bytes) -> bytes:
        unescaped = (self._open_escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""

        starts_in_string = self._quotes % 2 == 1
        self._quotes += unescaped.count(b'"')
        _check(self._quotes // 2, MAX_STRINGS, "strings and keys")
        runs = unescaped.split(b'"')  # They lie inside and outside strings by turns.
        first_outside = 1 if starts_in_string else 0
        return b"".join(runs[first_outside::2])

    def _add_brackets(self, brackets: bytes) -> None:
        depths = list(accumulate(map(DEPTH_STEPS.__getitem__, brackets), initial=self._depth))
        _check(max(depths), MAX_DEPTH, "levels of nesting")
        self._depth = depths[-1]
        self._brackets += len(brackets)
        _check(self._brackets // 2, MAX_CONTAINERS, "arrays and objects")


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise HTTPException(413, f"the body is past the limit of {MAX_BODY} bytes")


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BadRequestError(None, f"the body is past the limit of {limit} {what}")
