"""The product with a quantized matrix, in the layout of row_major.py."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.fp8 import from_fp8
from lorakeet.kernels.gpu.launching import TERM_BLOCK_BYTES, Launch, dot_size, optional
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.quantized import Code, Scaling
from lorakeet.kernels.sizes import ceil_div

FP8 = tl.constexpr(Code.FP8.value)
INT4 = tl.constexpr(Code.INT4.value)
TABLE4 = tl.constexpr(Code.TABLE4.value)

FEW_TOKENS = 32  # Up to this many tokens, the product takes small blocks.
SMALL_TOKEN_BLOCK = 16


@dataclass(frozen=True)
class TileSizes:
    large_token_block: int = 64


CANDIDATES = tuple(TileSizes(block) for block in (32, 64))


def run(launch: Launch, sizes: TileSizes, x: Tensor, weight: Weight, scaling: Scaling) -> Tensor:
    tokens = len(x)
    token_block = SMALL_TOKEN_BLOCK if tokens <= FEW_TOKENS else sizes.large_token_block
    output_block = 2 * token_block
    y = x.new_empty((tokens, weight.outputs))
    launch(
        product,
        grid=(ceil_div(tokens, token_block), ceil_div(weight.outputs, output_block)),
        x=scaling.ordered(x).contiguous(),
        values=weight.data,
        scales=scaling.scales,
        offsets=optional(scaling.offsets, stand_in=y),
        table=optional(scaling.table, stand_in=y),
        bias=optional(weight.bias, stand_in=y),
        y=y,
        tokens=tokens,
        OUTPUTS=weight.outputs,
        COLUMNS=scaling.columns,
        GROUP=scaling.group,
        CODE=scaling.code.value,
        HAS_OFFSETS=scaling.offsets is not None,
        HAS_BIAS=weight.bias is not None,
        TOKEN_BLOCK=token_block,
        OUTPUT_BLOCK=output_block,
        COLUMN_BLOCK=min(TERM_BLOCK_BYTES // x.itemsize, dot_size(scaling.group)),
    )
    return y


@triton.jit
def widen(bits: tl.tensor, outputs: tl.tensor, table: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Returns the float32 values of some stored rows. `outputs` says which rows they are."""
    if CODE == FP8:
        values = from_fp8(bits)
    elif CODE == INT4:
        # A nibble is sign-extended by shifting it to the top of an int32, and down again.
        to_top = (28 - outputs % 2 * 4).to(tl.int32)
        values = ((bits.to(tl.int32) << to_top[:, None]) >> 28).to(tl.float32)
    elif CODE == TABLE4:
        to_bottom = (outputs % 2 * 4).to(tl.int32)
        values = tl.load(table + ((bits.to(tl.int32) >> to_bottom[:, None]) & 15))
    else:
        values = bits.to(tl.float32)
    return values


@triton.jit(do_not_specialize=["tokens"])
def product(
    x: tl.tensor,  # [tokens, COLUMNS]
    values: tl.tensor,  # [OUTPUTS, COLUMNS], or half as many rows of 4-bit values
    scales: tl.tensor,  # [OUTPUTS, groups]
    offsets: tl.tensor,
    table: tl.tensor,  # as in Scaling
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Computes x · weight^T + bias. The scales come after each sum, so only a table's values are rounded to x's type.

    Grid: blocks of tokens, blocks of outputs.
    """
    rows = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)[:, None]
    outputs = (tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)).to(tl.int64)
    wanted = outputs < OUTPUTS
    stored_rows = outputs // 2 if CODE == INT4 or CODE == TABLE4 else outputs  # noqa: SIM109 (Triton has no `in`)
    row_starts = values + (stored_rows * COLUMNS)[:, None]

    # No block of columns crosses from one group into the next.
    groups: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    group_blocks: tl.constexpr = (GROUP + COLUMN_BLOCK - 1) // COLUMN_BLOCK
    total = tl.zeros((TOKEN_BLOCK, OUTPUT_BLOCK), tl.float32)
    for block in range(groups * group_blocks):
        group = block // group_blocks
        within_group = block % group_blocks * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
        columns = group * GROUP + within_group
        inside = (within_group < GROUP) & (columns < COLUMNS)

        inputs = tl.load(x + rows * COLUMNS + columns, (rows < tokens) & inside, other=0.0)
        bits = tl.load(row_starts + columns, wanted[:, None] & inside, other=0)
        weights = widen(bits, outputs, table, CODE)
        scale = tl.load(scales + outputs * groups + group, wanted, other=0.0)
        total += tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), input_precision="ieee") * scale[None, :]
        if HAS_OFFSETS:
            offset = tl.load(offsets + outputs * groups + group, wanted, other=0.0)
            total += tl.sum(inputs.to(tl.float32), 1)[:, None] * offset[None, :]

    if HAS_BIAS:
        total += tl.load(bias + outputs, wanted, other=0.0).to(tl.float32)[None, :]
    tl.store(y + rows * OUTPUTS + outputs[None, :], total.to(y.dtype.element_ty), (rows < tokens) & wanted[None, :])
