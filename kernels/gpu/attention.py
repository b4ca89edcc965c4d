"""Paged attention. A long context may be split among several programs, whose results are then joined."""

import math

import triton
import triton.language as tl

from lorakeet.kernels.gpu.constants import (
    BLOCK_COUNT,
    BLOCK_FIELDS,
    BLOCK_FIRST,
    BLOCK_LENGTH,
    BLOCK_POSITION,
    BLOCK_ROW,
    PAGE_TOKENS,
)
from lorakeet.kernels.gpu.kv_cache import load_cached

# Both are finite, so that a query which sees no key in its split gives weight 0 instead of NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
LEAST_TOTAL = tl.constexpr(1e-30)

LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are multiplied by it, so that the softmax can use exp2.
TANH_SERIES_LIMIT = tl.constexpr(0.25)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the formula in sigmoid loses its digits to cancellation, so Taylor's series serves there."""
    square = x * x
    by_series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    by_sigmoid = 2 * tl.sigmoid(2 * x) - 1
    return tl.where(square < TANH_SERIES_LIMIT * TANH_SERIES_LIMIT, by_series, by_sigmoid)


@triton.jit
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    y: tl.tensor,  # [tokens, HEADS, SPLITS, DIM]
    log_totals: tl.tensor,  # [tokens, HEADS, SPLITS] float32, to base 2; used when SPLITS > 1
    blocks: tl.tensor,
    kv_scales: tl.tensor,
    page_table: tl.tensor,
    row_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,  # covers a block's tokens times the query heads of one KV head
    KEYS: tl.constexpr,  # that are scored at once
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BEHIND: tl.constexpr,
    AHEAD: tl.constexpr,
    FP8: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attends with an online softmax, which rescales its sums whenever a higher score goes by.

    Grid: blocks of queries, KV heads, splits of the context.
    """
    block = blocks + tl.program_id(0) * BLOCK_FIELDS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    count = tl.load(block + BLOCK_COUNT)
    first_position = tl.load(block + BLOCK_POSITION)
    if count > 0:  # It is not padding.
        # There is one query for each of the KV head's query heads, for each token.
        group: tl.constexpr = HEADS // KV_HEADS
        in_block = tl.arange(0, QUERIES) // group
        head = kv_head * group + tl.arange(0, QUERIES) % group
        token = (tl.load(block + BLOCK_FIRST) + in_block).to(tl.int64)
        dims = tl.arange(0, DIM_BLOCK)[None, :]
        query_mask = (in_block < count)[:, None] & (dims < DIM)
        query_starts = (token * (HEADS + 2 * KV_HEADS) + head) * DIM
        q = tl.load(qkv + query_starts[:, None] + dims, query_mask, other=0.0)

        # Each split takes an equal share of the positions that some query of the block sees.
        pages = page_table + tl.load(block + BLOCK_ROW) * row_pages
        window_begin = tl.maximum(first_position - BEHIND, 0) // KEYS * KEYS
        window_end = tl.minimum(first_position + count + AHEAD, tl.load(block + BLOCK_LENGTH))
        share = tl.cdiv(window_end - window_begin, SPLITS * KEYS) * KEYS
        begin = window_begin + split * share
        end = tl.minimum(window_end, begin + share)
        key_scale = tl.load(kv_scales + kv_head) if FP8 else 1.0

        best = tl.full((QUERIES,), LOWEST_SCORE, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        for first_key in range(begin, end, KEYS):
            positions = first_key + tl.arange(0, KEYS)
            exists = positions < end
            page = tl.load(pages + positions // PAGE_TOKENS, exists, other=0).to(tl.int64)
            key_starts = ((page * KV_HEADS + kv_head) * 2 * PAGE_TOKENS + positions % PAGE_TOKENS) * DIM
            key_places = cache + key_starts[:, None] + dims
            key_mask = exists[:, None] & (dims < DIM)
            keys = load_cached(key_places, key_mask, q.dtype, FP8)

            scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
            if SOFTCAP is None:
                scores *= key_scale * (LOG2_E * SCALE)
            else:
                scores = tanh(scores * (key_scale * (SCALE / SOFTCAP))) * (LOG2_E * SOFTCAP)
            distance = positions[None, :] - (first_position + in_block)[:, None]
            visible = (distance <= AHEAD) & (distance >= -BEHIND) & exists[None, :]
            scores = tl.where(visible, scores, float("-inf"))

            new_best = tl.maximum(best, tl.max(scores, 1))
            weights = tl.exp2(scores - new_best[:, None])
            rescale = tl.exp2(best - new_best)
            values = load_cached(key_places + PAGE_TOKENS * DIM, key_mask, q.dtype, FP8)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
            total = total * rescale + tl.sum(weights, 1)
            best = new_best

        if FP8:
            mixed *= tl.load(kv_scales + KV_HEADS + kv_head)
        total = tl.maximum(total, LEAST_TOTAL)
        out = (token * HEADS + head) * SPLITS + split
        tl.store(y + (out * DIM)[:, None] + dims, (mixed / total[:, None]).to(y.dtype.element_ty), query_mask)
        if SPLITS > 1:
            tl.store(log_totals + out, best + tl.log2(total), in_block < count)


@triton.jit
def join_splits(
    parts: tl.tensor,  # what `attend` wrote to its y
    log_totals: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Averages the splits' results, each weighted by its softmax's denominator.

    Grid: tokens, heads.
    """
    token = tl.program_id(0)
    if tl.load(rows + token) >= 0:  # It is not padding.
        out = token.to(tl.int64) * HEADS + tl.program_id(1)
        splits = out * SPLITS + tl.arange(0, SPLITS)
        dims = tl.arange(0, DIM_BLOCK)
        logs = tl.load(log_totals + splits)
        weights = tl.exp2(logs - tl.max(logs))
        values = tl.load(parts + splits[:, None] * DIM + dims[None, :], dims[None, :] < DIM, other=0.0)
        joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
        tl.store(y + out * DIM + dims, joined.to(y.dtype.element_ty), dims < DIM)
