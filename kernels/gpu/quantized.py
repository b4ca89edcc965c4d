"""The product with a quantized matrix, in the layout of row_major.py.

Weights are widened in registers, and multiplied on tensor cores in the activations' type. No activation is rounded.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels import quantized
from lorakeet.kernels.gpu.codes import decode
from lorakeet.kernels.gpu.launching import LEAST_DOT_SIZE, Launch, dot_size, optional
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.quantized import Scaling
from lorakeet.kernels.sizes import ceil_div

# The weights are the left side of each product, which Hopper takes from registers, 64 rows at once.
ROW_BLOCK = tl.constexpr(64)
PADDING = tl.constexpr(quantized.PADDING)
MOST_TOKEN_BLOCK = 64
MOST_TILE_INPUTS = 4096  # that a program takes at a time
LEAST_INPUTS_FOR_4_WARPS = 1024  # With fewer, a thread would load less than 16 bytes at once.
LEAST_BLOCKS_IN_SPLIT = 4
SUM_BLOCK = tl.constexpr(1024)
# Beyond this, widening each weight for every block of tokens costs more than writing the widened matrix once.
MOST_FUSED_TOKENS = 1024
WIDENED_AT_ONCE = tl.constexpr(2048)  # bytes, by one program
MOST_WIDENED_COLUMNS = 128


@dataclass(frozen=True)
class TileSizes:
    column_block: int = 128  # that a program takes at a time, at the most
    stages: int = 4  # blocks whose loads are in flight
    programs: int = 256  # The sum is split until a launch has about this many.

    def __post_init__(self) -> None:
        if self.column_block not in (32, 64, 128):
            raise ValueError("column_block must be 32, 64 or 128")
        if not 1 <= self.stages <= 5:
            raise ValueError("stages must be from 1 to 5")
        if not 1 <= self.programs <= 4096:
            raise ValueError("programs must be from 1 to 4096")


CANDIDATES = (
    TileSizes(),
    TileSizes(programs=512),
    TileSizes(stages=3, programs=1024),
    TileSizes(column_block=64, stages=5, programs=512),
)


def run(launch: Launch, sizes: TileSizes, x: Tensor, weight: Weight, scaling: Scaling) -> Tensor:
    x = scaling.ordered(x).contiguous()
    if len(x) > MOST_FUSED_TOKENS:
        return functional.linear(x, _widened(launch, weight, scaling, x.dtype), weight.bias)
    return _fused_product(launch, sizes, x, weight, scaling)


def _fused_product(launch: Launch, sizes: TileSizes, x: Tensor, weight: Weight, scaling: Scaling) -> Tensor:
    tokens = len(x)
    token_block = min(MOST_TOKEN_BLOCK, dot_size(tokens))
    column_block = choose_column_block(sizes, scaling, token_block, x.dtype)
    is_thin = token_block * column_block < LEAST_INPUTS_FOR_4_WARPS and x.dtype != torch.float32
    blocks = _count_blocks(scaling, column_block)
    grid = (ceil_div(tokens, token_block), ceil_div(_stored_rows(weight, scaling), ROW_BLOCK.value))
    splits = max(1, min(sizes.programs // (grid[0] * grid[1]), blocks // LEAST_BLOCKS_IN_SPLIT))

    y = x.new_empty((tokens, weight.outputs))
    parts = x.new_empty((splits, *y.shape) if splits > 1 else 1, dtype=torch.float32)
    launch(
        product,
        grid=(*grid, splits),
        x=x,
        **matrix_arguments(weight, scaling),
        bias=optional(weight.bias, stand_in=y),
        y=y,
        parts=parts,
        tokens=tokens,
        HAS_BIAS=weight.bias is not None,
        TOKEN_BLOCK=token_block,
        COLUMN_BLOCK=column_block,
        num_stages=sizes.stages,
        num_warps=2 if is_thin else 4,
    )
    if splits > 1:
        launch(
            add_parts,
            grid=(ceil_div(weight.outputs, SUM_BLOCK.value), tokens),
            parts=parts,
            y=y,
            splits=splits,
            OUTPUTS=weight.outputs,
        )
    return y


def _widened(launch: Launch, weight: Weight, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    matrix = weight.data.new_empty((weight.outputs, scaling.columns), dtype=dtype)
    column_block = min(MOST_WIDENED_COLUMNS, dot_size(scaling.group))
    row_blocks = ceil_div(_stored_rows(weight, scaling), WIDENED_AT_ONCE.value // column_block)
    launch(
        widen,
        grid=(row_blocks, _count_blocks(scaling, column_block)),
        **matrix_arguments(weight, scaling),
        matrix=matrix,
        COLUMN_BLOCK=column_block,
    )
    return matrix


def choose_column_block(sizes: TileSizes, scaling: Scaling, token_block: int, dtype: torch.dtype) -> int:
    """Returns the most columns for which a program has the registers."""
    if dtype == torch.float32:  # Without tensor cores, each thread holds whole rows of both operands.
        return LEAST_DOT_SIZE
    most_inputs = MOST_TILE_INPUTS
    if scaling.offsets is not None:  # They take a product of their own.
        most_inputs //= 2
    return min(sizes.column_block, dot_size(scaling.group), most_inputs // token_block)


def _count_blocks(scaling: Scaling, column_block: int) -> int:
    return ceil_div(scaling.columns, scaling.group) * ceil_div(scaling.group, column_block)


def _stored_rows(weight: Weight, scaling: Scaling) -> int:
    return ceil_div(weight.outputs, rows_in_byte(scaling))


def rows_in_byte(scaling: Scaling | None) -> int:
    return 2 if scaling and scaling.code.is_nibble else 1


def matrix_arguments(weight: Weight, scaling: Scaling) -> dict[str, object]:
    return {
        "values": weight.data,
        "scales": scaling.scales,
        "offsets": optional(scaling.offsets, stand_in=scaling.scales),
        "table": optional(scaling.table, stand_in=scaling.scales),
        "OUTPUTS": weight.outputs,
        "COLUMNS": scaling.columns,
        "GROUP": scaling.group,
        "CODE": scaling.code.value,
        "ROWS_IN_BYTE": rows_in_byte(scaling),
        "HAS_OFFSETS": scaling.offsets is not None,
    }


@triton.jit
def block_columns(
    block: tl.tensor, COLUMNS: tl.constexpr, GROUP: tl.constexpr, COLUMN_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a block's columns as one row, and which of them it has. No block crosses from one group into the next."""
    within_block = tl.arange(0, COLUMN_BLOCK)[None, :]
    if GROUP % COLUMN_BLOCK == 0 and COLUMNS % GROUP == 0:  # Every block is whole, and the compiler drops the mask.
        columns = block * COLUMN_BLOCK + within_block
        inside = within_block < COLUMN_BLOCK
    else:
        group_blocks: tl.constexpr = (GROUP + COLUMN_BLOCK - 1) // COLUMN_BLOCK
        within_group = block % group_blocks * COLUMN_BLOCK + within_block
        columns = block // group_blocks * GROUP + within_group
        inside = (within_group < GROUP) & (columns < COLUMNS)
    return columns, inside


@triton.jit
def add_block(
    total: tl.tensor,  # [outputs, tokens]
    numbers: tl.tensor,  # [outputs, columns], not yet scaled
    inputs: tl.tensor,  # [columns, tokens]
    input_sums: tl.tensor,  # as `total`, with every row alike
    scales: tl.tensor,  # of the block's group
    offsets: tl.tensor,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
) -> tl.tensor:
    scale = tl.load(scales + outputs, outputs < OUTPUTS, other=0.0)
    total += tl.dot(numbers, inputs, input_precision="ieee") * scale[:, None]
    if HAS_OFFSETS:
        offset = tl.load(offsets + outputs, outputs < OUTPUTS, other=0.0)
        total += input_sums * offset[:, None]
    return total


@triton.jit
def multiply_quantized(
    x_rows: tl.tensor,  # where each token's inputs start, as one column
    has_token: tl.tensor,
    order: tl.tensor,  # as in Scaling
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    row_block: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    ROWS_IN_BYTE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    HAS_ORDER: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [tokens, ROW_BLOCK * ROWS_IN_BYTE]: one split's share of the sums for a block of stored rows."""
    dtype: tl.constexpr = x_rows.dtype.element_ty
    rows = row_block * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    first_outputs = rows * ROWS_IN_BYTE
    row_starts = values + (rows.to(tl.int64) * COLUMNS)[:, None]
    has_row = (first_outputs < OUTPUTS)[:, None]

    group_blocks: tl.constexpr = (GROUP + COLUMN_BLOCK - 1) // COLUMN_BLOCK
    blocks: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP * group_blocks
    first_totals = tl.zeros((ROW_BLOCK, x_rows.shape[0]), tl.float32)
    second_totals = tl.zeros((ROW_BLOCK, x_rows.shape[0]), tl.float32)  # of the rows in the bytes' high halves
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        group = block // group_blocks
        columns, inside = block_columns(block, COLUMNS, GROUP, COLUMN_BLOCK)
        sources = columns
        has_input = has_token & inside
        if HAS_ORDER:
            sources = tl.load(order + columns, inside, other=PADDING)
            has_input &= sources != PADDING
        inputs = tl.trans(tl.load(x_rows + sources, has_input, other=0.0))
        bits = tl.load(row_starts + columns, has_row & inside, other=0)

        input_sums = first_totals
        if HAS_OFFSETS:  # A product gives the sums where they are needed, with no exchange between threads.
            input_sums = tl.dot(tl.full((ROW_BLOCK, COLUMN_BLOCK), 1, dtype), inputs, input_precision="ieee")
        group_scales = scales + group * OUTPUTS
        group_offsets = offsets + group * OUTPUTS
        first = decode(bits, table, CODE, False, dtype)
        first_totals = add_block(
            first_totals, first, inputs, input_sums, group_scales, group_offsets, first_outputs, OUTPUTS, HAS_OFFSETS
        )
        if ROWS_IN_BYTE == 2:
            second = decode(bits, table, CODE, True, dtype)
            second_outputs = first_outputs + 1
            second_totals = add_block(
                second_totals,
                second,
                inputs,
                input_sums,
                group_scales,
                group_offsets,
                second_outputs,
                OUTPUTS,
                HAS_OFFSETS,
            )

    totals = tl.trans(first_totals)
    if ROWS_IN_BYTE == 2:
        totals = tl.interleave(totals, tl.trans(second_totals))
    return totals


@triton.jit(do_not_specialize=["tokens"])
def product(
    x: tl.tensor,  # [tokens, COLUMNS]
    values: tl.tensor,  # [OUTPUTS / ROWS_IN_BYTE, COLUMNS]
    scales: tl.tensor,  # [groups, OUTPUTS]
    offsets: tl.tensor,
    table: tl.tensor,  # as in Scaling
    bias: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,  # [splits, tokens, OUTPUTS] float32, which is written in place of y if the sum is split
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    ROWS_IN_BYTE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Computes x · weight^T + bias. The scales come after each sum, so only a table's values are rounded to x's type.

    Grid: blocks of tokens, blocks of stored rows, splits of the sum.
    """
    token_places = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)[:, None]
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    totals = multiply_quantized(
        x + token_places * COLUMNS,
        token_places < tokens,
        None,
        values,
        scales,
        offsets,
        table,
        row_block=tl.program_id(1),
        split=split,
        splits=splits,
        OUTPUTS=OUTPUTS,
        COLUMNS=COLUMNS,
        GROUP=GROUP,
        CODE=CODE,
        ROWS_IN_BYTE=ROWS_IN_BYTE,
        HAS_OFFSETS=HAS_OFFSETS,
        HAS_ORDER=False,
        COLUMN_BLOCK=COLUMN_BLOCK,
    )
    output_block: tl.constexpr = ROW_BLOCK * ROWS_IN_BYTE
    outputs = tl.program_id(1) * output_block + tl.arange(0, output_block)[None, :]
    if HAS_BIAS and split == 0:
        totals += tl.load(bias + outputs, outputs < OUTPUTS, other=0.0).to(tl.float32)
    wanted = (token_places < tokens) & (outputs < OUTPUTS)
    if splits == 1:
        tl.store(y + token_places * OUTPUTS + outputs, totals.to(y.dtype.element_ty), wanted)
    else:
        tl.store(parts + (split * tokens + token_places) * OUTPUTS + outputs, totals, wanted)


@triton.jit(do_not_specialize=["splits"])
def add_parts(parts: tl.tensor, y: tl.tensor, splits: tl.tensor, OUTPUTS: tl.constexpr) -> None:
    """Adds a split sum's parts in a fixed order, so that every run rounds alike. Grid: blocks of outputs, tokens."""
    outputs = tl.program_id(0) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    token = tl.program_id(1)
    tokens = tl.num_programs(1)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(parts + (split * tokens + token) * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0)
    tl.store(y + token * OUTPUTS + outputs, total.to(y.dtype.element_ty), outputs < OUTPUTS)


@triton.jit
def widen(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    matrix: tl.tensor,  # [OUTPUTS, COLUMNS]
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    ROWS_IN_BYTE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Writes the weights, each rounded once to the matrix's type. Grid: blocks of stored rows, blocks of columns."""
    row_block: tl.constexpr = WIDENED_AT_ONCE // COLUMN_BLOCK
    rows = (tl.program_id(0) * row_block + tl.arange(0, row_block)).to(tl.int64)[:, None]
    block = tl.program_id(1)
    group = block // ((GROUP + COLUMN_BLOCK - 1) // COLUMN_BLOCK)
    columns, inside = block_columns(block, COLUMNS, GROUP, COLUMN_BLOCK)
    bits = tl.load(values + rows * COLUMNS + columns, (rows * ROWS_IN_BYTE < OUTPUTS) & inside, other=0)
    for half in tl.static_range(ROWS_IN_BYTE):
        outputs = rows * ROWS_IN_BYTE + half
        weights = decode(bits, table, CODE, half == 1, tl.float32)
        weights *= tl.load(scales + group * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0)
        if HAS_OFFSETS:
            weights += tl.load(offsets + group * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0)
        tl.store(
            matrix + outputs * COLUMNS + columns, weights.to(matrix.dtype.element_ty), (outputs < OUTPUTS) & inside
        )
