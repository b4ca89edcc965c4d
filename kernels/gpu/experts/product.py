"""The grouped product: each tile of choices by its own expert's matrix, which is in the layout of row_major.py."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.constants import LINE
from lorakeet.kernels.gpu.experts.adapters import apply_adapters
from lorakeet.kernels.gpu.experts.routing import read_tile
from lorakeet.kernels.gpu.launching import POOL_SIZES
from lorakeet.kernels.gpu.quantized import multiply_quantized


@triton.jit
def multiply_floats(
    x_rows: tl.tensor,
    has_row: tl.tensor,
    matrix: tl.tensor,
    outputs: tl.tensor,  # as one row
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weights are the left side, which has rows enough for Hopper's products however few the tokens."""
    rows = tl.trans(outputs)
    totals = tl.zeros((outputs.shape[1], x_rows.shape[0]), tl.float32)
    for first in range(0, COLUMNS, COLUMN_BLOCK):
        columns = first + tl.arange(0, COLUMN_BLOCK)[None, :]
        inputs = tl.load(x_rows + columns, has_row & (columns < COLUMNS), other=0.0)
        weights = tl.load(matrix + rows * COLUMNS + columns, (rows < OUTPUTS) & (columns < COLUMNS), other=0.0)
        totals = tl.dot(weights, tl.trans(inputs), totals, input_precision="ieee")
    return tl.trans(totals)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr) -> tl.tensor:
    if LIMIT is None:
        result = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        result = (up + 1) * gate * tl.sigmoid(SHARPNESS * gate)
    return result


@triton.jit(do_not_specialize=["module", *POOL_SIZES])
def multiply_experts(
    x: tl.tensor,  # [choices / CHOICES_OF_ROW, INPUTS]
    y: tl.tensor,  # [choices, OUTPUTS]
    values: tl.tensor,  # These five have an expert's part after another's.
    scales: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    shrunk: tl.tensor,
    rank_room: tl.tensor,
    sorted_choices: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    token_slots: tl.tensor,
    module: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,  # None for floats
    ROWS_IN_BYTE: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    HAS_ORDER: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHOICES_OF_ROW: tl.constexpr,
    ACTIVATES: tl.constexpr,  # If so, this is the up product, and `y` holds the gate, which it replaces.
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    TILE: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Grid: room for tiles, blocks of outputs. An expert's tiles run side by side, so they share its reading."""
    if tl.program_id(0) >= tl.load(tile_count):
        return
    expert, choices, has_row = read_tile(tiles, tl.program_id(0), sorted_choices, TILE)
    x_rows = x + choices // CHOICES_OF_ROW * INPUTS
    block = tl.program_id(1)
    outputs = block * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)[None, :]

    stored_rows: tl.constexpr = (OUTPUTS + ROWS_IN_BYTE - 1) // ROWS_IN_BYTE
    matrix = values + expert.to(tl.int64) * (stored_rows * COLUMNS)
    if CODE is None:
        totals = multiply_floats(x_rows, has_row, matrix, outputs, OUTPUTS, COLUMNS, COLUMN_BLOCK)
    else:
        first_factor = expert.to(tl.int64) * ((COLUMNS + GROUP - 1) // GROUP * OUTPUTS)
        totals = multiply_quantized(
            x_rows,
            has_row,
            order + expert * COLUMNS,
            matrix,
            scales + first_factor,
            offsets + first_factor,
            table,
            row_block=block,
            split=0,
            splits=1,
            OUTPUTS=OUTPUTS,
            COLUMNS=COLUMNS,
            GROUP=GROUP,
            CODE=CODE,
            ROWS_IN_BYTE=ROWS_IN_BYTE,
            HAS_OFFSETS=HAS_OFFSETS,
            HAS_ORDER=HAS_ORDER,
            COLUMN_BLOCK=COLUMN_BLOCK,
        )
    if HAS_BIAS:
        totals += tl.load(bias + expert * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0).to(tl.float32)

    totals = apply_adapters(
        totals,
        block * (OUTPUT_BLOCK // LINE),
        expert,
        tl.load(token_slots + choices // CHOSEN, has_row, other=0),
        shrunk + choices * rank_room,
        module,
        storage,
        page_table,
        directory,
        slot_pages,
        page_shift,
        MODULES,
        OUTPUTS,
    )
    places = y + choices * OUTPUTS + outputs
    wanted = has_row & (outputs < OUTPUTS)
    if ACTIVATES:
        totals = activate(tl.load(places, wanted, other=0.0).to(tl.float32), totals, LIMIT, SHARPNESS)
    tl.store(places, totals.to(y.dtype.element_ty), wanted)
