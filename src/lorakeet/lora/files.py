"""The files of an adapter's folder: finding them, and reading them without running any code in them."""

import codecs
import json
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lorakeet.common.adapter_files import (
    CONFIG,
    CONSOLIDATED_CONFIG,
    CONSOLIDATED_WEIGHTS,
    GGUF,
    WEIGHTS,
    list_names,
    select_files,
)
from lorakeet.common.errors import AdapterError, LorakeetError, UnsupportedAdapterError, first_line, quoted
from lorakeet.common.extras import require_extra
from lorakeet.common.text_files import decode_text
from lorakeet.loading.tensors import LFS_POINTER

MAX_TEXT_BYTES = 64 << 20
MAX_PICKLE_INFLATION = 4

Files = dict[str, Path]


def find_files(folder: Path) -> Files:
    """The files that affect the adapter's output, by the names that they are stored under."""
    if not folder.is_dir():
        raise AdapterError(f"{folder} is not a folder")
    names = list_names(folder)
    files = {stored_name: folder / name for stored_name, name in select_files(names).items()}
    _check_is_adapter(files, names)
    for name, path in files.items():
        if not path.is_file():
            raise AdapterError(f"{name} is not a regular file")
    return files


def _check_is_adapter(files: Files, entry_names: Iterable[str]) -> None:
    if GGUF in files:
        return
    if CONSOLIDATED_WEIGHTS in files:
        if CONSOLIDATED_CONFIG not in files:
            raise AdapterError(f"it has {CONSOLIDATED_WEIGHTS} but no {CONSOLIDATED_CONFIG}, which holds its scale")
        return
    has_weights = any(name in files for name in WEIGHTS)
    if has_weights and CONFIG in files:
        return
    checkpoints = sorted(name for name in entry_names if name.startswith("checkpoint-"))
    if checkpoints:
        raise AdapterError(f"its folder holds no adapter, only checkpoints; choose one of {quoted(checkpoints)}")
    if has_weights:
        raise AdapterError(f"it has no {CONFIG}")
    raise AdapterError(f"it has no weights file: one of {', '.join(WEIGHTS)}, {CONSOLIDATED_WEIGHTS} or a .gguf")


def read_text(files: Files, name: str) -> str:
    path = files[name]
    size = path.stat().st_size
    if size > MAX_TEXT_BYTES:
        raise AdapterError(f"{name} has {size} bytes, past the limit of {MAX_TEXT_BYTES}")
    data = path.read_bytes()
    _refuse_placeholder(name, data)
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise AdapterError(f"{name} is not UTF-8 text ({error}); save it as UTF-8") from error


def parse_json(name: str, text: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) == len(pairs):
            return fields
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"{quoted(key)} is given twice, with different values")
        return fields

    try:
        fields = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{name} is not valid JSON: {first_line(error)}") from error
    if not isinstance(fields, dict):
        raise AdapterError(f"{name} must hold a JSON object")
    return fields


def read_tensors(files: Files, group: tuple[str, ...]) -> dict[str, Tensor]:
    """The tensors in whichever file of `group` the adapter has, or none if it has no such file."""
    name = next((name for name in group if name in files), None)
    if name is None:
        return {}
    with files[name].open("rb") as file:
        _refuse_placeholder(name, file.read(100))
    readers: dict[str, Callable[[Path], Any]] = {".safetensors": _read_safetensors, ".tensors": _read_tensorizer}
    try:
        tensors = readers.get(Path(name).suffix, _read_pickle)(files[name])
    except LorakeetError:
        raise
    except Exception as error:  # Each library has failures of its own, and a damaged pickle can raise anything.
        raise AdapterError(f"{name} is truncated or damaged: {first_line(error)}") from error
    if not _holds_named_tensors(tensors):
        raise AdapterError(f"{name} must hold only named tensors")
    return {key: tensor.detach() if tensor.requires_grad else tensor for key, tensor in tensors.items()}


def _holds_named_tensors(contents: object) -> bool:
    if not isinstance(contents, dict):
        return False
    return all(isinstance(key, str) and isinstance(value, Tensor) for key, value in contents.items())


def _refuse_placeholder(name: str, start: bytes) -> None:
    if start.removeprefix(codecs.BOM_UTF8).startswith(LFS_POINTER):
        raise AdapterError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if not start:
        raise AdapterError(f"{name} is empty or truncated")


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    # Not mapped: a trainer that rewrites the file meanwhile would kill this process with SIGBUS.
    with safe_open(path, "pt", backend="pread") as file:
        return {key: file.get_tensor(key) for key in file.offset_keys()}


def _read_pickle(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_PICKLE_INFLATION * path.stat().st_size:
                raise AdapterError(f"{path.name} is compressed, which torch.save never does; save it again")
    try:
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if "weights_only" not in str(error):
            raise
        raise AdapterError(
            f"{path.name} is damaged, or is a pickle that holds code, which is never run; save it as safetensors"
        ) from error


def _read_tensorizer(path: Path) -> dict[str, Tensor]:
    require_extra("tensorizer", f"reading {path.name}", UnsupportedAdapterError)
    from tensorizer import TensorDeserializer

    with path.open("rb") as file, TensorDeserializer(file, device="cpu", num_readers=1) as tensors:
        return {key: tensor.detach().clone() for key, tensor in tensors.items()}
