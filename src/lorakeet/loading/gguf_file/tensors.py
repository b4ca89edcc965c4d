"""A GGUF model's tensors, under the names of an architecture's modules."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.gguf_file.blocks import BLOCK_TYPES, read_blocks
from lorakeet.loading.gguf_file.conversions import Conversion, conversions
from lorakeet.loading.gguf_file.header import Entry, Header
from lorakeet.loading.gguf_file.names import expert_entries, named_entries
from lorakeet.loading.gguf_file.split import read_model_header
from lorakeet.loading.tensors import QUANTIZED, Stored, bytes_per_value
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind
from lorakeet.models.parts import Experts

log = logging.getLogger(__name__)

FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
ROWS_WIDENED_AT_ONCE = 256


def index(path: Path, architecture: Architecture) -> Iterator[tuple[str, Stored]]:
    """With transformers' names, shapes and values."""
    header = read_model_header(path)
    _report_widening(header)
    modules = {module.weight_name: module for module in architecture.modules.values()}
    converted = conversions(architecture)
    for name, entry in named_entries(header, architecture):
        mixture = architecture.mixtures.get(name.rsplit(".", 2)[0])
        if mixture:
            yield from _stored_experts(header, name, entry, mixture[0])
            continue
        module = modules.get(name)
        if module and module.kind is Kind.LINEAR and module.outputs == 1:
            entry = replace(entry, shape=(1, math.prod(entry.shape)))  # A file may drop an axis that has one value.
        if module and module.kind is Kind.CONVOLUTION:
            stored = _stored_convolution(header.file_of(entry), entry)
        else:
            stored = _stored(header.file_of(entry), entry)
        if module and module.name in converted:
            stored = _undone(stored, converted[module.name])
        yield name, stored


def read_floats(path: Path, entry: Entry) -> Tensor:
    data = _read_bytes(path, entry)
    if entry.type in FLOATS:
        return data.view(getattr(torch, FLOATS[entry.type])).view(entry.shape)
    wide = torch.empty(entry.shape).view(-1, entry.shape[-1])
    stored = data.view(len(wide), -1)
    for first in range(0, len(wide), ROWS_WIDENED_AT_ONCE):
        rows = slice(first, first + ROWS_WIDENED_AT_ONCE)
        try:
            wide[rows] = torch.from_numpy(gguf.dequantize(stored[rows].numpy(), entry.type))
        except NotImplementedError as error:
            raise ValueError(f"the GGUF type {entry.type.name} is not supported") from error
    return wide.view(entry.shape)


def _stored(path: Path, entry: Entry) -> Stored:
    if entry.type in BLOCK_TYPES and len(entry.shape) == 2:
        block_type = BLOCK_TYPES[entry.type]
        return Stored(
            entry.shape,
            QUANTIZED,
            partial(_read_blocks, path, entry),
            quantized_bytes=bytes_per_value(block_type.code, block_type.group, block_type.has_minimums),
            compact_bytes=block_type.compact_bytes,
        )
    return Stored(entry.shape, FLOATS.get(entry.type, QUANTIZED), partial(read_floats, path, entry))


def _stored_experts(header: Header, name: str, entry: Entry, part: Experts) -> Iterator[tuple[str, Stored]]:
    if len(entry.shape) < 2 or entry.shape[0] != part.count:
        raise ValueError(f"{name} has the shape {list(entry.shape)}, but the metadata has {part.count} experts")
    for expert_name, expert_entry in expert_entries(name, entry):
        yield expert_name, _stored(header.file_of(entry), expert_entry)


def _stored_convolution(path: Path, entry: Entry) -> Stored:
    """The converter drops the axes that have one value."""
    channels = entry.shape[0]
    shape = (channels, 1, math.prod(entry.shape[1:]))
    return Stored(shape, FLOATS.get(entry.type, QUANTIZED), lambda: read_floats(path, entry).view(shape))


def _undone(stored: Stored, conversion: Conversion) -> Stored:
    def read() -> Tensor | Quantized:
        weight = stored.read()
        return conversion.undo(weight) if isinstance(weight, Tensor) else conversion.undo_quantized(weight)

    dtype = "float32" if conversion.changes_values else stored.dtype
    return replace(stored, dtype=dtype, read=read)


def _report_widening(header: Header) -> None:
    widened = {entry.type for entry in header.entries.values()} - FLOATS.keys() - BLOCK_TYPES.keys()
    if widened:
        names = ", ".join(sorted(stored_type.name for stored_type in widened))
        kept = ", ".join(stored_type.name for stored_type in BLOCK_TYPES)
        log.info("GGUF's %s tensors are widened at load. These types stay quantized: %s.", names, kept)


def _read_bytes(path: Path, entry: Entry) -> Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, entry.size, offset=entry.offset))


def _read_blocks(path: Path, entry: Entry) -> Quantized:
    with path.open("rb") as file:
        file.seek(entry.offset)
        return read_blocks(file, entry.type, entry.shape)
