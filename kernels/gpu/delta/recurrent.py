"""The delta rule token by token, for decoding and for guesses.

The columns of a head's matrix do not affect each other, so a program keeps one strip of them in its registers.
"""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.constants import (
    SPAN_ACCEPTED,
    SPAN_COUNT,
    SPAN_DRAFTED,
    SPAN_FIELDS,
    SPAN_FIRST,
    SPAN_POSITION,
)
from lorakeet.kernels.gpu.delta.records import BETA, G
from lorakeet.kernels.gpu.delta.spans import SPAN_ARGUMENTS, is_span, state_of_row

STRIP = tl.constexpr(32)  # columns


@triton.jit
def take_in(
    strip: tl.tensor,
    record: tl.tensor,
    dims: tl.tensor,  # of the key, and so the strip's rows
    columns: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tensor:
    """Returns the strip after one more token."""
    k = tl.load(record + dims, dims < KEY_DIM, other=0.0)[:, None]
    v = tl.load(record + KEY_DIM + columns, columns < VALUE_DIM, other=0.0)
    g = tl.load(record + KEY_DIM + VALUE_DIM + G)
    beta = tl.load(record + KEY_DIM + VALUE_DIM + BETA)
    decayed = strip * tl.exp(g)
    correction = beta * (v - tl.sum(decayed * k, 0))
    return decayed + k * correction[None, :]


@triton.jit
def load_strip(
    matrix: tl.tensor,
    position: tl.tensor,
    accepted: tl.tensor,
    dims: tl.tensor,
    columns: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    """Returns the strip as it is before `position`, with `accepted` of the kept guesses taken in."""
    kept_dims = tl.where(position > 0, KEY_DIM, 0)
    mask = (dims < kept_dims)[:, None] & (columns < VALUE_DIM)[None, :]
    strip = tl.load(matrix + dims[:, None] * VALUE_DIM + columns[None, :], mask, other=0.0)
    for guess in range(accepted):
        strip = take_in(strip, matrix + KEY_DIM * VALUE_DIM + guess * RECORD, dims, columns, KEY_DIM, VALUE_DIM)
    return strip


@triton.jit
def store_strip(
    matrix: tl.tensor,
    strip: tl.tensor,
    dims: tl.tensor,
    columns: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    mask = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    tl.store(matrix + dims[:, None] * VALUE_DIM + columns[None, :], strip, mask)


@triton.jit(do_not_specialize=["least_chunked", *SPAN_ARGUMENTS])
def scan_tokens(
    queries: tl.tensor,
    records: tl.tensor,
    y: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    spans: tl.tensor,
    span_room: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    least_chunked: tl.tensor,  # `scan_chunks` has taken in the certain tokens of each span that has this many
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """Runs the tokens that `scan_chunks` has left. The state is stored before the first guess.

    Grid: strips, heads, lanes of spans.
    """
    dims = tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    span_index = tl.program_id(2)
    while is_span(spans, span_index, span_room):
        span = spans + span_index * SPAN_FIELDS
        count = tl.load(span + SPAN_COUNT)
        certain = count - tl.load(span + SPAN_DRAFTED)
        done = tl.where(certain >= least_chunked, certain, 0)
        if done < count:
            first = tl.load(span + SPAN_FIRST).to(tl.int64)
            matrix = state_of_row(state, state_stride, span, row_table, row_pages) + head * HEAD_STRIDE
            position = tl.load(span + SPAN_POSITION) + done
            accepted = tl.where(done > 0, 0, tl.load(span + SPAN_ACCEPTED))
            strip = load_strip(matrix, position, accepted, dims, columns, KEY_DIM, VALUE_DIM, RECORD)

            for offset in range(done, count):
                if offset == certain:
                    store_strip(matrix, strip, dims, columns, KEY_DIM, VALUE_DIM)
                token = first + offset
                index = token * HEADS + head
                strip = take_in(strip, records + index * RECORD, dims, columns, KEY_DIM, VALUE_DIM)
                q = tl.load(queries + (token * KEY_HEADS + key_head) * KEY_DIM + dims, dims < KEY_DIM, other=0.0)
                output = tl.sum(strip * q[:, None], 0)
                tl.store(y + index * VALUE_DIM + columns, output.to(y.dtype.element_ty), columns < VALUE_DIM)
            if count == certain:
                store_strip(matrix, strip, dims, columns, KEY_DIM, VALUE_DIM)
        span_index += tl.num_programs(2)
