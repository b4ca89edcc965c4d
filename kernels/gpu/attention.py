"""Paged attention. A long context may be split among several programs, whose results are then joined."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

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
from lorakeet.kernels.gpu.launching import (
    LEAST_DOT_SIZE,
    TERM_BLOCK_BYTES,
    Launch,
    count_splits,
    dot_size,
    optional,
)
from lorakeet.kernels.interface import FP8_CACHE, Heads
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import Step

# Both are finite, so that a query which sees no key in its split gives weight 0 instead of NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
LEAST_TOTAL = tl.constexpr(1e-30)

LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are multiplied by it, so that the softmax can use exp2.
TANH_SERIES_LIMIT = tl.constexpr(0.25)

TILE_BYTES = 16 << 10  # of queries, keys or values. A program has one tile of each in shared memory, or two.


@dataclass(frozen=True)
class TileSizes:
    most_splits: int = 16


CANDIDATES = tuple(TileSizes(most_splits) for most_splits in (8, 16))


def run(launch: Launch, sizes: TileSizes, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
    """Attends with queries that are already rotated, to a cache that holds this step's tokens too."""
    tokens = len(qkv)
    splits = 1
    if step.shape.query_block == 1:
        kv_heads = cache.shape[1]
        splits = count_splits(programs=len(step.blocks) * kv_heads, most=sizes.most_splits)
    y = qkv.new_empty((tokens, heads.count * heads.dim))
    log_totals = qkv.new_empty((tokens, heads.count, splits), dtype=torch.float32)
    if splits == 1:
        _attend_in_splits(launch, qkv, cache, heads, step, y=y, log_totals=log_totals)
        return y

    parts = qkv.new_empty((tokens, heads.count, splits, heads.dim), dtype=torch.float32)
    _attend_in_splits(launch, qkv, cache, heads, step, y=parts, log_totals=log_totals)
    launch(
        join_splits,
        grid=(tokens, heads.count),
        parts=parts,
        log_totals=log_totals,
        y=y,
        rows=step.rows,
        HEADS=heads.count,
        DIM=heads.dim,
        DIM_BLOCK=dot_size(heads.dim),
        SPLITS=splits,
    )
    return y


def _attend_in_splits(
    launch: Launch, qkv: Tensor, cache: Tensor, heads: Heads, step: Step, *, y: Tensor, log_totals: Tensor
) -> None:
    kv_heads = cache.shape[1]
    splits = log_totals.shape[2]
    dim_block = dot_size(heads.dim)
    head_bytes = dim_block * qkv.itemsize
    tile_heads = max(LEAST_DOT_SIZE, TILE_BYTES // head_bytes)
    is_oversized = tile_heads * head_bytes > TILE_BYTES
    block_queries = step.shape.query_block * heads.count // kv_heads
    tile_queries = min(tile_heads, dot_size(block_queries))
    launch(
        attend,
        grid=(len(step.blocks), kv_heads * ceil_div(block_queries, tile_queries), splits),
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        cache=cache,
        page_stride=cache.stride(0),
        y=y,
        log_totals=log_totals,
        blocks=step.blocks,
        kv_scales=optional(heads.kv_scales, stand_in=qkv),
        page_table=step.page_table,
        row_pages=step.page_table.shape[1],
        HEADS=heads.count,
        KV_HEADS=kv_heads,
        DIM=heads.dim,
        DIM_BLOCK=dim_block,
        QUERIES=tile_queries,
        KEYS=min(tile_heads, TERM_BLOCK_BYTES // qkv.itemsize),
        SCALE=heads.scale,
        SOFTCAP=heads.softcap,
        BEHIND=heads.behind,
        AHEAD=heads.ahead,
        FP8=cache.dtype == FP8_CACHE,
        SPLITS=splits,
        num_stages=1 if is_oversized else 2,
    )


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
    qkv_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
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
    QUERIES: tl.constexpr,  # in a tile
    KEYS: tl.constexpr,  # that are scored at once
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BEHIND: tl.constexpr,
    AHEAD: tl.constexpr,
    FP8: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attends with an online softmax, which rescales its sums whenever a higher score goes by.

    Grid: blocks of tokens, KV heads * tiles of a block's queries, splits of the context.
    """
    block = blocks + tl.program_id(0) * BLOCK_FIELDS
    kv_head = tl.program_id(1) % KV_HEADS
    first_query = tl.program_id(1) // KV_HEADS * QUERIES
    split = tl.program_id(2)
    count = tl.load(block + BLOCK_COUNT)
    first_position = tl.load(block + BLOCK_POSITION)

    # There is one query for each of the KV head's query heads, for each token. Padding has no tokens.
    group: tl.constexpr = HEADS // KV_HEADS
    if first_query < count * group:
        queries = first_query + tl.arange(0, QUERIES)
        in_block = queries // group
        head = kv_head * group + queries % group
        token = (tl.load(block + BLOCK_FIRST) + in_block).to(tl.int64)
        dims = tl.arange(0, DIM_BLOCK)[None, :]
        query_mask = (in_block < count)[:, None] & (dims < DIM)
        query_starts = token * qkv_stride + head * DIM
        q = tl.load(qkv + query_starts[:, None] + dims, query_mask, other=0.0)

        # Each split takes an equal share of the positions that some query of the block sees.
        pages = page_table + tl.load(block + BLOCK_ROW) * row_pages
        first_seen = tl.maximum(first_position - BEHIND, 0)
        window_begin = first_seen // KEYS * KEYS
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
            exists = (positions >= first_seen) & (positions < end)  # An earlier page may have been given away.
            page = tl.load(pages + positions // PAGE_TOKENS, exists, other=0).to(tl.int64)
            key_starts = page * page_stride + (kv_head * 2 * PAGE_TOKENS + positions % PAGE_TOKENS) * DIM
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
