"""Paged attention over a step's work items. The parts of a long context go to several programs, and are then joined."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.attention_work import LEAST_PART_KEYS, scratch_rows
from lorakeet.kernels.gpu.constants import (
    BLOCK_COUNT,
    BLOCK_FIELDS,
    BLOCK_FIRST,
    BLOCK_LENGTH,
    BLOCK_POSITION,
    BLOCK_ROW,
    ITEM_BLOCK,
    ITEM_FIELDS,
    ITEM_PART,
    ITEM_PARTS,
    ITEM_SCRATCH,
    JOIN_BLOCK,
    JOIN_FIELDS,
    JOIN_PARTS,
    JOIN_SCRATCH,
    JOIN_TOKEN,
    MOST_PARTS,
    PAGE_TOKENS,
)
from lorakeet.kernels.gpu.kv_cache import PAGE_TABLE_ARGUMENTS, load_cached, load_fp8_pairs
from lorakeet.kernels.gpu.launching import LEAST_DOT_SIZE, MOST_REGISTERS, Launch, dot_size, optional
from lorakeet.kernels.interface import FP8_CACHE, UNLIMITED, Heads
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import Step

# Both are finite, so that a query which sees no key in its part gives weight 0 instead of NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
LEAST_TOTAL = tl.constexpr(1e-30)

LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are multiplied by it, so that the softmax can use exp2.
TANH_SERIES_LIMIT = tl.constexpr(0.25)

TILE_BYTES = 16 << 10  # of queries, keys or values. A program has one tile of each in shared memory, or two.

# Stages of a pipeline. A tile takes two: one loads its pages' numbers, and the next its keys and values.
ONE_TILE_AHEAD = 3
TWO_TILES_AHEAD = 5

JOIN_VALUES = 4096  # that a joining program loads at once
JOIN_PROGRAMS = 64  # for each head


@dataclass(frozen=True)
class TileSizes:
    part_keys: int = 256  # the fewest keys that are worth a program of their own
    key_bytes: int = 128  # the most keys that are scored at once, times the size of a number
    decode_stages: int = ONE_TILE_AHEAD

    def __post_init__(self) -> None:
        if not LEAST_PART_KEYS <= self.part_keys <= UNLIMITED:
            raise ValueError(f"part_keys must be from {LEAST_PART_KEYS} to {UNLIMITED}, not {self.part_keys}")
        if self.key_bytes not in (64, 128):
            raise ValueError(f"key_bytes must be 64 or 128, not {self.key_bytes}")
        if not 1 <= self.decode_stages <= TWO_TILES_AHEAD:
            raise ValueError(f"decode_stages must be from 1 to {TWO_TILES_AHEAD}, not {self.decode_stages}")


CANDIDATES = (
    TileSizes(),
    TileSizes(part_keys=128),
    TileSizes(part_keys=512),
    TileSizes(decode_stages=2),
    TileSizes(part_keys=512, decode_stages=TWO_TILES_AHEAD),
    TileSizes(key_bytes=64, decode_stages=TWO_TILES_AHEAD),
)


def run(launch: Launch, sizes: TileSizes, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
    """Attends with queries that are already rotated, to a cache that holds this step's tokens too. Padding gives 0."""
    tokens = len(qkv)
    dim_block = dot_size(heads.dim)
    rows = scratch_rows(tokens, step.shape.query_block)
    y = qkv.new_empty((tokens, heads.count * heads.dim))
    shared = {
        "y": y,
        "partials": qkv.new_empty((rows, heads.count, heads.dim), dtype=torch.float32),
        "log_totals": qkv.new_empty((rows, heads.count), dtype=torch.float32),
        "blocks": step.blocks,
        "HEADS": heads.count,
        "DIM": heads.dim,
        "DIM_BLOCK": dim_block,
        "BEHIND": heads.behind,
        "AHEAD": heads.ahead,
        "PART_KEYS": sizes.part_keys,
    }
    _launch_attend(launch, sizes, qkv, cache, heads, step, shared)
    launch(
        join_parts,
        grid=(min(tokens, JOIN_PROGRAMS), heads.count),
        **shared,
        joins=step.work.joins,
        join_count=step.work.join_count,
        token_count=step.segments.token_count,
        padded_tokens=tokens,
        PARTS=min(MOST_PARTS.value, ceil_div(JOIN_VALUES, dim_block)),
    )
    return y


class _Tiling(NamedTuple):
    """How a program goes through a work item. The fields are those of `attend`."""

    queries: int
    few_queries: int
    keys: int
    stages: int
    few_stages: int


def _tiling(sizes: TileSizes, *, dim: int, itemsize: int, group: int, query_block: int) -> _Tiling:
    head_bytes = dot_size(dim) * itemsize
    tile_heads = max(LEAST_DOT_SIZE, TILE_BYTES // head_bytes)
    queries = min(tile_heads, dot_size(query_block * group))
    few_queries = min(queries, dot_size(group))
    keys = min(tile_heads, sizes.key_bytes // itemsize)
    if tile_heads * head_bytes > TILE_BYTES:  # Shared memory has no room to load ahead.
        return _Tiling(queries, few_queries, keys, stages=1, few_stages=1)
    if query_block == 1:
        return _Tiling(queries, few_queries, keys, stages=sizes.decode_stages, few_stages=sizes.decode_stages)
    if dim != dot_size(dim):  # The padding's masks take registers, which a high tile cannot spare.
        keys = max(LEAST_DOT_SIZE, keys // 2)
    # The high tile's shared memory leaves room for few programs, so the low one uses it to load further ahead.
    return _Tiling(queries, few_queries, keys, stages=ONE_TILE_AHEAD, few_stages=TWO_TILES_AHEAD)


def _launch_attend(
    launch: Launch, sizes: TileSizes, qkv: Tensor, cache: Tensor, heads: Heads, step: Step, shared: dict[str, Any]
) -> None:
    kv_heads = cache.shape[1]
    group = heads.count // kv_heads
    query_block = step.shape.query_block
    tiling = _tiling(sizes, dim=heads.dim, itemsize=qkv.itemsize, group=group, query_block=query_block)
    query_tiles = ceil_div(query_block * group, tiling.queries)
    launch(
        attend,
        grid=(len(step.work.items) * query_tiles * kv_heads,),
        **shared,
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        cache=cache,
        page_stride=cache.stride(0),
        items=step.work.items,
        kv_scales=optional(heads.kv_scales, stand_in=qkv),
        sinks=optional(heads.sinks, stand_in=qkv),
        page_table=step.page_table,
        row_pages=step.page_table.shape[1],
        KV_HEADS=kv_heads,
        QUERY_TILES=query_tiles,
        QUERIES=tiling.queries,
        FEW_QUERIES=tiling.few_queries,
        KEYS=tiling.keys,
        STAGES=tiling.stages,
        FEW_STAGES=tiling.few_stages,
        SCALE=heads.scale,
        SOFTCAP=heads.softcap,
        HAS_SINKS=heads.sinks is not None,
        FP8=cache.dtype == FP8_CACHE,
        maxnreg=None if query_block == 1 else MOST_REGISTERS,
    )


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the formula in sigmoid loses its digits to cancellation, so Taylor's series serves there."""
    square = x * x
    by_series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    by_sigmoid = 2 * tl.sigmoid(2 * x) - 1
    return tl.where(square < TANH_SERIES_LIMIT * TANH_SERIES_LIMIT, by_series, by_sigmoid)


@triton.jit
def window_of(
    block: tl.tensor, planned_parts: tl.tensor, BEHIND: tl.constexpr, AHEAD: tl.constexpr, PART_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the positions [begin, end) that some query of a block sees, and into how many parts they are cut."""
    position = tl.load(block + BLOCK_POSITION)
    begin = tl.maximum(position - BEHIND, 0)
    end = tl.minimum(position + tl.load(block + BLOCK_COUNT) + AHEAD, tl.load(block + BLOCK_LENGTH))
    parts = tl.minimum(tl.maximum((end - begin) // PART_KEYS, 1), planned_parts)
    return begin, end, parts


@triton.jit(do_not_specialize=PAGE_TABLE_ARGUMENTS)
def attend(
    y: tl.tensor,  # [tokens, HEADS, DIM], for the blocks that are in one part
    partials: tl.tensor,  # [scratch rows, HEADS, DIM] float32, for the others
    log_totals: tl.tensor,  # [scratch rows, HEADS] float32, to base 2
    blocks: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    items: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    row_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BEHIND: tl.constexpr,
    AHEAD: tl.constexpr,
    PART_KEYS: tl.constexpr,
    QUERY_TILES: tl.constexpr,  # in a full block
    QUERIES: tl.constexpr,  # in a tile
    FEW_QUERIES: tl.constexpr,  # in the lower tile that serves a decoding row
    KEYS: tl.constexpr,  # that are scored at once
    STAGES: tl.constexpr,  # of the pipeline that loads them
    FEW_STAGES: tl.constexpr,  # the same for the lower tile
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Attends with an online softmax, which rescales its sums whenever a higher score goes by.

    Grid: work items * tiles of a block's queries * KV heads.
    """
    program = tl.program_id(0)
    item = items + program // (QUERY_TILES * KV_HEADS) * ITEM_FIELDS
    planned_parts = tl.load(item + ITEM_PARTS)
    if planned_parts == 0:  # It is padding.
        return

    # There is one query for each of the KV head's query heads, for each token.
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head = program % KV_HEADS
    first_query = program // KV_HEADS % QUERY_TILES * QUERIES
    block = blocks + tl.load(item + ITEM_BLOCK) * BLOCK_FIELDS
    count = tl.load(block + BLOCK_COUNT)
    queries_left = count * group - first_query
    part = tl.load(item + ITEM_PART)
    window_begin, window_end, parts = window_of(block, planned_parts, BEHIND, AHEAD, PART_KEYS)
    if (queries_left <= 0) | (part >= parts):
        return

    first_tile = window_begin // KEYS
    key_tiles = tl.cdiv(window_end, KEYS) - first_tile
    begin = (first_tile + key_tiles * part // parts) * KEYS
    end = (first_tile + key_tiles * (part + 1) // parts) * KEYS
    first_token = tl.load(block + BLOCK_FIRST)
    first_position = tl.load(block + BLOCK_POSITION)
    pages = page_table + tl.load(block + BLOCK_ROW) * row_pages
    key_scale = tl.load(kv_scales + kv_head) if FP8 else 1.0

    # The rest is compiled for both heights of tile, so that a decoding row costs no more beside a prompt.
    wanted_height = tl.where(queries_left <= FEW_QUERIES, FEW_QUERIES, QUERIES)
    for height in tl.static_range(FEW_QUERIES, QUERIES + 1, max(1, QUERIES - FEW_QUERIES)):
        if wanted_height == height:
            queries = first_query + tl.arange(0, height)
            in_block = queries // group
            head = kv_head * group + queries % group
            token = (first_token + in_block).to(tl.int64)
            dims = tl.arange(0, DIM_BLOCK)[None, :]
            query_mask = (in_block < count)[:, None] & (dims < DIM)
            q = tl.load(qkv + (token * qkv_stride + head * DIM)[:, None] + dims, query_mask, other=0.0)

            best = tl.full((height,), LOWEST_SCORE, tl.float32)
            total = tl.zeros((height,), tl.float32)
            if HAS_SINKS and part == 0:  # A sink is a first key that has no value.
                best = tl.load(sinks + head) * LOG2_E
                total += 1
            mixed = tl.zeros((height, DIM_BLOCK), tl.float32)
            for first_key in tl.range(begin, end, KEYS, num_stages=STAGES if height == QUERIES else FEW_STAGES):
                positions = first_key + tl.arange(0, KEYS)
                # A page behind the window may have been given away.
                exists = (positions >= window_begin) & (positions < window_end)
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
                if FP8 and DIM % 2 == 0:
                    values = load_fp8_pairs(cache + key_starts + PAGE_TOKENS * DIM, exists, q.dtype, DIM, DIM_BLOCK)
                else:
                    values = load_cached(key_places + PAGE_TOKENS * DIM, key_mask, q.dtype, FP8)
                mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
                total = total * rescale + tl.sum(weights, 1)
                best = new_best

            if FP8:
                mixed *= tl.load(kv_scales + KV_HEADS + kv_head)
            total = tl.maximum(total, LEAST_TOTAL)
            mixed /= total[:, None]
            if parts == 1:
                tl.store(y + ((token * HEADS + head) * DIM)[:, None] + dims, mixed.to(y.dtype.element_ty), query_mask)
            else:
                scratch_row = tl.load(item + ITEM_SCRATCH) + in_block * planned_parts + part
                out = scratch_row * HEADS + head
                tl.store(partials + (out * DIM)[:, None] + dims, mixed, query_mask)
                tl.store(log_totals + out, best + tl.log2(total), in_block < count)


@triton.jit(do_not_specialize=["padded_tokens"])
def join_parts(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    blocks: tl.tensor,
    joins: tl.tensor,
    join_count: tl.tensor,
    token_count: tl.tensor,
    padded_tokens: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BEHIND: tl.constexpr,
    AHEAD: tl.constexpr,
    PART_KEYS: tl.constexpr,
    PARTS: tl.constexpr,  # that are loaded at once
) -> None:
    """Averages each split token's parts, weighted by their softmax's denominators, and clears the padding tokens.

    Grid: programs that take turns at the tokens, heads.
    """
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    head = tl.program_id(1)
    dims = tl.arange(0, DIM_BLOCK)
    own_y = y + head * DIM + dims
    for padding in range(tl.load(token_count) + program, padded_tokens, programs):
        tl.store(own_y + padding * (HEADS * DIM), 0.0, dims < DIM)

    for index in range(program, tl.load(join_count), programs):
        join = joins + index * JOIN_FIELDS
        block = blocks + tl.load(join + JOIN_BLOCK) * BLOCK_FIELDS
        _, _, parts = window_of(block, tl.load(join + JOIN_PARTS), BEHIND, AHEAD, PART_KEYS)
        if parts > 1:
            first = tl.load(join + JOIN_SCRATCH) * HEADS + head
            every_part = tl.arange(0, MOST_PARTS)
            logs = tl.load(log_totals + first + every_part * HEADS, every_part < parts, other=float("-inf"))
            highest = tl.max(logs)
            total = tl.sum(tl.exp2(logs - highest))

            sums = tl.zeros((PARTS, DIM_BLOCK), tl.float32)
            for first_part in range(0, parts, PARTS):
                part = first_part + tl.arange(0, PARTS)[:, None]
                places = first + part * HEADS
                weights = tl.exp2(tl.load(log_totals + places, part < parts, other=float("-inf")) - highest)
                sums += weights * tl.load(partials + places * DIM + dims, (part < parts) & (dims < DIM), other=0.0)
            token = tl.load(join + JOIN_TOKEN).to(tl.int64)
            tl.store(own_y + token * (HEADS * DIM), (tl.sum(sums, 0) / total).to(y.dtype.element_ty), dims < DIM)
