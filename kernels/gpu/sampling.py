"""Sampling as reference.py defines it, in at most three passes over the logits, with each row split across programs.

1. `survey_parts` finds each part's likeliest token, which is all that a greedy row needs.
2. `tally_parts` brackets the cut-off of top-k and top-p: see cutoffs.py.
3. `draw_from_parts` draws among the tokens that are surely kept, and lists those in the bracket.

Then `choose_tokens` settles the listed tokens, and joins the parts' results. No program ever waits for another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.constants import NO_TOKEN
from lorakeet.kernels.gpu.cutoffs import (
    PIVOTS,
    WIDEST_GAP,
    find_bracket,
    has_cutoff,
    has_top_k,
    load_list,
    pivot_step,
    tally_parts,
    widest_kept_gap,
)
from lorakeet.kernels.gpu.launching import Launch
from lorakeet.kernels.gpu.logits import (
    BANNED,
    BEST_NOISY,
    DRAW_FIELDS,
    FIRST_KEY,
    HIGHEST,
    INFINITY,
    INVERSE_TEMPERATURE,
    LIKELIEST,
    LOG_MIN_P,
    LOWEST,
    MOST_PARTS,
    SECOND_KEY,
    SUMMARY_FIELDS,
    WINNER,
    aligned,
    highest_logit,
    is_random,
    load_parts,
)
from lorakeet.kernels.interface import Draws
from lorakeet.kernels.sizes import ceil_div, round_up

LOGIT_BLOCK = 4096  # that one program takes at a time
DRAW_BLOCK = 2048  # likewise where noise is made, which takes more registers
MOST_LISTED = 32768  # A bracket with more tokens is searched in the row itself.

BEYOND_ALL_TOKENS = tl.constexpr(1 << 24)

# The columns of a row's bracket, as `find_bracket` returns them.
BRACKET_FIELDS = tl.constexpr(3)
LOW = tl.constexpr(0)
HIGH = tl.constexpr(1)
NEEDED = tl.constexpr(2)

# A uniform number is made of a hash's top 23 bits.
UNUSED_BITS = tl.constexpr(32 - 23)
UNIFORM_STEPS = tl.constexpr(2.0**23)


def run(launch: Launch, logits: Tensor, draws: Draws) -> Tensor:
    logits = aligned(logits)
    rows, width = logits.shape
    part_size = size_of_parts(width)
    grid = (rows, ceil_div(width, part_size))
    list_size = min(width, MOST_LISTED)

    summaries = logits.new_empty((rows, SUMMARY_FIELDS.value, MOST_PARTS.value))
    list_lengths = logits.new_empty(rows, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    if draws.any_cutoff:
        tallies = logits.new_empty((rows, MOST_PARTS.value, PIVOTS.value))
        brackets = logits.new_empty((rows, BRACKET_FIELDS.value))
        lists = logits.new_empty((rows, 2, list_size))  # the logits, and then their tokens
    else:
        tallies = brackets = lists = summaries  # No program touches them.

    common = {
        "all_logits": logits,
        "summaries": summaries,
        "width": width,
        "part_size": part_size,
        "enable_fp_fusion": False,  # A token must have the same gap in every kernel.
    }
    settings = {"all_floats": draws.floats, "all_integers": draws.integers}
    listing = {"brackets": brackets, "lists": lists, "list_lengths": list_lengths, "list_size": list_size}
    launch(survey_parts, grid=grid, **common, list_lengths=list_lengths, BLOCK=LOGIT_BLOCK, num_warps=4)
    if draws.any_cutoff:
        launch(tally_parts, grid=grid, **common, **settings, all_tallies=tallies, BLOCK=LOGIT_BLOCK, num_warps=4)
    if draws.any_random:
        launch(
            draw_from_parts,
            grid=grid,
            **common,
            **settings,
            **listing,
            all_tallies=tallies,
            BLOCK=DRAW_BLOCK,
            num_warps=4,
        )
    launch(choose_tokens, grid=(rows,), **common, **settings, **listing, drawn=tokens, BLOCK=DRAW_BLOCK, num_warps=8)
    return tokens


def size_of_parts(width: int) -> int:
    """It does not depend on the number of rows, so neither does the order of any sum."""
    return round_up(ceil_div(width, MOST_PARTS.value), LOGIT_BLOCK)


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """A 32-bit hash, with MurmurHash3's finalising constants."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def gumbel_noise(tokens: tl.tensor, integers: tl.tensor) -> tl.tensor:
    first_key = tl.load(integers + FIRST_KEY).to(tl.uint32, bitcast=True)
    second_key = tl.load(integers + SECOND_KEY).to(tl.uint32, bitcast=True)
    bits = mix(mix(tokens.to(tl.uint32) ^ first_key) ^ second_key)
    uniform = ((bits >> UNUSED_BITS).to(tl.float32) + 0.5) * (1 / UNIFORM_STEPS)
    # A GPU's fast logarithm may not be negative just below 1.
    exponential = tl.maximum(-tl.log(uniform), 1 - uniform)
    return -tl.log(exponential)


@triton.jit
def best_of(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest score, and the least token that has it."""
    top = tl.max(scores)
    return top, tl.min(tl.where(scores == top, tokens, BEYOND_ALL_TOKENS))


@triton.jit
def keep_best(top: tl.tensor, token: tl.tensor, scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `best_of`, over the scores and the best so far."""
    new_top, new_token = best_of(scores, tokens)
    wins = (new_top > top) | ((new_top == top) & (new_token < token))
    return tl.maximum(top, new_top), tl.where(wins, new_token, token)


@triton.jit
def best_of_parts(
    scores: tl.tensor, tokens: tl.tensor, width: tl.tensor, part_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As `best_of`, over two fields of a summary."""
    part_scores = load_parts(scores, width, part_size, BANNED)
    part_tokens = load_parts(tokens, width, part_size, 0.0).to(tl.int32)
    score, token = best_of(part_scores, part_tokens)
    return score, token


@triton.jit
def survey_parts(
    all_logits: tl.tensor,
    summaries: tl.tensor,
    list_lengths: tl.tensor,
    width: tl.tensor,
    part_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Finds a part's highest and lowest logits, and empties the row's list.

    Grid: rows, parts.
    """
    row = tl.program_id(0)
    part = tl.program_id(1)
    logits = all_logits + row.to(tl.int64) * width
    summary = summaries + row * SUMMARY_FIELDS * MOST_PARTS

    highest = tl.full((), BANNED, tl.float32)
    lowest = tl.full((), INFINITY, tl.float32)
    likeliest = tl.full((), 0, tl.int32)
    for first in range(part * part_size, tl.minimum((part + 1) * part_size, width), BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        values = tl.load(logits + tokens, tokens < width, other=BANNED)
        nan_as_infinity = tl.where(values == values, values, INFINITY)
        highest, likeliest = keep_best(highest, likeliest, nan_as_infinity, tokens)
        lowest = tl.minimum(lowest, tl.min(tl.where(values > BANNED, values, INFINITY)))

    tl.store(summary + HIGHEST + part, highest)
    tl.store(summary + LIKELIEST + part, likeliest.to(tl.float32))
    tl.store(summary + LOWEST + part, lowest)
    tl.store(list_lengths + row, 0, part == 0)


@triton.jit
def append_to_list(
    listed: tl.tensor,
    length: tl.tensor,
    list_size: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    is_chosen: tl.tensor,
) -> None:
    """Parts append in any order. The length goes on counting when the list is full."""
    chosen = is_chosen.to(tl.int32)
    count = tl.sum(chosen)
    if count > 0:
        places = tl.atomic_add(length, count, sem="relaxed") + tl.cumsum(chosen) - 1
        fits = is_chosen & (places < list_size)
        tl.store(listed + places, values, fits)
        tl.store(listed + list_size + places, tokens.to(tl.float32), fits)


@triton.jit(do_not_specialize=["all_floats", "all_integers"])
def draw_from_parts(
    all_logits: tl.tensor,
    all_floats: tl.tensor,
    all_integers: tl.tensor,
    summaries: tl.tensor,
    all_tallies: tl.tensor,
    brackets: tl.tensor,
    lists: tl.tensor,
    list_lengths: tl.tensor,
    width: tl.tensor,
    part_size: tl.tensor,
    list_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Draws by the Gumbel-max trick among a part's tokens before the bracket, and lists those in it.

    Grid: rows, parts.
    """
    row = tl.program_id(0)
    part = tl.program_id(1)
    logits = all_logits + row.to(tl.int64) * width
    floats = all_floats + row * DRAW_FIELDS
    integers = all_integers + row * DRAW_FIELDS
    summary = summaries + row * SUMMARY_FIELDS * MOST_PARTS
    listed = lists + row.to(tl.int64) * 2 * list_size

    best = highest_logit(summary, width, part_size)
    if is_random(best, floats):
        low = tl.full((), WIDEST_GAP, tl.float32)
        high = low
        if has_cutoff(floats, integers, width):
            step = pivot_step(summary, floats, best, width, part_size)
            part_tallies = all_tallies + row * MOST_PARTS * PIVOTS
            low, high, needed = find_bracket(part_tallies, floats, integers, step, width, part_size)
            bracket = brackets + row * BRACKET_FIELDS
            tl.store(bracket + LOW, low, part == 0)
            tl.store(bracket + HIGH, high, part == 0)
            tl.store(bracket + NEEDED, needed, part == 0)

        inverse_temperature = tl.load(floats + INVERSE_TEMPERATURE)
        least_gap = (best - tl.load(summary + HIGHEST + part)) * inverse_temperature
        surely_kept = tl.minimum(low, -tl.load(floats + LOG_MIN_P))
        best_noisy = tl.full((), BANNED, tl.float32)
        winner = tl.full((), 0, tl.int32)
        for first in range(part * part_size, tl.minimum((part + 1) * part_size, width), BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            values = tl.load(logits + tokens, tokens < width, other=BANNED)
            gaps = (best - values) * inverse_temperature
            if least_gap <= surely_kept:
                noisy = tl.where(gaps <= surely_kept, gumbel_noise(tokens, integers) - gaps, BANNED)
                best_noisy, winner = keep_best(best_noisy, winner, noisy, tokens)
            if low < high:
                append_to_list(listed, list_lengths + row, list_size, values, tokens, (gaps > low) & (gaps <= high))
        tl.store(summary + BEST_NOISY + part, best_noisy)
        tl.store(summary + WINNER + part, winner.to(tl.float32))


@triton.jit
def draw_from_bracket(
    best_noisy: tl.tensor,
    winner: tl.tensor,
    values: tl.tensor,
    listed_tokens: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    bracket: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the winner once the bracket's kept tokens have competed. With no `listed_tokens`, `values` is a row."""
    low = tl.load(bracket + LOW)
    high = tl.load(bracket + HIGH)
    needed = tl.load(bracket + NEEDED)
    limit = widest_kept_gap(values, count, best, floats, has_top_k(integers, width), low, high, needed, BLOCK)
    limit = tl.minimum(limit, -tl.load(floats + LOG_MIN_P))

    inverse_temperature = tl.load(floats + INVERSE_TEMPERATURE)
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        tokens = places
        if listed_tokens is not None:
            tokens = load_list(listed_tokens, places, count, 0.0).to(tl.int32)
        gaps = (best - load_list(values, places, count, BANNED)) * inverse_temperature
        noisy = tl.where(gaps <= limit, gumbel_noise(tokens, integers) - gaps, BANNED)
        best_noisy, winner = keep_best(best_noisy, winner, noisy, tokens)
    return winner


@triton.jit(do_not_specialize=["all_floats", "all_integers"])
def choose_tokens(
    all_logits: tl.tensor,
    all_floats: tl.tensor,
    all_integers: tl.tensor,
    summaries: tl.tensor,
    brackets: tl.tensor,
    lists: tl.tensor,
    list_lengths: tl.tensor,
    drawn: tl.tensor,
    width: tl.tensor,
    part_size: tl.tensor,
    list_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows."""
    row = tl.program_id(0)
    floats = all_floats + row * DRAW_FIELDS
    integers = all_integers + row * DRAW_FIELDS
    summary = summaries + row * SUMMARY_FIELDS * MOST_PARTS
    bracket = brackets + row * BRACKET_FIELDS

    best, token = best_of_parts(summary + HIGHEST, summary + LIKELIEST, width, part_size)
    if is_random(best, floats):
        noisy, token = best_of_parts(summary + BEST_NOISY, summary + WINNER, width, part_size)
        length = tl.load(list_lengths + row)
        if length > list_size:
            logits = all_logits + row.to(tl.int64) * width
            token = draw_from_bracket(noisy, token, logits, None, width, best, floats, integers, bracket, width, BLOCK)
        elif length > 0:
            listed = lists + row.to(tl.int64) * 2 * list_size
            token = draw_from_bracket(
                noisy, token, listed, listed + list_size, length, best, floats, integers, bracket, width, BLOCK
            )
    tl.store(drawn + row, tl.where(tl.abs(best) < INFINITY, token, NO_TOKEN))
