"""bitsandbytes' NF4 and FP4: places in a table of 16 numbers, with a scale for each block of the flattened matrix."""

import json
import math
from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from lorakeet.kernels.quantized import LOW_NIBBLE, NIBBLE_BITS, TABLE_LENGTH, Code, Quantized
from lorakeet.kernels.sizes import ceil_div, next_power_of_two, round_up
from lorakeet.loading.schemes.scheme import Scheme, ShapeError
from lorakeet.loading.tensors import Index, bytes_per_value
from lorakeet.models.modules import Module
from lorakeet.models.options import Options, Size

NF4_STATE = "weight.quant_state.bitsandbytes__nf4"
FP4_STATE = "weight.quant_state.bitsandbytes__fp4"
SCALES = "weight.absmax"
TABLE = "weight.quant_map"
NESTED_SCALES = "weight.nested_absmax"
NESTED_TABLE = "weight.nested_quant_map"


class State(Options):
    """One matrix's settings, which are stored as JSON in a tensor of bytes."""

    shape: tuple[int, ...]
    blocksize: Size
    # With double quantization, the scales are themselves quantized in blocks, around an offset.
    nested_blocksize: Size | None = None
    nested_offset: float | None = None


class BitsAndBytes(Scheme):
    """Each matrix has its own table and settings, so the config says only whether they have 4 bits."""

    markers: ClassVar = (NF4_STATE, FP4_STATE, SCALES)
    tensor_names: ClassVar = (*markers, "weight", TABLE, NESTED_SCALES, NESTED_TABLE)

    load_in_8bit: bool = False

    def is_nf4(self, tensors: Index) -> bool:
        return NF4_STATE in tensors

    def join(self, tensors: Mapping[str, Tensor], module: Module) -> Quantized:
        state = _read_state(tensors, module)
        if state.shape != module.weight_shape:
            raise ValueError(
                f"{module.name} has the shape {list(state.shape)}, but the config needs {list(module.weight_shape)}"
            )
        count = math.prod(state.shape)
        scales = _read_scales(tensors, state)
        table = tensors[TABLE].float()
        if len(scales) != ceil_div(count, state.blocksize) or table.shape != (TABLE_LENGTH,):
            raise ShapeError
        places = _unpack_places(tensors["weight"], count).view(state.shape)
        return from_blocks(places, scales, state.blocksize, table)

    def quantized_bytes(self, tensors: Index, module: Module) -> float:
        block_count = math.prod(tensors[SCALES].shape) if SCALES in tensors else 1
        mean_block = ceil_div(math.prod(module.weight_shape), max(1, block_count))
        block = next_power_of_two(mean_block)  # Every block size is one, and only the last block may be short.
        return bytes_per_blocked_value(module.inputs, block)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.load_in_8bit:
            raise ValueError(
                "bitsandbytes' 8-bit form (load_in_8bit) is not supported; supported: its nf4 and fp4, "
                "or the 16-bit checkpoint with --quantize int8"
            )
        return self


def from_blocks(places: Tensor, block_scales: Tensor, block: int, table: Tensor) -> Quantized:
    """The matrix that has one scale for each `block` values of the flattened `places`.

    A block may begin inside a row. Its scale is then repeated for groups so narrow that none crosses a block's edge.
    """
    outputs, inputs = places.shape
    group = math.gcd(inputs, block)
    group_count = inputs // group
    blocks = torch.arange(outputs * group_count, dtype=torch.int32) // (block // group)
    scales = block_scales.index_select(0, blocks).view(outputs, group_count)
    return Quantized(Code.TABLE4, values=places, scales=scales, groups=torch.arange(inputs) // group, table=table)


def bytes_per_blocked_value(inputs: int, block: int) -> float:
    return bytes_per_value(Code.TABLE4, math.gcd(inputs, block))


def _read_state(tensors: Mapping[str, Tensor], module: Module) -> State:
    stored = tensors[FP4_STATE if FP4_STATE in tensors else NF4_STATE]
    subject = f"quant_state of {module.name}"
    try:
        fields = json.loads(_bytes_of(stored).numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {subject} is not JSON") from error
    return State.read(fields, subject)


def _read_scales(tensors: Mapping[str, Tensor], state: State) -> Tensor:
    stored = tensors[SCALES].flatten()
    if state.nested_blocksize is None or state.nested_offset is None:
        if NESTED_SCALES in tensors or not stored.is_floating_point():
            raise ShapeError
        return stored.float()

    nested_scales = tensors[NESTED_SCALES].flatten().float()
    if stored.dtype != torch.uint8 or len(nested_scales) != ceil_div(len(stored), state.nested_blocksize):
        raise ShapeError
    nested_blocks = torch.arange(len(stored)) // state.nested_blocksize
    numbers = tensors[NESTED_TABLE].flatten().float()[stored.long()]
    return numbers * nested_scales[nested_blocks] + state.nested_offset


def _unpack_places(packed: Tensor, count: int) -> Tensor:
    """[count] int8. The bytes may be stored as any type, and each has its first value in the high half."""
    data = _bytes_of(packed)
    if len(data) != round_up(ceil_div(count, 2), packed.itemsize):
        raise ShapeError
    # A little-endian pair of bytes is written at once, which is far quicker than interleaving two tensors.
    pairs = (data & LOW_NIBBLE).short()
    pairs <<= 8
    pairs |= data >> NIBBLE_BITS
    return pairs.view(torch.int8)[:count]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8)
