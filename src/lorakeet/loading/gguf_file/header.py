"""A GGUF file's metadata, and where each of its tensors is."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf

from lorakeet.common.errors import first_line

LONGEST_KEPT_LIST = 1024
NATIVE_BYTE_ORDER = "I"


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    offset: int
    size: int


@dataclass(frozen=True)
class Header:
    fields: dict[str, Any]  # without the tokenizer's long lists
    entries: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.fields["general.architecture"])


def read_header(path: Path) -> Header:
    return _read_header(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read_header(path: Path, _modified: int) -> Header:
    """The reader takes seconds, and holds an object for each token, so only the header is kept of it."""
    try:
        reader = gguf.GGUFReader(path)
    except Exception as error:  # A damaged file can raise anything.
        raise ValueError(f"{path.name} is truncated, damaged or not GGUF: {first_line(error)}") from error
    if reader.byte_order != NATIVE_BYTE_ORDER:
        raise ValueError(f"{path.name} has the byte order of another kind of processor")
    fields = {name: field.contents() for name, field in reader.fields.items() if len(field.data) <= LONGEST_KEPT_LIST}
    entries = {}
    for tensor in reader.tensors:
        shape = tuple(int(length) for length in reversed(tensor.shape))  # GGUF lists the innermost axis first.
        entries[tensor.name] = Entry(shape, tensor.tensor_type, tensor.data_offset, tensor.n_bytes)
    return Header(fields, entries)
