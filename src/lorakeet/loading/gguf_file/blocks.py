"""Decodes GGUF's block types into `Quantized`, with no weight changed.

Each type has the record of one block, and a function that decodes an array of them. A K-quant's block has 256 values,
in groups whose scales are small integers that multiply the block's float16 unit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.schemes import mxfp4

Array = NDArray[Any]

VALUES_AT_ONCE = 1 << 19  # so that a step's temporaries stay in the cache
HALF = "<f2"
BYTES = "u1"


class Decoded(NamedTuple):
    """The fields of `Quantized`, with a row for each block."""

    values: Array
    scales: Array
    minimums: Array | None = None
    scale_units: Array | None = None
    minimum_units: Array | None = None


@dataclass(frozen=True)
class BlockType:
    code: Code
    group: int  # values that share a scale
    record: np.dtype[Any]
    decode: Callable[[Array], Decoded]
    has_minimums: bool = False
    table: tuple[int, ...] = ()  # for TABLE4

    @property
    def compact_bytes(self) -> float:
        """What a value takes with its share of the factors, if those are float16, or bytes with float16 units."""
        half_bytes = np.dtype(HALF).itemsize
        factor_bytes = half_bytes / self.group
        if "unit" in (self.record.names or ()):
            factor_bytes = 1 / self.group + half_bytes / gguf.QK_K
        return self.code.bits / 8 + factor_bytes * (2 if self.has_minimums else 1)


def read_blocks(file: BinaryIO, stored_type: Type, shape: tuple[int, ...]) -> Quantized:
    """Reads the matrix that starts at the file's position, a few rows at a time."""
    block_type = BLOCK_TYPES[stored_type]
    outputs, inputs = shape
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    row_bytes = inputs // block_values * block_bytes
    rows_at_once = max(1, VALUES_AT_ONCE // inputs)

    fields: dict[str, Array] = {}
    for first in range(0, outputs, rows_at_once):
        rows = min(rows_at_once, outputs - first)
        data = file.read(rows * row_bytes)
        if len(data) < rows * row_bytes:
            raise ValueError("its GGUF file ends inside a tensor")
        decoded = block_type.decode(np.frombuffer(data, block_type.record))
        for name, part in decoded._asdict().items():
            if part is None:
                continue
            if name not in fields:
                fields[name] = np.empty((outputs, part.size // rows), part.dtype)
            fields[name][first : first + rows] = part.reshape(rows, -1)

    tensors = {name: torch.from_numpy(array) for name, array in fields.items()}
    if block_type.table:
        tensors["table"] = torch.tensor(block_type.table, dtype=torch.float32)
    return Quantized(block_type.code, groups=torch.arange(inputs) // block_type.group, **tensors)


def _unpack(packed: Array, bits: int, run: int) -> Array:
    """Returns the numbers of `bits` bits in each row of bytes, one to a byte.

    A row is made of runs of `run` bytes. The lowest bits of all a run's bytes come first, then their next bits.
    """
    packed = np.ascontiguousarray(packed)
    numbers_per_byte = 8 // bits
    mask = (1 << bits) - 1
    whole_run = np.dtype((np.void, run))  # NumPy moves these far faster than short rows of bytes.
    numbers = np.empty((packed.size // run, numbers_per_byte), whole_run)
    for place in range(numbers_per_byte):
        plane = (packed >> (place * bits)) & mask
        numbers[:, place] = plane.view(whole_run).ravel()
    return numbers.view(np.uint8).reshape(len(packed), -1)


def _join(low: Array, high: Array, low_bits: int) -> Array:
    joined: Array = low | (high * (1 << low_bits))  # NumPy multiplies bytes faster than it shifts them.
    return joined


def _less(numbers: Array, bias: int) -> Array:
    """Returns signed bytes."""
    return numbers.view(np.int8) - np.int8(bias)


def _times(units: Array, integers: Array) -> Array:
    product: Array = units.astype(np.float32)[:, None] * integers.astype(np.float32)
    return product


def _floats(halves: Array) -> Array:
    return halves.astype(np.float32)


def _with_scale_units(values: Array, blocks: Array, scales: Array) -> Decoded:
    return Decoded(values, _times(blocks["unit"], scales), scale_units=blocks["unit"])


def _with_both_units(values: Array, blocks: Array, scales: Array, minimums: Array) -> Decoded:
    minimum_units = -blocks["minimum_unit"]  # The format subtracts its minimums.
    return Decoded(
        values,
        scales=_times(blocks["unit"], scales),
        minimums=_times(minimum_units, minimums),
        scale_units=blocks["unit"],
        minimum_units=minimum_units,
    )


# Blocks of 32 values

Q4_0 = np.dtype([("scale", HALF), ("low", BYTES, 16)])
Q4_1 = np.dtype([("scale", HALF), ("minimum", HALF), ("low", BYTES, 16)])
Q5_0 = np.dtype([("scale", HALF), ("high", BYTES, 4), ("low", BYTES, 16)])
Q5_1 = np.dtype([("scale", HALF), ("minimum", HALF), ("high", BYTES, 4), ("low", BYTES, 16)])
Q8_0 = np.dtype([("scale", HALF), ("values", "i1", 32)])
IQ4_NL = Q4_0
MXFP4 = np.dtype([("exponent", BYTES), ("low", BYTES, 16)])


def _four_bits(blocks: Array) -> Array:
    return _unpack(blocks["low"], bits=4, run=16)


def _five_bits(blocks: Array) -> Array:
    high = np.unpackbits(blocks["high"].ravel(), bitorder="little").reshape(len(blocks), -1)
    return _join(_four_bits(blocks), high, low_bits=4)


def _q4_0(blocks: Array) -> Decoded:
    return Decoded(_less(_four_bits(blocks), 8), _floats(blocks["scale"]))


def _q4_1(blocks: Array) -> Decoded:
    return _q4_0(blocks)._replace(minimums=_floats(blocks["minimum"]))


def _q5_0(blocks: Array) -> Decoded:
    return Decoded(_less(_five_bits(blocks), 16), _floats(blocks["scale"]))


def _q5_1(blocks: Array) -> Decoded:
    return _q5_0(blocks)._replace(minimums=_floats(blocks["minimum"]))


def _q8_0(blocks: Array) -> Decoded:
    return Decoded(blocks["values"], _floats(blocks["scale"]))


def _iq4_nl(blocks: Array) -> Decoded:
    return Decoded(_four_bits(blocks).view(np.int8), _floats(blocks["scale"]))


def _mxfp4(blocks: Array) -> Decoded:
    scales = np.ldexp(np.float32(1), blocks["exponent"].astype(np.int32) - mxfp4.EXPONENT_BIAS)
    return Decoded(_four_bits(blocks).view(np.int8), scales)


# Blocks of 256 values

Q2_K = np.dtype([("factors", BYTES, 16), ("low", BYTES, 64), ("unit", HALF), ("minimum_unit", HALF)])
Q3_K = np.dtype(
    [("high", BYTES, 32), ("low", BYTES, 64), ("low_scales", BYTES, 8), ("high_scales", BYTES, 4), ("unit", HALF)]
)
Q4_K = np.dtype([("unit", HALF), ("minimum_unit", HALF), ("factors", BYTES, 12), ("low", BYTES, 128)])
Q5_K = np.dtype(
    [("unit", HALF), ("minimum_unit", HALF), ("factors", BYTES, 12), ("high", BYTES, 32), ("low", BYTES, 128)]
)
Q6_K = np.dtype([("low", BYTES, 128), ("high", BYTES, 64), ("scales", "i1", 16), ("unit", HALF)])
IQ4_XS = np.dtype([("unit", HALF), ("high_scales", BYTES, 2), ("low_scales", BYTES, 4), ("low", BYTES, 128)])


def _six_bit_factors(factors: Array) -> tuple[Array, Array]:
    """Returns the eight scales and the eight minimums that Q4_K and Q5_K keep in twelve bytes.

    Eight bytes hold the first four of each in their low six bits, and the top two bits of the last four above those.
    The other four bytes hold the low four bits of the last scales, and then of the last minimums.
    """
    shared = np.ascontiguousarray(factors[:, :8])
    first = shared & 0x3F
    last = _join(_unpack(factors[:, 8:], bits=4, run=4), shared >> 6, low_bits=4)
    scales = np.hstack([first[:, :4], last[:, :4]])
    minimums = np.hstack([first[:, 4:], last[:, 4:]])
    return scales, minimums


def _q2_k(blocks: Array) -> Decoded:
    values = _unpack(blocks["low"], bits=2, run=32)
    factors = blocks["factors"]
    return _with_both_units(_less(values, 8), blocks, scales=factors & 0x0F, minimums=factors >> 4)


def _q3_k(blocks: Array) -> Decoded:
    low = _unpack(blocks["low"], bits=2, run=32)
    high = _unpack(blocks["high"], bits=1, run=32)
    low_scales = _unpack(blocks["low_scales"], bits=4, run=8)
    high_scales = _unpack(blocks["high_scales"], bits=2, run=4)
    values = _join(low, high, low_bits=2)
    scales = _join(low_scales, high_scales, low_bits=4)
    return _with_scale_units(_less(values, 4), blocks, _less(scales, 32))


def _q4_k(blocks: Array) -> Decoded:
    values = _unpack(blocks["low"], bits=4, run=32)
    scales, minimums = _six_bit_factors(blocks["factors"])
    return _with_both_units(_less(values, 8), blocks, scales, minimums)


def _q5_k(blocks: Array) -> Decoded:
    low = _unpack(blocks["low"], bits=4, run=32)
    high = _unpack(blocks["high"], bits=1, run=32)
    values = _join(low, high, low_bits=4)
    scales, minimums = _six_bit_factors(blocks["factors"])
    return _with_both_units(_less(values, 16), blocks, scales, minimums)


def _q6_k(blocks: Array) -> Decoded:
    low = _unpack(blocks["low"], bits=4, run=64)
    high = _unpack(blocks["high"], bits=2, run=32)
    values = _join(low, high, low_bits=4)
    return _with_scale_units(_less(values, 32), blocks, blocks["scales"])


def _iq4_xs(blocks: Array) -> Decoded:
    low_scales = _unpack(blocks["low_scales"], bits=4, run=1)
    high_scales = _unpack(blocks["high_scales"], bits=2, run=1)
    scales = _join(low_scales, high_scales, low_bits=4)
    return _with_scale_units(_four_bits(blocks).view(np.int8), blocks, _less(scales, 32))


BLOCK_TYPES = {
    Type.Q4_0: BlockType(Code.INT4, 32, Q4_0, _q4_0),
    Type.Q4_1: BlockType(Code.INT4, 32, Q4_1, _q4_1, has_minimums=True),
    Type.Q5_0: BlockType(Code.INT5, 32, Q5_0, _q5_0),
    Type.Q5_1: BlockType(Code.INT5, 32, Q5_1, _q5_1, has_minimums=True),
    Type.Q8_0: BlockType(Code.INT8, 32, Q8_0, _q8_0),
    Type.Q2_K: BlockType(Code.INT4, 16, Q2_K, _q2_k, has_minimums=True),
    Type.Q3_K: BlockType(Code.INT4, 16, Q3_K, _q3_k),
    Type.Q4_K: BlockType(Code.INT4, 32, Q4_K, _q4_k, has_minimums=True),
    Type.Q5_K: BlockType(Code.INT5, 32, Q5_K, _q5_k, has_minimums=True),
    Type.Q6_K: BlockType(Code.INT6, 16, Q6_K, _q6_k),
    Type.IQ4_NL: BlockType(Code.TABLE4, 32, IQ4_NL, _iq4_nl, table=gguf.quants.IQ4_NL.kvalues),
    Type.IQ4_XS: BlockType(Code.TABLE4, 32, IQ4_XS, _iq4_xs, table=gguf.quants.IQ4_NL.kvalues),
    Type.MXFP4: BlockType(Code.TABLE4, 32, MXFP4, _mxfp4, table=mxfp4.DOUBLED_NUMBERS),
}
