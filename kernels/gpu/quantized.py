"""The product with a quantized matrix, in the layout of row_major.py."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.fp8 import from_fp8
from lorakeet.kernels.quantized import Code

FP8 = tl.constexpr(Code.FP8.value)
INT4 = tl.constexpr(Code.INT4.value)
TABLE4 = tl.constexpr(Code.TABLE4.value)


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
