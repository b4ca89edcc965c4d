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
    SPAN_ROW,
)

# The places of a record's two numbers, after its k and v.
G = tl.constexpr(0)
BETA = tl.constexpr(1)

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
    head = tl.load(places, mask, other=0.0).to(tl.float32)
    return head * tl.rsqrt(tl.sum(head * head) + LENGTH_EPS)


@triton.jit
def state_of_row(
    state: tl.tensor, state_stride: tl.tensor, span: tl.tensor, row_table: tl.tensor, row_pages: tl.tensor
) -> tl.tensor:
    """Returns the address of the state of a span's row."""
    index = tl.load(row_table + tl.load(span + SPAN_ROW) * row_pages)
    return state + index.to(tl.int64) * state_stride


# The step's arrays move with its token count, so a kernel that knew their alignment would have many variants.
@triton.jit(do_not_specialize=["decay_module", "step_bias_module", "slots"])
def write_records(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    queries: tl.tensor,  # [tokens, HEADS, KEY_DIM] float32
    records: tl.tensor,
    decay_log: tl.tensor,
    decay_module: tl.tensor,
    step_bias: tl.tensor,
    step_bias_module: tl.tensor,
    slots: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    directory: tl.tensor,
    slot_pages: tl.tensor,
    MODULES: tl.constexpr,
    PAGE_SHIFT: tl.constexpr,
    HEADS: tl.constexpr,  # of values
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    QUERY_LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,  # covers KEY_DIM and VALUE_DIM
) -> None:
    """Writes the step's records, and its normalised queries.

    Grid: tokens, heads.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    dims = tl.arange(0, BLOCK)
    in_key = dims < KEY_DIM
    in_value = dims < VALUE_DIM
    source = qkv + token * qkv_stride + dims
    q = load_normalised(source + key_head * KEY_DIM, in_key) * QUERY_LENGTH
    k = load_normalised(source + (KEY_HEADS + key_head) * KEY_DIM, in_key)
    v = tl.load(source + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM, in_value).to(tl.float32)

    slot = tl.load(slots + token)
    pages = page_table + slot * slot_pages
    dense_fields = directory + slot * MODULES * ENTRY_FIELDS + ENTRY_DENSE
    decay_change = tl.load(dense_fields + decay_module * ENTRY_FIELDS)
    bias_change = tl.load(dense_fields + step_bias_module * ENTRY_FIELDS)
    decay_rate = tl.exp(tl.load(decay_log + head) + load_value(storage, pages, decay_change, head, PAGE_SHIFT))
    bias = tl.load(step_bias + head) + load_value(storage, pages, bias_change, head, PAGE_SHIFT)
    b = tl.load(gates + token * gates_stride + head).to(tl.float32)
    a = tl.load(gates + token * gates_stride + HEADS + head).to(tl.float32)

    record = records + (token * HEADS + head) * RECORD
    tl.store(queries + (token * HEADS + head) * KEY_DIM + dims, q, in_key)
    tl.store(record + dims, k, in_key)
    tl.store(record + KEY_DIM + dims, v, in_value)
    tl.store(record + KEY_DIM + VALUE_DIM + G, -decay_rate * softplus(a + bias))
    tl.store(record + KEY_DIM + VALUE_DIM + BETA, 1 / (1 + tl.exp(-b)))


@triton.jit(do_not_specialize=["spans"])
def keep_guesses(
    records: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    spans: tl.tensor,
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

    Grid: spans, heads.
    """
    span = spans + tl.program_id(0) * SPAN_FIELDS
    head = tl.program_id(1)
    drafted = tl.load(span + SPAN_DRAFTED)
    first_guess = (tl.load(span + SPAN_FIRST) + tl.load(span + SPAN_COUNT) - drafted).to(tl.int64)
    kept = state_of_row(state, state_stride, span, row_table, row_pages) + head * HEAD_STRIDE + KEY_DIM * VALUE_DIM
    places = tl.arange(0, BLOCK)
    mask = places <= KEY_DIM + VALUE_DIM + BETA
    for guess in range(drafted):
        record = tl.load(records + ((first_guess + guess) * HEADS + head) * RECORD + places, mask)
        tl.store(kept + guess * RECORD + places, record, mask)
