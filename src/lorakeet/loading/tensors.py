"""An index of a checkpoint's tensors, each of which is read only when it is wanted."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.common.errors import first_line
from lorakeet.kernels.quantized import Code, Quantized

QUANTIZED = "quantized"
LFS_POINTER = b"version https://git-lfs"
SAFETENSORS_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # as torch names it, or QUANTIZED
    read: Callable[[], Tensor | Quantized]
    quantized_bytes: float | None = None  # that each value takes in memory, if it stays quantized there
    is_nf4: bool = False
    compact_bytes: float | None = None  # in place of quantized_bytes, in a back end that keeps scales as a file does

    @property
    def read_dtype(self) -> torch.dtype:
        """The type of what `tensor` returns."""
        if self.dtype == QUANTIZED:
            return torch.float32
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    def tensor(self) -> Tensor:
        """Reads it, and widens any quantized values."""
        value = self.read()
        return value if isinstance(value, Tensor) else value.widen()


Index = dict[str, Stored]


def bytes_per_value(code: Code, group_size: float, has_offsets: bool = False) -> float:
    """What a quantized value takes in memory, with its share of its group's float32 scale and offset."""
    value_bytes = 0.5 if code.is_nibble else 1
    floats_per_group = 2 if has_offsets else 1
    return value_bytes + floats_per_group * torch.float32.itemsize / group_size


def index_files(paths: list[Path]) -> Iterator[tuple[str, Stored]]:
    for path in paths:
        if not path.exists():
            raise ValueError(f"there is no {path.name} in {path.parent}")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ValueError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
        if path.suffix == ".safetensors":
            yield from _index_safetensors(path)
        else:
            yield from _index_pickle(path)


def deinterleaved(stored: Stored, head_dim: int) -> Stored:
    """Some formats order the rows of q and k to rotate neighbours together. The kernels pair the halves of a head."""

    def read() -> Tensor | Quantized:
        rows = torch.arange(stored.shape[0]).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
        value = stored.read()
        return value[rows] if isinstance(value, Tensor) else value[rows, :]

    return replace(stored, read=read)


def _index_safetensors(path: Path) -> Iterator[tuple[str, Stored]]:
    def read(name: str) -> Tensor:
        # Opened each time, so that the file's pages stay mapped only as long as the tensor lives.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    try:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                dtype = SAFETENSORS_DTYPES.get(entry.get_dtype(), entry.get_dtype())
                yield name, Stored(tuple(entry.get_shape()), dtype, partial(read, name))
    except SafetensorError as error:
        raise ValueError(f"{path.name} is truncated or damaged: {first_line(error)}") from error


def _index_pickle(path: Path) -> Iterator[tuple[str, Stored]]:
    # Mapped anew for each tensor, as above. The format from before torch 1.6 cannot be mapped, and is kept whole.
    can_be_mapped = zipfile.is_zipfile(path)

    def load() -> Any:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_be_mapped)

    try:
        tensors = load()
        described = {name: (tuple(tensor.shape), str(tensor.dtype)) for name, tensor in tensors.items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"{path.name} is damaged, or holds more than tensors: {first_line(error)}") from error
    kept = None if can_be_mapped else tensors

    def read(name: str) -> Tensor:
        tensor: Tensor = (kept or load())[name]
        return tensor.detach()

    for name, (shape, dtype) in described.items():
        yield name, Stored(shape, dtype.removeprefix("torch."), partial(read, name))
