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
from lorakeet.kernels.gpu.delta.records import BETA, G, state_of_row
from lorakeet.kernels.gpu.delta.recurrent import load_strip, store_strip

CHUNK_SHIFT = tl.constexpr(5)
CHUNK = tl.constexpr(1 << CHUNK_SHIFT.value)  # tokens
STRIP = tl.constexpr(16)  # columns. A wider strip spills registers, and gives one prompt too few programs.


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns some columns of the rows at `starts`. A row that is not live reads as zeros."""
    return tl.load(starts[:, None] + columns[None, :], live[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr, addend: tl.tensor = None) -> tl.tensor:
    """The operands are rounded to the activations' type, but the sum is float32, as the state is."""
    return tl.dot(left.to(DTYPE), right.to(DTYPE), addend, input_precision="ieee")


@triton.jit
def multiply_finely(left: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A sum over similar tokens mostly cancels, so its operands are not rounded. Three TF32 products come close."""
    precision: tl.constexpr = "ieee" if DTYPE.is_fp32() else "tf32x3"
    return tl.dot(left, right, input_precision=precision)


@triton.jit
def invert_with_identity(lower: tl.tensor) -> tl.tensor:
    """Returns (I + lower)^-1 for a strictly lower triangle, by doubling the size of the inverted diagonal blocks.

    The inverse of [[A, 0], [C, B]] has A^-1 and B^-1 on its diagonal, and -B^-1 C A^-1 in its corner.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, lower, 0.0)
    for shift in range(1, CHUNK_SHIFT):
        corners = tl.where(((i ^ j) >> shift) == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["rows", "token_count"])
def solve_chunks(
    queries: tl.tensor,
    records: tl.tensor,
    solvers: tl.tensor,  # [chunks, HEADS, CHUNK, CHUNK] float32
    scores: tl.tensor,  # likewise
    rows: tl.tensor,
    token_count: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,  # of the products' operands
) -> None:
    """Writes each chunk's solver and scores.

    Grid: chunks, heads.
    """
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    live = tokens < token_count
    index = tokens * HEADS + head
    record = records + index * RECORD
    dims = tl.arange(0, KEY_BLOCK)
    q = load_rows(queries + index * KEY_DIM, live, dims, KEY_DIM)
    k = load_rows(record, live, dims, KEY_DIM)
    g = tl.load(record + KEY_DIM + VALUE_DIM + G, live, other=0.0)
    beta = tl.load(record + KEY_DIM + VALUE_DIM + BETA, live, other=0.0)
    row = tl.load(rows + tokens, live, other=-1)

    # Each pair sums only the g between its tokens. A difference of running sums would lose digits after a large g.
    decays = tl.exp(tl.cumsum(tl.where(i > j, g[:, None], 0.0), 0))
    same_row = row[:, None] == row[None, :]
    out = (chunk * HEADS + head) * CHUNK * CHUNK + i * CHUNK + j
    matches = multiply(q, tl.trans(k), DTYPE)
    tl.store(scores + out, tl.where(same_row & (i >= j), matches * decays, 0.0))

    # One row's NaN would spread to the chunk's other rows in the inversion. It reaches its own row's outputs anyway.
    lower = multiply(k, tl.trans(k), DTYPE) * decays * beta[:, None]
    is_number = lower == lower
    tl.store(solvers + out, invert_with_identity(tl.where(same_row & (i > j) & is_number, lower, 0.0)))


@triton.jit(do_not_specialize=["spans", "least_chunked"])
def scan_chunks(
    queries: tl.tensor,
    records: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    y: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    spans: tl.tensor,
    row_table: tl.tensor,
    row_pages: tl.tensor,
    least_chunked: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,  # of the products' operands
) -> None:
    """Runs the certain tokens of each span that has at least `least_chunked` of them.

    The formulas are transposed here, which takes fewer registers.

    Grid: spans, heads, strips.
    """
    span = spans + tl.program_id(0) * SPAN_FIELDS
    head = tl.program_id(1)
    first = tl.load(span + SPAN_FIRST)
    certain = tl.load(span + SPAN_COUNT) - tl.load(span + SPAN_DRAFTED)
    if certain >= least_chunked:
        dims = tl.arange(0, KEY_BLOCK)
        columns = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
        matrix = state_of_row(state, state_stride, span, row_table, row_pages) + head * HEAD_STRIDE
        position = tl.load(span + SPAN_POSITION)
        accepted = tl.load(span + SPAN_ACCEPTED)
        strip = tl.trans(load_strip(matrix, position, accepted, dims, columns, KEY_DIM, VALUE_DIM, RECORD))

        i = tl.arange(0, CHUNK)[:, None]
        j = tl.arange(0, CHUNK)[None, :]
        end = first + certain
        for chunk in range(first // CHUNK, tl.cdiv(end, CHUNK)):
            # The chunk's other tokens read as zeros, which change nothing.
            tokens = chunk * CHUNK + tl.arange(0, CHUNK)
            live = (tokens >= first) & (tokens < end)
            both_live = live[:, None] & live[None, :]
            pairs = tl.cast(chunk * HEADS + head, tl.int64) * CHUNK * CHUNK + i * CHUNK + j
            index = tokens.to(tl.int64) * HEADS + head
            record = records + index * RECORD
            g = tl.load(record + KEY_DIM + VALUE_DIM + G, live, other=0.0)
            beta = tl.load(record + KEY_DIM + VALUE_DIM + BETA, live, other=0.0)[None, :]
            decay_through = tl.exp(tl.sum(tl.where(j <= i, g[None, :], 0.0), 1))[None, :]
            decay_after = tl.exp(tl.sum(tl.where(j > i, g[None, :], 0.0), 1))[None, :]

            k = load_rows(record, live, dims, KEY_DIM)
            v = load_rows(record + KEY_DIM, live, columns, VALUE_DIM)
            recalled = decay_through * multiply(strip, tl.trans(k), DTYPE)
            solver = tl.load(solvers + pairs, both_live, other=0.0)
            corrections = multiply_finely(beta * (tl.trans(v) - recalled), tl.trans(solver), DTYPE)

            q = load_rows(queries + index * KEY_DIM, live, dims, KEY_DIM)
            outputs = decay_through * multiply(strip, tl.trans(q), DTYPE)
            own_scores = tl.load(scores + pairs, both_live, other=0.0)
            outputs += multiply_finely(corrections, tl.trans(own_scores), DTYPE)
            places = y + (index * VALUE_DIM)[None, :] + columns[:, None]
            tl.store(places, outputs.to(y.dtype.element_ty), live[None, :] & (columns < VALUE_DIM)[:, None])

            decayed = strip * tl.exp(tl.sum(g))
            strip = multiply(corrections * decay_after, k, DTYPE, decayed)
        store_strip(matrix, tl.trans(strip), dims, columns, KEY_DIM, VALUE_DIM)
