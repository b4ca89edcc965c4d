"""An index of a checkpoint's tensors, each of which is read only when it is wanted."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.common.errors import first_line
from lorakeet.kernels.quantized import Quantized

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # as torch names it, or "quantized"
    read: Callable[[], Tensor | Quantized]

    def tensor(self) -> Tensor:
        """Quantized values are widened."""
        value = self.read()
        return value if isinstance(value, Tensor) else value.widen()


Index = dict[str, Stored]


def index_files(paths: list[Path]) -> Iterator[tuple[str, Stored]]:
    for path in paths:
        if not path.exists():
            raise ValueError(f"there is no {path.name} in {path.parent}")
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
        yield from _index_safetensors(path) if path.suffix == ".safetensors" else _index_pickle(path)


def in_half_order(index: Index, head_dim: int) -> Index:
    """Some formats pair neighbouring rows of q and k for RoPE, where these kernels pair the two halves of a head."""

    def permuted(stored: Stored) -> Tensor | Quantized:
        rows, value = torch.arange(stored.shape[0]).view(-1, head_dim // 2, 2).transpose(1, 2).flatten(), stored.read()
        return value[rows] if isinstance(value, Tensor) else value[rows, :]

    ends = tuple(f".{name}_proj.{parameter}" for name in "qk" for parameter in ("weight", "bias"))
    return index | {name: replace(s, read=partial(permuted, s)) for name, s in index.items() if name.endswith(ends)}


def _index_safetensors(path: Path) -> Iterator[tuple[str, Stored]]:
    def read(name: str) -> Tensor:
        # Opened each time, so that the file's pages stay mapped only as long as the tensor lives.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    names = FLOATS | {"F8_E4M3": "float8_e4m3fn", "I8": "int8", "I32": "int32"}
    try:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                part = file.get_slice(name)
                dtype = names.get(part.get_dtype(), part.get_dtype())
                yield name, Stored(tuple(part.get_shape()), dtype, partial(read, name))
    except SafetensorError as error:
        raise ValueError(f"{path.name} is truncated or damaged: {first_line(error)}") from error


def _index_pickle(path: Path) -> Iterator[tuple[str, Stored]]:
    # Mapped anew for each tensor, as above. The format from before torch 1.6 cannot be mapped, and is read whole.
    load = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    try:
        tensors = load()
        described = {name: (tuple(tensor.shape), str(tensor.dtype)) for name, tensor in tensors.items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"{path.name} is damaged, or holds more than tensors: {first_line(error)}") from error
    kept = None if zipfile.is_zipfile(path) else tensors

    def read(name: str) -> Tensor:
        tensor: Tensor = (kept or load())[name]
        return tensor.detach()

    for name, (shape, dtype) in described.items():
        yield name, Stored(shape, dtype.removeprefix("torch."), partial(read, name))
