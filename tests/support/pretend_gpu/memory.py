"""Where a tensor pretends to be. The mark is on its storage, so its views share it."""

import math
import mmap
import weakref
from contextlib import contextmanager
from enum import Enum

import torch

from tests.support.pretend_gpu.state import MisuseError, installed

POISON_BYTE = 0xA5  # Integers that are made of it are negative, and far from any index.
LARGE_BYTES = 1 << 18
SCALARS = {int, float, bool, slice, type(None)}
SEQUENCES = (list, tuple)


class Place(Enum):
    HOST = "host"
    PINNED = "pinned"
    DEVICE = "device"


@contextmanager
def plainly():
    """Lets torch work on the CPU tensors as what they are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", Place.HOST)


def on_device(tensor):
    return place_of(tensor) is Place.DEVICE


def mark(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


def poison(tensor):
    if tensor.is_floating_point():
        tensor.fill_(math.nan)
    elif tensor.dtype == torch.bool:
        tensor.fill_(True)
    else:
        pattern = bytes([POISON_BYTE]) * tensor.itemsize
        tensor.fill_(int.from_bytes(pattern, signed=tensor.dtype.is_signed))


def spoil(tensor):
    """Poisons memory on the device, unless kernels do not run and so nothing would replace the poison."""
    if not installed().counting:
        poison(tensor)


def untouched_zeros(shape, dtype):
    """Large ones take neither memory nor time until they are written."""
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE_BYTES:
        return torch.zeros(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.empty(0, dtype=dtype).set_(torch.frombuffer(pages, dtype=dtype).untyped_storage(), 0, shape)


def tensors_in(value):
    tensors = []
    pending = [value]
    for item in pending:
        if type(item) in SCALARS:
            continue
        if isinstance(item, SEQUENCES):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, torch.Tensor):
            tensors.append(item)
    return tensors


def map_tensors(function, value):
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if type(value) in SEQUENCES:
        return type(value)(map_tensors(function, item) for item in value)
    return value


class Addresses:
    """Memory that is known by its address alone, as a graph or a stream knows it. Nothing here keeps it alive."""

    def __init__(self, complaint):
        self._complaint = complaint
        self._storages = {}

    def alias(self, tensor):
        """Returns a tensor at the same address, which may be used only after `check`."""
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if not tensor.numel():
            return tensor
        description = f"{tensor.dtype} {list(tensor.shape)}"
        self._storages.setdefault((id(storage), address), (weakref.ref(storage), description))
        bare = torch._C._construct_storage_from_data_pointer(address, storage.device, storage.nbytes())
        bare.place = place_of(tensor)
        return torch.empty(0, dtype=tensor.dtype).set_(bare, tensor.storage_offset(), tensor.shape, tensor.stride())

    def check(self):
        """Returns the storages, if all are still where they were."""
        storages = []
        for (_, address), (reference, description) in self._storages.items():
            storage = reference()
            if storage is None or storage.data_ptr() != address:
                raise MisuseError(f"{self._complaint}: {description}")
            storages.append(storage)
        return storages
