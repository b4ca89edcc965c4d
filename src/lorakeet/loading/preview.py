"""A model as it would be loaded, without its weights' download.

A Hub model is given a hollow copy: its small files, and weight files that have their real headers and sizes, and holes
in place of their tensors. The ordinary readers then check it as they would the model itself.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lorakeet.common.errors import StartupError
from lorakeet.common.scratch import scratch_folder
from lorakeet.loading import hub
from lorakeet.loading.gguf_names import choose
from lorakeet.loading.source import (
    FORMATS,
    SMALL_FILES,
    Source,
    formats_for,
    has_only_gguf,
    is_at_hand,
    weight_files,
    without_gguf,
)
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.gguf_metadata import ROPE_TENSORS

FIRST_GGUF_READ = 1 << 20  # bytes. A GGUF file does not state its header's length.
SAFETENSORS_LENGTH = struct.Struct("<Q")
MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


class Preview(NamedTuple):
    spec: ModelSpec  # Its tensors may be listed, and never read.
    download_bytes: int = 0  # of weights that a server would fetch
    lists_tensors: bool = True  # A pickle has no header that can be fetched alone.


@contextmanager
def preview(model: str, load_format: str, revision: str | None) -> Iterator[Preview]:
    """Raises StartupError if the model is not served, and NotFoundError if the Hub will not tell."""
    if is_at_hand(model, load_format, revision):
        yield Preview(ModelSpec.from_pretrained(model, load_format, revision=revision))
        return

    repository, _, tag = model.partition(":")
    remote = hub.Remote(repository, revision)
    with scratch_folder() as scratch:
        folder = scratch / "model"
        folder.mkdir()
        wants_gguf = tag or load_format == "gguf" or (load_format == "auto" and has_only_gguf(remote.names))
        if wants_gguf:
            source, size = _copy_gguf(remote, tag or None, folder)
        else:
            source, size = _copy_checkpoint(remote, load_format, folder)
        try:
            spec = ModelSpec.from_pretrained(source.path, load_format)
            yield Preview(replace(spec, name=model), size, lists_tensors=source.format != "bin")
        except StartupError as error:
            raise StartupError(str(error).replace(str(source.path), model)) from error


def _copy_checkpoint(remote: hub.Remote, load_format: str, folder: Path) -> tuple[Source, int]:
    for name in remote.matching(SMALL_FILES):
        with remote.open(name) as original:
            _with_parent(folder / name).write_bytes(original.read())

    for candidate in without_gguf(formats_for(load_format)):
        source = Source(candidate, folder)
        names = _weight_names(remote, source)
        if names:
            return source, sum(_copy_weights(remote, name, folder) for name in names)
    raise StartupError(f"cannot load the model {remote.repository}: it has no weights that can be fetched")


def _weight_names(remote: hub.Remote, source: Source) -> list[str]:
    """As a download chooses: the single file, or else the shards that the index names."""
    names = FORMATS[source.format]
    if names.single_file in remote.names:
        return [names.single_file]
    if names.shard_index not in remote.names:
        return []
    try:
        shards = weight_files(source)
    except ValueError as error:
        raise StartupError(f"cannot load the model {remote.repository}: {error}") from error
    return [name for name in remote.names if source.folder / name in shards]


def _copy_weights(remote: hub.Remote, name: str, folder: Path) -> int:
    with _hollow(remote, name, folder) as (original, copy, size):
        if name.endswith(".safetensors") and size >= SAFETENSORS_LENGTH.size:
            (length,) = SAFETENSORS_LENGTH.unpack(original.read(SAFETENSORS_LENGTH.size))
            _copy_range(original, copy, 0, SAFETENSORS_LENGTH.size + min(length, MAX_SAFETENSORS_HEADER))
    return size


def _copy_gguf(remote: hub.Remote, tag: str | None, folder: Path) -> tuple[Source, int]:
    parts = choose(remote.names, tag).parts
    size = sum(_copy_gguf_part(remote, name, folder) for name in parts if name in remote.names)
    first = folder / parts[0]
    return Source("gguf", first.parent, first), size


def _copy_gguf_part(remote: hub.Remote, name: str, folder: Path) -> int:
    """Fetches twice as much each time until the header can be read, and then the few tensors that are options."""
    from lorakeet.loading.gguf_file.header import MAX_HEADER_BYTES, read_header_once  # gguf is slow to import.

    with _hollow(remote, name, folder) as (original, copy, size):
        fetched = 0
        while fetched < min(size, MAX_HEADER_BYTES):
            more = max(fetched, FIRST_GGUF_READ)
            _copy_range(original, copy, fetched, more)
            fetched += more
            with suppress(ValueError):  # If the whole header is damaged, reading the model says how.
                entries = read_header_once(folder / name).entries
                for table in entries.keys() & set(ROPE_TENSORS):
                    _copy_range(original, copy, entries[table].offset, min(entries[table].size, FIRST_GGUF_READ))
                break
    return size


@contextmanager
def _hollow(remote: hub.Remote, name: str, folder: Path) -> Iterator[tuple[BinaryIO, BinaryIO, int]]:
    """Opens a remote file, and a local one of its size that is one hole."""
    size = remote.size(name)
    with remote.open(name) as original, _with_parent(folder / name).open("wb") as copy:
        copy.truncate(size)
        yield original, copy, size


def _copy_range(original: BinaryIO, copy: BinaryIO, offset: int, length: int) -> None:
    original.seek(offset)
    copy.seek(offset)
    copy.write(original.read(length))
    copy.flush()


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
