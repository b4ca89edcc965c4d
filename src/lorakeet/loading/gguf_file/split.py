"""A model that is split over several files. The first has the metadata, and each has any number of the tensors."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import gguf

from lorakeet.common.errors import quoted
from lorakeet.loading.gguf_file.header import ALIGNMENT, MAX_TENSORS, Header, read_header, read_header_once
from lorakeet.loading.gguf_names import part_names

NUMBER = "split.no"  # from 0
COUNT = "split.count"
TENSOR_COUNT = "split.tensors.count"


def first_part(path: Path) -> Path:
    """The file that stands for the model to which this one belongs. It may be missing."""
    first = path.with_name(part_names(path.name)[0])
    with suppress(OSError, ValueError):  # Reading the model says what is wrong with a part.
        if first != path and not _is_split(read_header_once(path)):
            return path
    return first


def read_model_header(path: Path) -> Header:
    """The header of a model's first or only file, with the tensors of all its files."""
    if not path.exists():
        raise ValueError(_missing([path]))
    first = read_header(path)
    if not _is_split(first):
        return first

    files = _files(path, first)
    entries = dict(first.entries)
    for number, file in enumerate(files[1:], start=1):
        part = read_header_once(file)
        _check_belongs(part, number, first)
        for name, entry in part.entries.items():
            if name in entries:
                raise ValueError(f"{file.name} has the tensor {quoted(name)}, which an earlier part has too")
            entries[name] = replace(entry, part=number)
        if len(entries) > MAX_TENSORS:
            raise ValueError(f"its parts are past the limit of {MAX_TENSORS} tensors")

    stated = first.fields.get(TENSOR_COUNT)
    if len(entries) != stated:
        raise ValueError(f"its parts have {len(entries)} tensors, but its {TENSOR_COUNT} is {quoted(stated)}")
    return replace(first, files=files, entries=entries)


def _is_split(header: Header) -> bool:
    return header.fields.get(COUNT, 1) not in (0, 1)  # A file that was merged from parts has 0.


def _files(path: Path, first: Header) -> list[Path]:
    files = [path.with_name(name) for name in part_names(path.name)]
    count = first.fields[COUNT]
    if len(files) != count:
        raise ValueError(
            f"{path.name} is a part of a split GGUF whose {COUNT} is {quoted(count)}, and its name does not say so; "
            "parts need names such as NAME-00001-of-00003.gguf"
        )
    _check_number(first, 0)
    missing = [file for file in files if not file.exists()]
    if missing:
        raise ValueError(_missing(missing))
    return files


def _missing(files: list[Path]) -> str:
    message = f"there is no {files[0].name} in {files[0].parent}"
    if len(files) > 1:
        message += f", which lacks {len(files)} of the model's parts"
    return message


def _check_belongs(part: Header, number: int, first: Header) -> None:
    """A later part needs only the fields that number it, and any others must repeat the first part's."""
    name = part.files[0].name
    for field in (COUNT, TENSOR_COUNT, *part.fields):
        value = part.fields.get(field)
        expected = first.fields.get(field)
        if field != NUMBER and value != expected:
            raise ValueError(
                f"{name} belongs to another model: its {quoted(field)} is {quoted(value)}, "
                f"and the first part's is {quoted(expected)}"
            )
    _check_number(part, number)
    # A writer may pad every part as the first one says, so where this one's tensors start is not known.
    if ALIGNMENT not in part and first.fields.get(ALIGNMENT) not in (None, gguf.GGUF_DEFAULT_ALIGNMENT):
        raise ValueError(f"{name} does not repeat the first part's {ALIGNMENT}, so its tensors cannot be found")


def _check_number(part: Header, number: int) -> None:
    stated = part.fields.get(NUMBER)
    if stated != number:
        raise ValueError(f"{part.files[0].name} is another part: its {NUMBER} is {quoted(stated)}, and not {number}")
