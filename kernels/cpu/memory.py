"""Host memory for the native kernels: huge pages for what lasts, and recycled buffers for activations."""

import contextlib
import functools
import math
import mmap
import weakref
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.kernels.cpu.panels import PANEL
from lorakeet.kernels.sizes import ceil_div, next_power_of_two, round_up

SLAB_BYTES = 64 << 20
CACHE_LINE_BYTES = 64
FLOAT_BYTES = 4

Bytes = npt.NDArray[np.uint8]


class Slabs:
    """Lays tensors out one after another, because most weights are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest: Bytes = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a tensor of zeros that starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = _map_zeros(max(size, SLAB_BYTES))
        taken = self._rest[:size]
        self._rest = self._rest[round_up(size, CACHE_LINE_BYTES) :]
        return torch.from_numpy(taken).view(dtype).view(shape)


class Workspace:
    """Float32 matrices whose memory is used again once no tensor refers to it, so it stays in the cache."""

    def __init__(self) -> None:
        self._free_by_size: defaultdict[int, list[Bytes]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        """Returns a matrix of leftover values. The kernels may write to the end of each row's last panel."""
        layout = _lay_out(rows, width)
        free = self._free_by_size[layout.buffer_bytes]
        buffer = free.pop() if free else _map_zeros(layout.buffer_bytes)
        matrix = np.ndarray((rows, width), np.float32, buffer.data, strides=(layout.row_bytes, FLOAT_BYTES))
        weakref.finalize(matrix, free.append, buffer)
        return torch.from_numpy(matrix)


class _Layout(NamedTuple):
    row_bytes: int
    buffer_bytes: int


@functools.lru_cache
def _lay_out(rows: int, width: int) -> _Layout:
    # An odd number of panels puts neighbouring rows in different cache sets.
    odd_panels = ceil_div(width, PANEL) | 1
    row_bytes = odd_panels * PANEL * FLOAT_BYTES
    return _Layout(row_bytes=row_bytes, buffer_bytes=next_power_of_two(rows * row_bytes))


def _map_zeros(size: int) -> Bytes:
    """Returns zeroed memory that costs nothing until it is touched."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages only speed things up.
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)
