"""Receives the stream of an UploadAdapter call into a folder."""

import asyncio
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path
from typing import Self

from lorakeet.common.adapter_files import POOLING_CONFIG, select_files
from lorakeet.common.errors import InvalidArgumentError, ResourceExhaustedError, quoted
from lorakeet.common.sizes import exact_size
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.cancellation import uninterrupted
from lorakeet.scheduler.adapters.ledger.interface import LoadOptions

MAX_FILES = 256

Messages = AsyncIterator[pb.UploadAdapterRequest]


class Upload:
    """One upload. Its first message declares the adapter's name and its files' sizes, and any message may hold a chunk.

    The adapter's files are stored under names of our own. Other files, such as a README, are counted and dropped.
    """

    def __init__(self, first: pb.UploadAdapterRequest, rest: Messages) -> None:
        self.name = first.name
        self.options = LoadOptions(pinned=first.pinned, hold=first.hold, note=first.note)
        self._first = first
        self._rest = rest
        self._declared_sizes = first.file_sizes

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """The name to store each kept file under, by its declared name."""
        return {declared: stored for stored, declared in select_files(set(self._declared_sizes)).items()}

    @classmethod
    async def begin(cls, messages: Messages) -> Self:
        """Waits for the first message."""
        messages = aiter(messages)
        first = await anext(messages, None)
        if first is None:
            raise InvalidArgumentError("the upload has no messages")
        return cls(first, messages)

    @property
    def kept_size(self) -> int:
        """The bytes that will be written to the folder."""
        return sum(size for file, size in self._declared_sizes.items() if file in self._stored_names)

    def check_declared_files(self, max_size: int) -> None:
        if not 1 <= len(self._declared_sizes) <= MAX_FILES:
            raise InvalidArgumentError(f"the first message's file_sizes must list from 1 to {MAX_FILES} files")
        for file in self._declared_sizes:
            if not _is_bare_file_name(file) and file != POOLING_CONFIG:
                raise InvalidArgumentError(f"{quoted(file)} is not a bare file name, such as adapter_config.json")
        total_size = sum(self._declared_sizes.values())
        if total_size > max_size:
            raise ResourceExhaustedError(
                f"the upload has {exact_size(total_size)}, past the --max-upload of {exact_size(max_size)}"
            )

    async def receive_into(self, folder: Path) -> None:
        """Reads the stream to its end, and checks that every file has exactly its declared size."""
        received_sizes = dict.fromkeys(self._declared_sizes, 0)
        message: pb.UploadAdapterRequest | None = self._first
        while message is not None:
            if message.file or message.chunk:
                self._count_chunk(message, received_sizes)
                if message.file in self._stored_names:
                    path = folder / self._stored_names[message.file]
                    await uninterrupted(asyncio.to_thread(_append, path, message.chunk))
            message = await anext(self._rest, None)

        for file, size in self._declared_sizes.items():
            if received_sizes[file] != size:
                raise InvalidArgumentError(
                    f"the upload ended after {received_sizes[file]} of the {size} bytes of {quoted(file)}"
                )

    def _count_chunk(self, message: pb.UploadAdapterRequest, received_sizes: dict[str, int]) -> None:
        file = message.file
        if file not in self._declared_sizes:
            raise InvalidArgumentError(f"the file {quoted(file)} is not in the first message's file_sizes")
        received_sizes[file] += len(message.chunk)
        declared_size = self._declared_sizes[file]
        if received_sizes[file] > declared_size:
            raise InvalidArgumentError(f"{quoted(file)} has more than the {declared_size} bytes in file_sizes")


def _is_bare_file_name(name: str) -> bool:
    if name in ("", ".", ".."):
        return False
    return name.isprintable() and "/" not in name and "\\" not in name


def _append(path: Path, chunk: bytes) -> None:
    with path.open("ab") as file:
        file.write(chunk)
