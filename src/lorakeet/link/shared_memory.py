"""Tensors that cross from the scheduler to executors.

On one host they live in one sparse memory file that has no name. It is not bound by the size of /dev/shm, and it
vanishes with the last process that has it open, even after kill -9.
"""

import math
import mmap
import os
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.common.errors import ResourceExhaustedError, StartupError
from lorakeet.common.sizes import exact_size
from lorakeet.link.plan import Handle


class Region(NamedTuple):
    offset: int
    size: int


def footprint(tensors: Sequence[Tensor]) -> int:
    return _round_up(sum(_round_up(tensor.nbytes, 64) for tensor in tensors), mmap.ALLOCATIONGRANULARITY)


class SharedMemory:
    """The scheduler's end. Offsets are never used twice, so nothing fragments."""

    def __init__(self) -> None:
        if not hasattr(os, "memfd_create"):
            raise StartupError("the server needs Linux, for its shared memory")
        self.run = secrets.token_hex(16)
        self._file = os.memfd_create(f"lorakeet-{self.run}")
        self._end = 0
        self._lock = threading.Lock()
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"

    def write(self, tensors: Sequence[Tensor]) -> tuple[Region, list[Handle]]:
        with self._lock:
            region = Region(self._end, footprint(tensors))
            self._end += region.size
        try:
            # Reserving first turns a lack of memory into an error, where a mapping would end in SIGBUS.
            os.posix_fallocate(self._file, *region)
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot reserve {exact_size(region.size)} of shared memory: {error}"
            ) from error
        handles, offset = [], region.offset
        for tensor in tensors:
            handles.append(Handle(offset, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)))
            data, written = tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"", 0
            while written < len(data):
                written += os.pwrite(self._file, data[written:], offset + written)
            offset += _round_up(tensor.nbytes, 64)
        return region, handles

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file, size, offset)

    def free(self, region: Region) -> None:
        with mmap.mmap(self._file, region.size, offset=region.offset) as mapping:
            mapping.madvise(mmap.MADV_REMOVE)


class Memory(ABC):
    """Where an executor finds the tensors that a plan names."""

    def read(self, handle: Handle, pinned: bool = False) -> Tensor:
        tensor = torch.empty(handle.shape, dtype=getattr(torch, handle.dtype), pin_memory=pinned)
        if tensor.numel():
            self.read_into(tensor, handle)
        return tensor

    def read_into(self, tensor: Tensor, handle: Handle, skip: int = 0) -> None:
        """Fills a contiguous host tensor, from `skip` bytes into the handle's."""
        self._fill(tensor.view(-1).view(torch.uint8).numpy().data, handle.offset, skip)

    @abstractmethod
    def _fill(self, data: memoryview, offset: int, skip: int) -> None: ...


class SharedMemoryReader(Memory):
    def __init__(self, file: int) -> None:
        self._file = file

    @classmethod
    def open(cls, path: str, run: str) -> "SharedMemoryReader | None":
        """None on another host, in another container or as another user."""
        try:
            return cls(os.open(path, os.O_RDONLY)) if run in str(Path(path).readlink()) else None
        except OSError:
            return None

    def _fill(self, data: memoryview, offset: int, skip: int) -> None:
        # The kernel's copy is faster than mapping each page for one use.
        done = 0
        while done < len(data):
            if not (count := os.preadv(self._file, [data[done:]], offset + skip + done)):
                raise EOFError("a handle points past the end of shared memory")
            done += count


class ReceivedMemory(Memory):
    """The bytes that came over the link, by their handles' offsets."""

    def __init__(self, tensors: Mapping[int, bytearray]) -> None:
        self._tensors = tensors

    def _fill(self, data: memoryview, offset: int, skip: int) -> None:
        data[:] = memoryview(self._tensors[offset])[skip : skip + len(data)]


def byte_size(handle: Handle) -> int:
    size: int = math.prod(handle.shape) * getattr(torch, handle.dtype).itemsize
    return size


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
