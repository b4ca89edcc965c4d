"""Host memory for the native kernels: huge pages for what lasts, and recycled buffers for activations."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

SLAB_BYTES = 64 << 20
Bytes = npt.NDArray[np.uint8]


def _map(size: int) -> Bytes:
    """Zeroed memory that costs nothing until it is touched."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages only speed things up.
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


class Slabs:
    """Lays tensors out one after another, because most weights are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest: Bytes = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = _map(max(size, SLAB_BYTES))
        taken, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return torch.from_numpy(taken).view(dtype).view(shape)


class Workspace:
    """Float32 matrices whose memory is used again once no tensor refers to it, so it stays in the cache."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Bytes]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        # Rows hold whole panels, and an odd number of them, so that neighbours fall in different cache sets.
        stride = (-(-width // 16) | 1) * 16
        size = 1 << (4 * rows * stride - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else _map(size)
        view = np.ndarray((rows, width), np.float32, buffer.data, strides=(4 * stride, 4))
        weakref.finalize(view, free.append, buffer)
        return torch.from_numpy(view)
