"""Paged attention. The cache is [pages, KV heads, keys and values, PAGE tokens, head_dim]."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.quantized import from_fp8, to_fp8
from lorakeet.kernels.step import BLOCK_FIELDS, PAGE_TOKENS

PAGE, BLOCK_SIZE = tl.constexpr(PAGE_TOKENS), tl.constexpr(BLOCK_FIELDS)
# Finite, so that a row which sees no key in its split gives weight 0 instead of NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def store_cached(target: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor, FP8: tl.constexpr) -> None:
    tl.store(target, to_fp8(values.to(tl.float32) / scale) if FP8 else values, mask)


@triton.jit
def load_cached(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    stored = tl.load(source, mask, other=0)
    return from_fp8(stored).to(dtype) if FP8 else stored


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the formula in sigmoid cancels, so Taylor's series serves there."""
    square = x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, x * series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    rope: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    kv_scales: tl.tensor,
    page_table: tl.tensor,
    row_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Grid: tokens, blocks of q, k and v heads. Queries are rotated in place."""
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + token), tl.load(positions + token)
    if row >= 0:
        head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
        is_value, is_cached = head >= HEADS + KV_HEADS, (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
        page = tl.load(page_table + row * row_pages + position // PAGE).to(tl.int64)
        kv_head = head - HEADS - is_value.to(tl.int32) * KV_HEADS
        target = cache + (((page * KV_HEADS + kv_head) * 2 + is_value.to(tl.int32)) * PAGE + position % PAGE) * DIM
        scale = tl.load(kv_scales + head - HEADS, is_cached, other=1.0) if FP8 else 1.0
        if ROTATED > 0:
            half: tl.constexpr = ROTATED // 2
            pair = tl.arange(0, DIM_BLOCK // 2)[None, :]
            mask = (head < HEADS + 2 * KV_HEADS) & (pair < half)
            low = tl.load(source + pair, mask, other=0.0).to(tl.float32)
            high = tl.load(source + half + pair, mask, other=0.0).to(tl.float32)
            cos = tl.where(is_value, 1.0, tl.load(rope + token * ROTATED + pair, pair < half, other=0.0))
            sin = tl.where(is_value, 0.0, tl.load(rope + token * ROTATED + half + pair, pair < half, other=0.0))
            new_low = (low * cos - high * sin).to(qkv.dtype.element_ty)
            new_high = (high * cos + low * sin).to(qkv.dtype.element_ty)
            tl.store(source + pair, new_low, mask & (head < HEADS))
            tl.store(source + half + pair, new_high, mask & (head < HEADS))
            store_cached(target + pair, new_low, scale, mask & is_cached, FP8)
            store_cached(target + half + pair, new_high, scale, mask & is_cached, FP8)
        if ROTATED < DIM:
            rest = ROTATED + tl.arange(0, DIM_BLOCK)[None, :]
            unrotated = is_cached & (rest < DIM)
            store_cached(target + rest, tl.load(source + rest, unrotated, other=0.0), scale, unrotated, FP8)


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
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BEHIND: tl.constexpr,
    AHEAD: tl.constexpr,
    FP8: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Grid: blocks of queries, KV heads, splits of the context. The softmax is kept up as keys go by."""
    block, kv_head, split = blocks + tl.program_id(0) * BLOCK_SIZE, tl.program_id(1), tl.program_id(2)
    count, position = tl.load(block + 1), tl.load(block + 3)
    if count > 0:
        group: tl.constexpr = HEADS // KV_HEADS
        offset, head = tl.arange(0, QUERIES) // group, kv_head * group + tl.arange(0, QUERIES) % group
        token, dims = (tl.load(block) + offset).to(tl.int64), tl.arange(0, DIM_BLOCK)[None, :]
        mask = (offset < count)[:, None] & (dims < DIM)
        q = tl.load(qkv + ((token * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + dims, mask, other=0.0)
        pages = page_table + tl.load(block + 2) * row_pages
        begin = tl.maximum(position - BEHIND, 0) // KEYS * KEYS
        end = tl.minimum(position + count + AHEAD, tl.load(block + 4))
        share = tl.cdiv(end - begin, SPLITS * KEYS) * KEYS
        end = tl.minimum(end, begin + (split + 1) * share)
        key_scale = tl.load(kv_scales + kv_head) if FP8 else 1.0

        best = tl.full((QUERIES,), LOWEST, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        for first in range(begin + split * share, end, KEYS):
            seen = first + tl.arange(0, KEYS)
            page = tl.load(pages + seen // PAGE, seen < end, other=0).to(tl.int64)
            keys = cache + (((page * KV_HEADS + kv_head) * 2 * PAGE + seen % PAGE) * DIM)[:, None] + dims
            stored = (seen < end)[:, None] & (dims < DIM)
            scores = tl.dot(q, tl.trans(load_cached(keys, stored, q.dtype, FP8)), input_precision="ieee")
            if SOFTCAP is None:
                scores *= key_scale * (1.4426950408889634 * SCALE)
            else:
                scores = tanh(scores * (key_scale * (SCALE / SOFTCAP))) * (1.4426950408889634 * SOFTCAP)
            distance = seen[None, :] - (position + offset)[:, None]
            visible = (distance <= AHEAD) & (distance >= -BEHIND) & (seen < end)[None, :]
            scores = tl.where(visible, scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
            values = load_cached(keys + PAGE * DIM, stored, q.dtype, FP8)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
            total, best = total * fade + tl.sum(weights, 1), new_best

        if FP8:
            mixed *= tl.load(kv_scales + KV_HEADS + kv_head)
        total = tl.maximum(total, 1e-30)
        out = (token * HEADS + head) * SPLITS + split
        tl.store(y + (out * DIM)[:, None] + dims, (mixed / total[:, None]).to(y.dtype.element_ty), mask)
        if SPLITS > 1:
            tl.store(log_totals + out, best + tl.log2(total), offset < count)


@triton.jit
def join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Grid: tokens, heads."""
    if tl.load(rows + tl.program_id(0)) >= 0:
        out = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
        splits, dims = out * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIM_BLOCK)
        logs = tl.load(log_totals + splits)
        weights = tl.exp2(logs - tl.max(logs))
        values = tl.load(parts + splits[:, None] * DIM + dims[None, :], dims[None, :] < DIM, other=0.0)
        joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
        tl.store(y + out * DIM + dims, joined.to(y.dtype.element_ty), dims < DIM)
