"""Several small arrays to the device in one copy. On a GPU, a copy costs the host far more than its bytes do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.kernels.sizes import round_up
from lorakeet.kernels.step import upload

ALIGNMENT = 16  # bytes
DTYPES = {
    np.dtype(np.uint8): torch.uint8,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float32): torch.float32,
}


def upload_together(device: torch.device, *arrays: npt.NDArray[Any]) -> list[Tensor]:
    """Returns each array as a contiguous tensor on `device`, without making the host wait."""
    contiguous = [np.ascontiguousarray(array) for array in arrays]
    if shares_memory(device):
        return [torch.from_numpy(array) for array in contiguous]
    return _copy_at_once(device, contiguous)


def shares_memory(device: torch.device) -> bool:
    return device.type == "cpu"


def _copy_at_once(device: torch.device, arrays: Sequence[npt.NDArray[Any]]) -> list[Tensor]:
    starts = []
    size = 0
    for array in arrays:
        starts.append(size)
        size += round_up(array.nbytes, ALIGNMENT)

    host = np.zeros(size, np.uint8)
    for array, start in zip(arrays, starts, strict=True):
        host[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    uploaded = upload(host, np.uint8, device)

    tensors = []
    for array, start in zip(arrays, starts, strict=True):
        strides = [stride // array.itemsize for stride in array.strides]
        tensors.append(uploaded.view(DTYPES[array.dtype]).as_strided(array.shape, strides, start // array.itemsize))
    return tensors
