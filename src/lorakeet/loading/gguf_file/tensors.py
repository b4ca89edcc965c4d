"""A GGUF file's tensors, under the names of an architecture's modules."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.gguf_file.header import Entry, Header, read_header
from lorakeet.loading.tensors import QUANTIZED, Stored, bytes_per_value
from lorakeet.models.architecture import Architecture

log = logging.getLogger(__name__)

FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
KEPT_SMALL = {Type.Q8_0: Code.INT8, Type.Q4_0: Code.INT4}
BLOCK_VALUES = 32
SCALE_BYTES = 2
ROWS_WIDENED_AT_ONCE = 256
ROPE_DIVISORS = "rope_freqs.weight"


def index(path: Path, architecture: Architecture) -> Iterator[tuple[str, Stored]]:
    """A tensor that belongs to no module keeps its own name."""
    header = read_header(path)
    _report_widening(header)
    module_names = modules_by_gguf_name(header, architecture)
    for name, entry in header.entries.items():
        if name == ROPE_DIVISORS:
            continue
        owner, _, parameter = name.rpartition(".")
        yield f"{module_names.get(owner, owner)}.{parameter}", _stored(path, entry)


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
    if entry.type in KEPT_SMALL and len(entry.shape) == 2:
        size = bytes_per_value(KEPT_SMALL[entry.type], BLOCK_VALUES)
        return Stored(entry.shape, QUANTIZED, partial(_read_blocks, path, entry), quantized_bytes=size)
    return Stored(entry.shape, FLOATS.get(entry.type, QUANTIZED), partial(read_floats, path, entry))


def modules_by_gguf_name(header: Header, architecture: Architecture) -> dict[str | None, str]:
    """The architecture's module names by their GGUF names, from the table that llama.cpp's converter uses."""
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(kinds[header.architecture], len(architecture.layers))
    return {table.get_name(name): name for name in architecture.modules}


def _report_widening(header: Header) -> None:
    widened = {entry.type for entry in header.entries.values()} - FLOATS.keys() - KEPT_SMALL.keys()
    if widened:
        names = ", ".join(sorted(stored_type.name for stored_type in widened))
        log.info("GGUF's %s tensors are widened at load: only Q8_0 and Q4_0 stay small.", names)


def _read_bytes(path: Path, entry: Entry) -> Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, entry.size, offset=entry.offset))


def _read_blocks(path: Path, entry: Entry) -> Quantized:
    """A block is a float16 scale and 32 values."""
    outputs, inputs = entry.shape
    blocks = _read_bytes(path, entry).view(outputs, inputs // BLOCK_VALUES, -1)
    scales = blocks[..., :SCALE_BYTES].contiguous().view(torch.float16)[..., 0].float()
    values = blocks[..., SCALE_BYTES:]
    if entry.type == Type.Q4_0:  # The first 16 values are in the low halves of the bytes, and all are stored plus 8.
        values = torch.cat([values & 15, values >> 4], 2).sub_(8)
    values = values.view(torch.int8).reshape(outputs, inputs)
    return Quantized(KEPT_SMALL[entry.type], values, scales, groups=torch.arange(inputs) // BLOCK_VALUES)
