"""Tensors that cross from the scheduler to executors on the same host.

They live in one sparse memory file that has no name. It is not bound by the size of /dev/shm, and it
vanishes with the last process that has it open, even after kill -9.
"""

import math
import mmap
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.errors import ResourceExhaustedError, StartupError
from lorakeet.plan import Handle
from lorakeet.sizes import exact_size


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
        self._file = os.memfd_create("lorakeet")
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

    def free(self, region: Region) -> None:
        with mmap.mmap(self._file, region.size, offset=region.offset) as mapping:
            mapping.madvise(mmap.MADV_REMOVE)


class SharedMemoryReader:
    def __init__(self, path: str) -> None:
        try:
            self._file = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise StartupError(
                f"cannot open the scheduler's shared memory ({error}); run both on one host, as one user"
            ) from error

    def read(self, handle: Handle, pinned: bool = False) -> Tensor:
        tensor = torch.empty(handle.shape, dtype=getattr(torch, handle.dtype), pin_memory=pinned)
        if math.prod(handle.shape):
            self.read_into(tensor, handle.offset)
        return tensor

    def read_into(self, tensor: Tensor, offset: int) -> None:
        """Fills a contiguous host tensor. The kernel's copy is faster than mapping each page for one use."""
        data, done = tensor.view(-1).view(torch.uint8).numpy().data, 0
        while done < len(data):
            if not (count := os.preadv(self._file, [data[done:]], offset + done)):
                raise EOFError("a handle points past the end of shared memory")
            done += count


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
