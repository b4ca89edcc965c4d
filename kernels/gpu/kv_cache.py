"""Writes and reads the KV cache, which is [pages, KV heads, keys and values, PAGE_TOKENS, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.constants import PAGE_TOKENS
from lorakeet.kernels.gpu.fp8 import from_fp8, to_fp8
from lorakeet.kernels.gpu.launching import (
    Launch,
    dot_size,
    optional,
)
from lorakeet.kernels.interface import FP8_CACHE, Heads
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import Step

MOST_HEADS = 16  # that one program takes
MOST_VALUES = 2048  # in those heads together

# A page table's width, and so where a later group's table starts, are settled only when the cache is sized.
PAGE_TABLE_ARGUMENTS = ("page_table", "row_pages")


def run(launch: Launch, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> None:
    """Rotates the queries in place, and stores the keys and values if the layer has any."""
    if heads.rope is None and not heads.stores:
        return
    kv_heads = cache.shape[1] if heads.stores else 0
    rope = None if heads.rope is None else step.ropes[heads.rope]
    dim_block = dot_size(heads.dim)
    head_block = min(MOST_HEADS, ceil_div(MOST_VALUES, dim_block))
    launch(
        rotate_and_store,
        grid=(len(qkv), ceil_div(heads.count + 2 * kv_heads, head_block)),
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        cache=cache,
        page_stride=cache.stride(0),
        rope=optional(rope, stand_in=qkv),
        rows=step.rows,
        positions=step.positions,
        kv_scales=optional(heads.kv_scales, stand_in=qkv),
        page_table=step.page_table,
        row_pages=step.page_table.shape[1],
        HEADS=heads.count,
        KV_HEADS=kv_heads,
        DIM=heads.dim,
        ROTATED=0 if rope is None else rope.shape[1],
        HEAD_BLOCK=head_block,
        DIM_BLOCK=dim_block,
        FP8=cache.dtype == FP8_CACHE,
    )


@triton.jit
def store_cached(target: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor, FP8: tl.constexpr) -> None:
    if FP8:
        tl.store(target, to_fp8(values.to(tl.float32) / scale), mask)
    else:
        tl.store(target, values, mask)


@triton.jit
def load_cached(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """Returns keys or values as `dtype`. The caller applies an FP8 cache's scale."""
    stored = tl.load(source, mask, other=0)
    return from_fp8(stored).to(dtype) if FP8 else stored


@triton.jit
def load_fp8_pairs(
    heads: tl.tensor, exists: tl.tensor, dtype: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the heads at some addresses as `dtype`. DIM must be even.

    A product takes the values transposed. Loaded as single bytes, they would come from shared memory one at a time.
    """
    pair = tl.arange(0, DIM_BLOCK // 2)[None, :]
    places = heads.to(tl.pointer_type(tl.int16))[:, None] + pair
    pairs = tl.load(places, exists[:, None] & (pair < DIM // 2), other=0)
    even = from_fp8(pairs.to(tl.int8)).to(dtype)
    odd = from_fp8((pairs >> 8).to(tl.int8)).to(dtype)
    return tl.interleave(even, odd)


@triton.jit(do_not_specialize=PAGE_TABLE_ARGUMENTS)
def rotate_and_store(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    rope: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    kv_scales: tl.tensor,
    page_table: tl.tensor,
    row_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # in `qkv`, so 0 if it has only queries
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,  # how many values of a head RoPE turns
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to the cache.

    Grid: tokens, blocks of heads. A token has its query heads, then its key heads, then its value heads.
    """
    all_heads: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    if row >= 0:  # It is not padding.
        head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        is_query = head < HEADS
        is_value = head >= HEADS + KV_HEADS
        is_cached = (head >= HEADS) & (head < all_heads)
        source = qkv + token * qkv_stride + head * DIM

        page = tl.load(page_table + row * row_pages + position // PAGE_TOKENS).to(tl.int64)
        side = is_value.to(tl.int32)  # the index on the cache's axis of keys and values
        kv_head = head - HEADS - side * KV_HEADS
        target = cache + page * page_stride + ((kv_head * 2 + side) * PAGE_TOKENS + position % PAGE_TOKENS) * DIM
        scale = tl.load(kv_scales + head - HEADS, is_cached, other=1.0) if FP8 else 1.0

        if ROTATED > 0:
            pairs: tl.constexpr = ROTATED // 2
            pair = tl.arange(0, DIM_BLOCK // 2)[None, :]
            mask = (head < all_heads) & (pair < pairs)
            low = tl.load(source + pair, mask, other=0.0).to(tl.float32)
            high = tl.load(source + pairs + pair, mask, other=0.0).to(tl.float32)
            # Values are turned by an angle of 0.
            angles = rope + token * ROTATED
            cos = tl.where(is_value, 1.0, tl.load(angles + pair, pair < pairs, other=0.0))
            sin = tl.where(is_value, 0.0, tl.load(angles + pairs + pair, pair < pairs, other=0.0))
            new_low = (low * cos - high * sin).to(qkv.dtype.element_ty)
            new_high = (high * cos + low * sin).to(qkv.dtype.element_ty)
            tl.store(source + pair, new_low, mask & is_query)
            tl.store(source + pairs + pair, new_high, mask & is_query)
            store_cached(target + pair, new_low, scale, mask & is_cached, FP8)
            store_cached(target + pairs + pair, new_high, scale, mask & is_cached, FP8)

        if ROTATED < DIM:
            rest = ROTATED + tl.arange(0, DIM_BLOCK)[None, :]
            rest_mask = is_cached & (rest < DIM)
            unrotated = tl.load(source + rest, rest_mask, other=0.0)
            store_cached(target + rest, unrotated, scale, rest_mask, FP8)
