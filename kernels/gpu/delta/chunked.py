"""The delta rule for prompts, as products over a chunk of tokens at a time.

Let S be a head's matrix before a chunk, d[i] the decay from there through token i, and D[i, j] the decay after token j
through token i. Token i adds k[i] u[i]^T to the matrix, and its correction u[i] depends on the earlier ones:

    (I + L) U = beta * (V - d * K S),  where L[i, j] = beta[i] * D[i, j] * k[i]·k[j] for j < i
    outputs = d * Q S + (D * Q K^T) U
    S after the chunk = d[last] * S + (D[last] * K)^T U

Neither (I + L)^-1, the solver, nor D * Q K^T, the scores, depends on S, so all chunks compute them side by side.
Chunks are cut from the flat batch, which needs no list of them. Where several rows share one, both are block-diagonal.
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
from lorakeet.kernels.gpu.delta.recurrent import load_strip, store_strip
from lorakeet.kernels.gpu.delta.spans import SPAN_ARGUMENTS, is_span, state_of_row

CHUNK_SHIFT = tl.constexpr(5)
CHUNK = tl.constexpr(1 << CHUNK_SHIFT.value)  # tokens
LEAST_CHUNKED = tl.constexpr(16)  # A span with fewer certain tokens goes token by token.
STRIP = tl.constexpr(16)  # columns. A wider strip spills registers, and gives one prompt too few programs.


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns some columns of the rows at `starts`. A row that is not live reads as zeros."""
    return tl.load(starts[:, None] + columns[None, :], live[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    """`left` is rounded to the activations' type, which `right` has, but the sum is float32, as the state is."""
    return tl.dot(left.to(right.dtype), right, addend, input_precision="ieee")


@triton.jit
def multiply_finely(left: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A sum over similar tokens mostly cancels, so its operands are not rounded. Three TF32 products come close."""
    precision: tl.constexpr = "ieee" if DTYPE.is_fp32() else "tf32x3"
    return tl.dot(left, right, input_precision=precision)


@triton.jit
def invert_with_identity(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns (I + lower)^-1 for a strictly lower triangle, by doubling the size of the inverted diagonal blocks.

    The inverse of [[A, 0], [C, B]] has A^-1 and B^-1 on its diagonal, and -B^-1 C A^-1 in its corner.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, lower, 0.0)
    for shift in range(1, CHUNK_SHIFT):
        corners = tl.where(((i ^ j) >> shift) == 1, lower, 0.0)
        inverse -= multiply_finely(multiply_finely(inverse, corners, DTYPE), inverse, DTYPE)
    return inverse


@triton.jit
def meets_long_span(rows: tl.tensor, token_room: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Returns whether some LEAST_CHUNKED consecutive tokens of one row overlap the chunk."""
    lasts = chunk * CHUNK + tl.arange(0, 2 * CHUNK)
    firsts = lasts - (LEAST_CHUNKED - 1)
    overlaps = (firsts >= 0) & (firsts < (chunk + 1) * CHUNK) & (lasts < token_room)
    first_rows = tl.load(rows + firsts, overlaps, other=-1)
    last_rows = tl.load(rows + lasts, overlaps, other=-1)
    return tl.max(tl.where(first_rows == last_rows, first_rows, -1)) >= 0


@triton.jit(do_not_specialize=["rows", "token_room"])
def solve_chunks(
    operands: tl.tensor,
    records: tl.tensor,
    solvers: tl.tensor,  # [chunks, HEADS, CHUNK, CHUNK] float32
    scores: tl.tensor,  # likewise
    rows: tl.tensor,
    token_room: tl.tensor,  # the step's tokens, with padding
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """Writes the solver and scores of each chunk that `scan_chunks` may need.

    Grid: chunks, heads.
    """
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    if not meets_long_span(rows, token_room, chunk):
        return

    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    row = tl.load(rows + tokens, tokens < token_room, other=-1)
    live = row >= 0
    record = records + (tokens * HEADS + head) * RECORD
    operand = operands + (tokens * KEY_HEADS + key_head) * 2 * KEY_DIM
    dims = tl.arange(0, KEY_BLOCK)
    q = load_rows(operand, live, dims, KEY_DIM)
    k = load_rows(operand + KEY_DIM, live, dims, KEY_DIM)
    g = tl.load(record + KEY_DIM + VALUE_DIM + G, live, other=0.0)
    beta = tl.load(record + KEY_DIM + VALUE_DIM + BETA, live, other=0.0)

    # Each pair sums only the g between its tokens. A difference of running sums would lose digits after a large g.
    decays = tl.exp(tl.cumsum(tl.where(i > j, g[:, None], 0.0), 0))
    same_row = row[:, None] == row[None, :]
    out = (chunk * HEADS + head) * CHUNK * CHUNK + i * CHUNK + j
    matches = multiply(q, tl.trans(k))
    tl.store(scores + out, tl.where(same_row & (i >= j), matches * decays, 0.0))

    # One row's NaN would spread to the chunk's other rows in the inversion. It reaches its own row's outputs anyway.
    lower = multiply(k, tl.trans(k)) * decays * beta[:, None]
    is_number = lower == lower
    tl.store(solvers + out, invert_with_identity(tl.where(same_row & (i > j) & is_number, lower, 0.0), k.dtype))


@triton.jit
def take_in_chunk(
    strip: tl.tensor,
    operands: tl.tensor,  # Each of these five starts at this head's part for the chunk's first token.
    records: tl.tensor,
    solver: tl.tensor,
    scores: tl.tensor,
    y: tl.tensor,
    live: tl.tensor,  # The chunk's other tokens read as zeros, which change nothing.
    columns: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    """Writes a chunk's outputs, and returns the strip after it. The formulas are transposed, for fewer registers."""
    tokens = tl.arange(0, CHUNK)
    i = tokens[:, None]
    j = tokens[None, :]
    pairs = i * CHUNK + j
    both_live = live[:, None] & live[None, :]
    dims = tl.arange(0, strip.shape[1])
    index = tokens * HEADS
    record = records + index * RECORD
    operand = operands + tokens * KEY_HEADS * 2 * KEY_DIM
    g = tl.load(record + KEY_DIM + VALUE_DIM + G, live, other=0.0)
    beta = tl.load(record + KEY_DIM + VALUE_DIM + BETA, live, other=0.0)[None, :]
    decay_through = tl.exp(tl.sum(tl.where(j <= i, g[None, :], 0.0), 1))[None, :]
    decay_after = tl.exp(tl.sum(tl.where(j > i, g[None, :], 0.0), 1))[None, :]

    k = load_rows(operand + KEY_DIM, live, dims, KEY_DIM)
    v = load_rows(record + KEY_DIM, live, columns, VALUE_DIM)
    recalled = decay_through * multiply(strip, tl.trans(k))
    own_solver = tl.load(solver + pairs, both_live, other=0.0)
    corrections = multiply_finely(beta * (tl.trans(v) - recalled), tl.trans(own_solver), k.dtype)

    q = load_rows(operand, live, dims, KEY_DIM)
    outputs = decay_through * multiply(strip, tl.trans(q))
    own_scores = tl.load(scores + pairs, both_live, other=0.0)
    outputs += multiply_finely(corrections, tl.trans(own_scores), k.dtype)
    places = y + (index * VALUE_DIM)[None, :] + columns[:, None]
    tl.store(places, outputs.to(y.dtype.element_ty), live[None, :] & (columns < VALUE_DIM)[:, None])

    decayed = strip * tl.exp(tl.sum(g))
    return multiply(corrections * decay_after, k, decayed)


@triton.jit(do_not_specialize=SPAN_ARGUMENTS)
def scan_chunks(
    operands: tl.tensor,
    records: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    y: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    spans: tl.tensor,
    span_room: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """Runs the certain tokens of each span that has at least LEAST_CHUNKED of them.

    Grid: strips, heads, lanes of spans.
    """
    dims = tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    span_index = tl.program_id(2)
    while is_span(spans, span_index, span_room):
        span = spans + span_index * SPAN_FIELDS
        certain = tl.load(span + SPAN_COUNT) - tl.load(span + SPAN_DRAFTED)
        if certain >= LEAST_CHUNKED:
            matrix = state_of_row(state, state_stride, span, row_table, row_pages) + head * HEAD_STRIDE
            position = tl.load(span + SPAN_POSITION)
            accepted = tl.load(span + SPAN_ACCEPTED)
            strip = tl.trans(load_strip(matrix, position, accepted, dims, columns, KEY_DIM, VALUE_DIM, RECORD))

            first = tl.load(span + SPAN_FIRST)
            end = first + certain
            # Addresses that are worked out ahead of the loop would fill the registers, and spill.
            for chunk in tl.range(first // CHUNK, tl.cdiv(end, CHUNK), disable_licm=True):
                tokens = chunk * CHUNK + tl.arange(0, CHUNK)
                start = tl.cast(chunk, tl.int64) * CHUNK
                index = start * HEADS + head
                square = tl.cast(chunk * HEADS + head, tl.int64) * CHUNK * CHUNK
                strip = take_in_chunk(
                    strip,
                    operands=operands + (start * KEY_HEADS + key_head) * 2 * KEY_DIM,
                    records=records + index * RECORD,
                    solver=solvers + square,
                    scores=scores + square,
                    y=y + index * VALUE_DIM,
                    live=(tokens >= first) & (tokens < end),
                    columns=columns,
                    HEADS=HEADS,
                    KEY_HEADS=KEY_HEADS,
                    KEY_DIM=KEY_DIM,
                    VALUE_DIM=VALUE_DIM,
                    RECORD=RECORD,
                )
            store_strip(matrix, tl.trans(strip), dims, columns, KEY_DIM, VALUE_DIM)
        span_index += tl.num_programs(2)
