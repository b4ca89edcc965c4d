"""Finds the widest gap that top-k and top-p keep, without sorting the vocabulary.

One pass tallies the tokens within each of a few pivots. That brackets the cut-off between two of them, and a binary
search over only the tokens in the bracket finds it exactly. The pivots decide how long this takes, never what it finds.
"""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.logits import (
    ALIGNMENT,
    BANNED,
    DRAW_FIELDS,
    HIGHEST,
    INFINITY,
    INVERSE_TEMPERATURE,
    LOWEST,
    MOST_PARTS,
    SUMMARY_FIELDS,
    TOP_K,
    TOP_P,
    highest_logit,
    is_random,
    load_parts,
)

PIVOTS = tl.constexpr(32)
WIDEST_SPAN = tl.constexpr(48.0)  # of logits that the pivots divide, so that a heavy bias does not spread them thin
WIDEST_GAP = tl.constexpr(3.4028234663852886e38)  # float32's largest number: only a banned token lies beyond it
BELOW_ALL_GAPS = tl.constexpr(-1.0)
# The search adds weights as integers, whose sum is the same in whatever order the bracket's tokens were listed.
WEIGHT_UNITS = tl.constexpr(2.0**40)


@triton.jit
def has_top_k(integers: tl.tensor, width: tl.tensor) -> tl.tensor:
    top_k = tl.load(integers + TOP_K)
    return (top_k > 0) & (top_k < width)


@triton.jit
def has_cutoff(floats: tl.tensor, integers: tl.tensor, width: tl.tensor) -> tl.tensor:
    return has_top_k(integers, width) | (tl.load(floats + TOP_P) < 1)


@triton.jit
def pivot_step(
    summary: tl.tensor, floats: tl.tensor, best: tl.tensor, width: tl.tensor, part_size: tl.tensor
) -> tl.tensor:
    """Returns the gap between neighbouring pivots, which divide the row's logits evenly."""
    lowest = tl.min(load_parts(summary + LOWEST, width, part_size, INFINITY))
    return tl.minimum(best - lowest, WIDEST_SPAN) * (1 / PIVOTS) * tl.load(floats + INVERSE_TEMPERATURE)


@triton.jit
def pivot_at(index: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.where(index == PIVOTS - 1, WIDEST_GAP, (index + 1) * step)


@triton.jit(do_not_specialize=["all_floats", "all_integers"])
def tally_parts(
    all_logits: tl.tensor,
    all_floats: tl.tensor,
    all_integers: tl.tensor,
    summaries: tl.tensor,
    all_tallies: tl.tensor,
    width: tl.tensor,
    part_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up a part's tokens within each pivot: their number if the row has a top-k, or else their probability.

    Grid: rows, parts.
    """
    row = tl.program_id(0)
    part = tl.program_id(1)
    logits = all_logits + row.to(tl.int64) * width
    floats = all_floats + row * DRAW_FIELDS
    integers = all_integers + row * DRAW_FIELDS
    summary = summaries + row * SUMMARY_FIELDS * MOST_PARTS

    best = highest_logit(summary, width, part_size)
    if is_random(best, floats) & has_cutoff(floats, integers, width):
        inverse_temperature = tl.load(floats + INVERSE_TEMPERATURE)
        counts = has_top_k(integers, width)
        step = pivot_step(summary, floats, best, width, part_size)
        least_gap = (best - tl.load(summary + HIGHEST + part)) * inverse_temperature
        indices = tl.arange(0, PIVOTS)
        first_reached = tl.sum((pivot_at(indices, step) < least_gap).to(tl.int32))

        tallies = tl.zeros((PIVOTS,), tl.float32)
        for first in range(part * part_size, tl.minimum((part + 1) * part_size, width), BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            gaps = (best - tl.load(logits + tokens, tokens < width, other=BANNED)) * inverse_temperature
            weights = tl.where(counts, 1.0, tl.exp(-gaps))
            for index in range(first_reached, PIVOTS):
                within = tl.sum(tl.where(gaps <= pivot_at(index, step), weights, 0.0))
                tallies += tl.where(indices == index, within, 0.0)
        tl.store(all_tallies + (row * MOST_PARTS + part) * PIVOTS + indices, tallies)


@triton.jit
def find_bracket(
    part_tallies: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    part_size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the gaps (low, high] that hold the cut-off, and the number or probability still needed from among them.

    With both top-k and top-p, no token is surely kept, so the bracket starts below all gaps.
    """
    parts = tl.arange(0, MOST_PARTS)[:, None]
    indices = tl.arange(0, PIVOTS)
    places = parts * PIVOTS + indices[None, :]
    tallies = tl.sum(tl.load(part_tallies + places, parts * part_size < width, other=0.0), 0)
    total = tl.max(tallies)

    counts = has_top_k(integers, width)
    top_p = tl.load(floats + TOP_P)
    needed = tl.where(counts, tl.minimum(tl.load(integers + TOP_K).to(tl.float32), total), top_p * total)
    upper = tl.min(tl.where(tallies >= needed, indices, PIVOTS - 1))
    lower = tl.where(counts & (top_p < 1), -1, upper - 1)

    low = tl.where(lower < 0, BELOW_ALL_GAPS, pivot_at(lower, step))
    below = tl.sum(tl.where(indices == lower, tallies, 0.0))
    return low, pivot_at(upper, step), needed - below


@triton.jit
def load_list(values: tl.tensor, places: tl.tensor, count: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Returns `other` from `count` on. A list's room is aligned, so it can be read in whole vectors."""
    readable = (count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    return tl.where(places < count, tl.load(values + places, places < readable), other)


@triton.jit
def weight_between(
    values: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the unnormalised probability of the logits with gaps in (low, high], or with `counts` their number."""
    units = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        gaps = (best - load_list(values, places, count, BANNED)) * inverse_temperature
        weights = tl.where(counts, 1.0, tl.exp(-gaps))
        units += tl.where((gaps > low) & (gaps <= high), weights * WEIGHT_UNITS, 0.0).to(tl.int64)
    return tl.sum(units).to(tl.float32) * (1 / WEIGHT_UNITS)


@triton.jit
def least_sufficient_gap(
    values: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the least gap up to `high` at which the weight beyond `low` reaches `needed`.

    It is a binary search on the gap's bits, since positive floats sort as their bits do.
    """
    least = tl.maximum(low, 0.0).to(tl.int32, bitcast=True)
    most = high.to(tl.int32, bitcast=True)
    while least < most:
        middle = least + (most - least) // 2
        gap = middle.to(tl.float32, bitcast=True)
        enough = weight_between(values, count, best, inverse_temperature, low, gap, counts, BLOCK) >= needed
        least = tl.where(enough, least, middle + 1)
        most = tl.where(enough, middle, most)
    return most.to(tl.float32, bitcast=True)


@triton.jit
def widest_kept_gap(
    values: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    floats: tl.tensor,
    counts: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the widest gap that survives top-k and then top-p. `values` has at least the bracket's logits."""
    inverse_temperature = tl.load(floats + INVERSE_TEMPERATURE)
    top_p = tl.load(floats + TOP_P)
    limit = least_sufficient_gap(values, count, best, inverse_temperature, low, high, needed, counts, BLOCK)
    if counts & (top_p < 1):
        needed = top_p * weight_between(values, count, best, inverse_temperature, low, limit, False, BLOCK)
        limit = least_sufficient_gap(values, count, best, inverse_temperature, low, limit, needed, False, BLOCK)
    return limit
