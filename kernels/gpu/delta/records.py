"""A record is what changes one head's matrix for one token: the normalised k, then v, g and beta, in float32.

A step's records are [tokens, HEADS, RECORD]. A head's state keeps those of the guesses after its matrix.
"""

import triton
import triton.language as tl

from lorakeet.kernels import interface
from lorakeet.kernels.gpu.adapter import load_value
from lorakeet.kernels.gpu.constants import (
    ENTRY_DENSE,
    ENTRY_FIELDS,
    SPAN_COUNT,
    SPAN_DRAFTED,
    SPAN_FIELDS,
    SPAN_FIRST,
)
from lorakeet.kernels.gpu.delta.spans import SPAN_ARGUMENTS, is_span, state_of_row
from lorakeet.kernels.gpu.launching import POOL_SIZES

# The places of a record's two numbers, after its k and v.
G = tl.constexpr(0)
BETA = tl.constexpr(1)
TAIL_BLOCK = tl.constexpr(32)  # covers them, and the zeros that fill the record up to its aligned size

LENGTH_EPS = tl.constexpr(interface.LENGTH_EPS)
LOG_SERIES_LIMIT = tl.constexpr(0.03)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Adding 1 to a small number loses its digits, so Taylor's series of the logarithm serves there."""
    small = tl.exp(-tl.abs(x))
    by_series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < LOG_SERIES_LIMIT, by_series, tl.log(1 + small))


@triton.jit
def load_normalised(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    heads = tl.load(places, mask, other=0.0).to(tl.float32)
    return heads * tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) + LENGTH_EPS)


@triton.jit(do_not_specialize=["decay_module", "step_bias_module", "rows", "slots", *POOL_SIZES])
def write_records(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    queries: tl.tensor,  # [tokens, KEY_HEADS, KEY_DIM] float32
    operands: tl.tensor,  # [tokens, KEY_HEADS, 2, KEY_DIM]: q and k in the activations' type, for the chunks' products
    records: tl.tensor,
    y: tl.tensor,
    decay_log: tl.tensor,
    decay_module: tl.tensor,
    step_bias: tl.tensor,
    step_bias_module: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    page_shift: tl.tensor,
    MODULES: tl.constexpr,
    HEADS: tl.constexpr,  # of values
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    QUERY_LENGTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,  # divides HEADS
    BLOCK: tl.constexpr,  # covers KEY_DIM and VALUE_DIM
) -> None:
    """Writes the step's records, queries and operands. Padding has none, and gets its output of zeros here.

    Grid: tokens, blocks of heads.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    index = token * HEADS + heads
    dims = tl.arange(0, BLOCK)[None, :]
    in_key = dims < KEY_DIM
    in_value = dims < VALUE_DIM
    if tl.load(rows + token) < 0:
        tl.store(y + index * VALUE_DIM + dims, tl.zeros((HEAD_BLOCK, BLOCK), y.dtype.element_ty), in_value)
        return

    key_heads = heads // (HEADS // KEY_HEADS)
    source = qkv + token * qkv_stride + dims
    q = load_normalised(source + key_heads * KEY_DIM, in_key) * QUERY_LENGTH
    k = load_normalised(source + (KEY_HEADS + key_heads) * KEY_DIM, in_key)
    v = tl.load(source + 2 * KEY_HEADS * KEY_DIM + heads * VALUE_DIM, in_value).to(tl.float32)

    slot = tl.load(slots + token)
    pages = page_table + slot * slot_pages
    dense_fields = directory + slot * MODULES * ENTRY_FIELDS + ENTRY_DENSE
    decay_change = tl.load(dense_fields + decay_module * ENTRY_FIELDS).broadcast_to(HEAD_BLOCK, 1)
    bias_change = tl.load(dense_fields + step_bias_module * ENTRY_FIELDS).broadcast_to(HEAD_BLOCK, 1)
    decay_rate = tl.exp(tl.load(decay_log + heads) + load_value(storage, pages, decay_change, heads, page_shift))
    bias = tl.load(step_bias + heads) + load_value(storage, pages, bias_change, heads, page_shift)
    b = tl.load(gates + token * gates_stride + heads).to(tl.float32)
    a = tl.load(gates + token * gates_stride + HEADS + heads).to(tl.float32)
    g = -decay_rate * softplus(a + bias)
    beta = 1 / (1 + tl.exp(-b))

    key_index = token * KEY_HEADS + key_heads
    first_sharer = in_key & (heads % (HEADS // KEY_HEADS) == 0)
    tl.store(queries + key_index * KEY_DIM + dims, q, first_sharer)
    operand = operands + key_index * 2 * KEY_DIM + dims
    tl.store(operand, q.to(operands.dtype.element_ty), first_sharer)
    tl.store(operand + KEY_DIM, k.to(operands.dtype.element_ty), first_sharer)

    record = records + index * RECORD
    tl.store(record + dims, k, in_key)
    tl.store(record + KEY_DIM + dims, v, in_value)
    places = tl.arange(0, TAIL_BLOCK)[None, :]
    tail = tl.where(places == G, g, 0.0) + tl.where(places == BETA, beta, 0.0)
    tl.store(record + KEY_DIM + VALUE_DIM + places, tail, places < RECORD - KEY_DIM - VALUE_DIM)


@triton.jit(do_not_specialize=SPAN_ARGUMENTS)
def keep_guesses(
    records: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    spans: tl.tensor,
    span_room: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,  # covers a record
) -> None:
    """Copies the records of each span's guesses to its state. Every strip must have read the earlier ones by now.

    Grid: 1, heads, lanes of spans.
    """
    head = tl.program_id(1)
    places = tl.arange(0, BLOCK)
    mask = places < RECORD
    span_index = tl.program_id(2)
    while is_span(spans, span_index, span_room):
        span = spans + span_index * SPAN_FIELDS
        drafted = tl.load(span + SPAN_DRAFTED)
        first_guess = (tl.load(span + SPAN_FIRST) + tl.load(span + SPAN_COUNT) - drafted).to(tl.int64)
        matrix = state_of_row(state, state_stride, span, row_table, row_pages) + head * HEAD_STRIDE
        for guess in range(drafted):
            record = tl.load(records + ((first_guess + guess) * HEADS + head) * RECORD + places, mask)
            tl.store(matrix + KEY_DIM * VALUE_DIM + guess * RECORD + places, record, mask)
        span_index += tl.num_programs(2)
