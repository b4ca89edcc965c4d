"""Tensors that cross from the scheduler to executors.

On one host they live in one sparse memory file that has no name. It is not bound by the size of /dev/shm, and it
vanishes with the last process that has it open, even after kill -9.
"""

import ctypes
import math
import mmap
import os
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.common.errors import ResourceExhaustedError, StartupError
from lorakeet.common.sizes import exact_size
from lorakeet.link.plan import Handle

TENSOR_ALIGNMENT = 64  # bytes
MFD_CLOEXEC = 1


class Region(NamedTuple):
    """A range of bytes in shared memory, which is written and freed as one."""

    offset: int
    size: int


def footprint(tensors: Sequence[Tensor]) -> int:
    """Returns the size of the region that would hold these tensors."""
    total = sum(_round_up(tensor.nbytes, TENSOR_ALIGNMENT) for tensor in tensors)
    return _round_up(total, mmap.ALLOCATIONGRANULARITY)


def dtype_of(handle: Handle) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, handle.dtype)
    return dtype


def byte_size(handle: Handle) -> int:
    return math.prod(handle.shape) * dtype_of(handle).itemsize


def create_memory_file(name: str) -> int:
    """Does as `os.memfd_create`, which is missing from a Python that was built for an old glibc, as conda's is."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


class SharedMemory:
    """The scheduler's end, which writes. Offsets are never used twice, so nothing fragments."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise StartupError("the server needs Linux, for its shared memory")
        self.run = secrets.token_hex(16)  # It tells this start of the scheduler from any other.
        self._file = create_memory_file(f"lorakeet-{self.run}")
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self._end = 0
        self._lock = threading.Lock()

    def write(self, tensors: Sequence[Tensor]) -> tuple[Region, list[Handle]]:
        """Copies tensors into a new region, and returns it with a handle for each. Any thread may call this."""
        region = self._reserve(footprint(tensors))
        handles = []
        offset = region.offset
        for tensor in tensors:
            if tensor.numel():
                self._write_all(_bytes_of(tensor.flatten()), offset)
            dtype_name = str(tensor.dtype).removeprefix("torch.")
            handles.append(Handle(offset, dtype_name, tuple(tensor.shape)))
            offset += _round_up(tensor.nbytes, TENSOR_ALIGNMENT)
        return region, handles

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file, size, offset)

    def free(self, region: Region) -> None:
        """Gives a region's memory back to the system, which leaves a hole in the file."""
        with mmap.mmap(self._file, region.size, offset=region.offset) as mapping:
            mapping.madvise(mmap.MADV_REMOVE)

    def _reserve(self, size: int) -> Region:
        with self._lock:
            region = Region(self._end, size)
            self._end += size
        try:
            # Reserving first turns a lack of memory into an error, where a mapping would end in SIGBUS.
            os.posix_fallocate(self._file, region.offset, size)
        except OSError as error:
            raise ResourceExhaustedError(f"cannot reserve {exact_size(size)} of shared memory: {error}") from error
        return region

    def _write_all(self, data: memoryview, offset: int) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._file, data[written:], offset + written)


class Memory(ABC):
    """Where an executor finds the tensors that a plan names."""

    def read(self, handle: Handle, pinned: bool = False) -> Tensor:
        """Returns a copy of a handle's tensor, on the host."""
        tensor = torch.empty(handle.shape, dtype=dtype_of(handle), pin_memory=pinned)
        if tensor.numel():
            self.read_into(tensor, handle)
        return tensor

    def read_into(self, tensor: Tensor, handle: Handle, skip: int = 0) -> None:
        """Fills a contiguous host tensor from a handle's tensor, leaving out the first `skip` bytes of that."""
        self._fill(_bytes_of(tensor), handle.offset, skip)

    @abstractmethod
    def _fill(self, data: memoryview, offset: int, skip: int) -> None:
        """Fills `data` from the tensor whose handle has this offset, leaving out its first `skip` bytes."""


class SharedMemoryReader(Memory):
    """The executor's end of the scheduler's memory file."""

    def __init__(self, file: int) -> None:
        self._file = file

    @classmethod
    def open(cls, path: str, run: str) -> "SharedMemoryReader | None":
        """Opens the file, or returns None if the scheduler is on another host, in another container or another user."""
        try:
            file_name = str(Path(path).readlink())
            if run not in file_name:  # On this host, the scheduler's pid belongs to some other process.
                return None
            return cls(os.open(path, os.O_RDONLY))
        except OSError:
            return None

    def _fill(self, data: memoryview, offset: int, skip: int) -> None:
        # The kernel's copy is faster than mapping each page for one use.
        filled = 0
        while filled < len(data):
            count = os.preadv(self._file, [data[filled:]], offset + skip + filled)
            if count == 0:
                raise EOFError("a handle points past the end of shared memory")
            filled += count


class ReceivedMemory(Memory):
    """The tensors that came over the link, by their handles' offsets, for an executor that shares no memory."""

    def __init__(self, tensors: Mapping[int, bytearray]) -> None:
        self._tensors = tensors

    def _fill(self, data: memoryview, offset: int, skip: int) -> None:
        # NumPy lets other threads run while it copies.
        received = np.frombuffer(self._tensors[offset], np.uint8, count=len(data), offset=skip)
        np.copyto(np.frombuffer(data, np.uint8), received)


class ArrivingTensors:
    """Tensors that come over the link in pieces. One thread adds those, while another waits for whole tensors."""

    def __init__(self) -> None:
        self._tensors: dict[int, bytearray] = {}  # by their handles' offsets
        self._grown = threading.Condition()

    def add(self, offset: int, piece: bytes) -> None:
        with self._grown:
            self._tensors.setdefault(offset, bytearray()).extend(piece)
            self._grown.notify()

    def take(self, handles: Iterable[Handle]) -> ReceivedMemory:
        """Waits until these tensors are whole, and hands them over."""
        # An empty tensor has no pieces, and shares its offset with the next.
        sizes = {handle.offset: byte_size(handle) for handle in handles if byte_size(handle)}

        def are_whole() -> bool:
            return all(len(self._tensors.get(offset, b"")) == size for offset, size in sizes.items())

        with self._grown:
            self._grown.wait_for(are_whole)
            return ReceivedMemory({offset: self._tensors.pop(offset) for offset in sizes})


def _bytes_of(tensor: Tensor) -> memoryview:
    """Returns a view of a contiguous host tensor's bytes."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def _round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit
