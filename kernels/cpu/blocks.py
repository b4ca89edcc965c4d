"""The layout of a quantized matrix for the integer products, in which it is about as small as in its file.

Rows come in bands of BAND, and columns in blocks of BLOCK. Both are padded. A quad is four neighbouring columns, and
a plane has one 32-bit word for each row of a band. So one dot product instruction multiplies a quad of inputs by a
vector of rows, and no sum crosses lanes.

A block has a plane for each bit of its code. At 8 bits, each plane is a quad. Narrower values count up from their
code's lowest. Their low nibbles fill four planes, two quads to a plane, and their other bits fill the rest likewise.

The values are [bits, bands * blocks, BAND] words. So each of a block's planes lies in a stream of its own,
because a core reads several runs of memory faster than one.

Scales and minimums are [bands, groups, BAND], in the smallest form that holds them exactly.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.cpu.calls import constants
from lorakeet.kernels.cpu.panels import Allocator, to_panels
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.quantized import INT8_MAX, NIBBLE_BITS, PADDING, Code, Quantized, Regular
from lorakeet.kernels.sizes import ceil_div, round_up

BAND: int = constants.BAND
BLOCK: int = constants.BLOCK
CHUNK: int = constants.CHUNK
HALF_BLOCK_CODES = (Code.INT4, Code.INT6)  # Their groups may be half a block.
QUAD = 4
BYTE_BITS = 8
IN_EACH_BYTE = 0x01010101
VALUES_AT_ONCE = 1 << 20
# Streams that start a multiple of this many planes apart would compete for the same cache sets, so they are padded.
ALIASING_PLANES = 512
STREAM_PADDING = 5


@dataclass(frozen=True)
class Factors:
    """The scales or the minimums. With units, the data are int8 multiples of them."""

    data: Tensor
    units: Tensor | None = None  # [bands, chunks, BAND] float16


@dataclass(frozen=True, kw_only=True)
class BlockWeight(Weight):
    code: Code
    blocks: int  # in a row
    group: int  # columns that share a scale: a power of two, up to CHUNK
    scales: Factors
    minimums: Factors | None
    order: Tensor | None  # as in Scaling, for whole blocks
    table: Tensor | None  # [16] int8


def has_block_form(regular: Regular) -> bool:
    code = regular.matrix.code
    smallest_group = BLOCK // 2 if code in HALF_BLOCK_CODES else BLOCK
    return code is not Code.FP8 and _stored_group(regular) >= smallest_group


def pack_blocks(regular: Regular, inputs: int, bias: Tensor | None, allocate: Allocator) -> BlockWeight:
    matrix = _with_table_of_bytes(regular.matrix)
    columns = len(matrix.groups)
    padded_columns = round_up(columns, BLOCK)
    group = _stored_group(regular)
    group_starts = torch.arange(0, padded_columns, group).clamp(max=columns - 1)
    groups = matrix.groups[group_starts]

    def pack_factors(factors: Tensor, units: Tensor | None) -> Factors:
        stored = factors if len(groups) == factors.shape[1] else factors[:, groups]
        has_unit_for_each_chunk = units is not None and units.shape[1] * CHUNK == columns
        return _pack_factors(stored, units if has_unit_for_each_chunk else None, CHUNK // group, allocate)

    minimums = matrix.lowest_weights()
    order = regular.order
    if order is not None:
        order = functional.pad(order, (0, padded_columns - columns), value=PADDING)
    return BlockWeight(
        data=_pack_values(matrix.values, matrix.code, allocate),
        bias=bias,
        outputs=len(matrix),
        inputs=inputs,
        code=matrix.code,
        blocks=padded_columns // BLOCK,
        group=group,
        scales=pack_factors(matrix.scales, matrix.scale_units),
        minimums=None if minimums is None else pack_factors(minimums, matrix.minimum_units),
        order=order,
        table=None if matrix.table is None else matrix.table.to(torch.int8),
    )


def _stored_group(regular: Regular) -> int:
    """A group that does not divide a chunk is cut into several that do."""
    if regular.group == len(regular.matrix.groups):
        return CHUNK
    return math.gcd(regular.group, CHUNK)


def _pack_values(values: Tensor, code: Code, allocate: Allocator) -> Tensor:
    """It works on a few bands at a time, so no other copy of the whole is made."""
    rows, columns = values.shape
    blocks = ceil_div(columns, BLOCK)
    planes = ceil_div(rows, BAND) * blocks
    padding = STREAM_PADDING if planes % ALIASING_PLANES == 0 else 0
    streams = allocate((code.bits, planes + padding, BAND), torch.int32)
    bands_at_once = ceil_div(VALUES_AT_ONCE, BAND * columns)
    targets = streams[:, :planes].split(bands_at_once * blocks, dim=1)
    for source, target in zip(values.split(bands_at_once * BAND), targets, strict=True):
        target.copy_(_to_planes(source, code).transpose(0, 1))
    return streams


def _to_planes(values: Tensor, code: Code) -> Tensor:
    """Returns [bands * blocks, bits, BAND] words."""
    rows, columns = values.shape
    padded = functional.pad(values, (0, round_up(columns, BLOCK) - columns, 0, round_up(rows, BAND) - rows))
    words = padded.contiguous().view(torch.int32).unflatten(0, (-1, BAND)).unflatten(2, (-1, BLOCK // QUAD))
    quads: Tensor = words.permute(0, 2, 3, 1).flatten(0, 1).contiguous()
    if code.bits == BYTE_BITS:
        return quads
    if code is not Code.TABLE4:
        quads = quads ^ (-code.lowest * IN_EACH_BYTE)  # Flipping the sign bit counts up from the lowest value.
    low = _join_bits(quads, NIBBLE_BITS)
    if code.bits == NIBBLE_BITS:
        return low
    high = _join_bits(quads >> NIBBLE_BITS, code.bits - NIBBLE_BITS)
    return torch.cat([low, high], dim=1)


def _join_bits(quads: Tensor, bits: int) -> Tensor:
    """Returns planes with the low `bits` of each byte, in which neighbouring quads share their bytes."""
    fields = quads & (((1 << bits) - 1) * IN_EACH_BYTE)
    quads_in_plane = BYTE_BITS // bits
    planes = fields[:, ::quads_in_plane]
    for place in range(1, quads_in_plane):
        planes = planes | (fields[:, place::quads_in_plane] << (place * bits))
    return planes


def _pack_factors(factors: Tensor, units: Tensor | None, chunk_groups: int, allocate: Allocator) -> Factors:
    if units is not None:
        own_units = units.repeat_interleave(chunk_groups, dim=1)
        steps = (factors / own_units).nan_to_num_(0).round_()  # A unit may be 0.
        return Factors(_to_bands(steps, torch.int8, allocate), _to_bands(units, torch.float16, allocate))
    dtypes = (torch.float16, torch.bfloat16)
    exact_dtype = next((dtype for dtype in dtypes if factors.to(dtype).float().equal(factors)), torch.float32)
    return Factors(_to_bands(factors, exact_dtype, allocate))


def _to_bands(matrix: Tensor, dtype: torch.dtype, allocate: Allocator) -> Tensor:
    return to_panels(matrix, dtype, allocate, width=BAND)


def _with_table_of_bytes(matrix: Quantized) -> Quantized:
    """Rounds a table that has fractions to multiples of the step that moves it least, and scales by that step."""
    table = matrix.table
    if table is None or table.to(torch.int8).float().equal(table):
        return matrix
    peaks = torch.arange(INT8_MAX, INT8_MAX / 2, -1 / 16)
    steps = table.abs().max() / peaks[:, None]
    errors = (table / steps).round() * steps - table
    step = steps[errors.square().sum(1).argmin()]
    zeros = None if matrix.zeros is None else matrix.zeros / step
    return replace(matrix, table=(table / step).round(), scales=matrix.scales * step, zeros=zeros)
