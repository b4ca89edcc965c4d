"""Sampling in one launch, as reference.py defines it, without sorting the vocabulary.

It works on gaps: how far each logit is below its row's maximum, over the temperature.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.constants import NO_TOKEN
from lorakeet.kernels.gpu.launching import Launch
from lorakeet.kernels.interface import Draws

LOGIT_BLOCK = 4096  # that one program takes at a time

# The columns of Draws.floats, and of Draws.integers.
DRAW_FIELDS = tl.constexpr(3)
INVERSE_TEMPERATURE = tl.constexpr(0)
TOP_P = tl.constexpr(1)
LOG_MIN_P = tl.constexpr(2)
TOP_K = tl.constexpr(0)
FIRST_KEY = tl.constexpr(1)
SECOND_KEY = tl.constexpr(2)

# A uniform number is made of a hash's top 23 bits.
UNUSED_BITS = tl.constexpr(32 - 23)
UNIFORM_STEPS = tl.constexpr(2.0**23)


def run(launch: Launch, logits: Tensor, draws: Draws) -> Tensor:
    rows, width = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    launch(
        sample,
        grid=(rows,),
        all_logits=logits.contiguous(),
        all_floats=draws.floats,
        all_integers=draws.integers,
        tokens=tokens,
        width=width,
        BLOCK=LOGIT_BLOCK,
        num_warps=8,
    )
    return tokens


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """A 32-bit hash, with MurmurHash3's finalising constants."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def gumbel_noise(ids: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = mix(mix(ids.to(tl.uint32) ^ first_key) ^ second_key)
    uniform = ((bits >> UNUSED_BITS).to(tl.float32) + 0.5) / UNIFORM_STEPS
    # A GPU's fast logarithm may not be negative just below 1.
    exponential = tl.maximum(-tl.log(uniform), 1 - uniform)
    return -tl.log(exponential)


@triton.jit
def weight_within(
    logits: tl.tensor,
    width: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    limit: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the unnormalised probability of the tokens whose gap is at most `limit`, or with COUNT their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < width, other=float("-inf"))
        gaps = (best - values) * inverse_temperature
        if COUNT:
            total += tl.where(gaps <= limit, 1.0, 0.0)
        else:
            total += tl.where(gaps <= limit, tl.exp(-gaps), 0.0)
    return tl.sum(total)


@triton.jit
def cutoff(
    logits: tl.tensor,
    width: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    limit: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the least gap up to `limit` within which the weight reaches `needed`.

    It is a binary search on the gap's bits, since positive floats sort as their bits do.
    """
    high = limit.to(tl.int32, bitcast=True)
    low = tl.full((), 0, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        gap = middle.to(tl.float32, bitcast=True)
        enough = weight_within(logits, width, best, inverse_temperature, gap, COUNT, BLOCK) >= needed
        low = tl.where(enough, low, middle + 1)
        high = tl.where(enough, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def widest_kept_gap(
    logits: tl.tensor, width: tl.tensor, best: tl.tensor, floats: tl.tensor, integers: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the widest gap that survives top-k, then top-p, then min-p."""
    inverse_temperature = tl.load(floats + INVERSE_TEMPERATURE)
    top_p = tl.load(floats + TOP_P)
    top_k = tl.load(integers + TOP_K)
    limit = tl.full((), float("inf"), tl.float32)
    if top_k > 0:
        limit = cutoff(logits, width, best, inverse_temperature, limit, top_k.to(tl.float32), COUNT=True, BLOCK=BLOCK)
    if top_p < 1:
        total = weight_within(logits, width, best, inverse_temperature, limit, COUNT=False, BLOCK=BLOCK)
        limit = cutoff(logits, width, best, inverse_temperature, limit, top_p * total, COUNT=False, BLOCK=BLOCK)
    return tl.minimum(limit, -tl.load(floats + LOG_MIN_P))


@triton.jit
def sample(
    all_logits: tl.tensor,
    all_floats: tl.tensor,
    all_integers: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the likeliest token, and then, unless the row is greedy, draws by the Gumbel-max trick.

    Grid: rows.
    """
    row = tl.program_id(0)
    logits = all_logits + row.to(tl.int64) * width
    floats = all_floats + row * DRAW_FIELDS
    integers = all_integers + row * DRAW_FIELDS

    best = tl.full((), float("-inf"), tl.float32)
    token = tl.full((), 0, tl.int32)
    for first in range(0, width, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < width, other=float("-inf"))
        nan_as_infinity = tl.where(values == values, values, float("inf"))
        top, index = tl.max(nan_as_infinity, 0, return_indices=True)
        token = tl.where(top > best, first + index, token)
        best = tl.maximum(best, top)

    finite = tl.abs(best) < float("inf")
    inverse_temperature = tl.load(floats + INVERSE_TEMPERATURE)
    if finite & (inverse_temperature > 0):
        limit = widest_kept_gap(logits, width, best, floats, integers, BLOCK)
        first_key = tl.load(integers + FIRST_KEY).to(tl.uint32, bitcast=True)
        second_key = tl.load(integers + SECOND_KEY).to(tl.uint32, bitcast=True)
        best_noisy = tl.full((), float("-inf"), tl.float32)
        for first in range(0, width, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            values = tl.load(logits + ids, ids < width, other=float("-inf"))
            gaps = (best - values) * inverse_temperature
            noisy = gumbel_noise(ids, first_key, second_key) - gaps
            top, index = tl.max(tl.where(gaps <= limit, noisy, float("-inf")), 0, return_indices=True)
            token = tl.where(top > best_noisy, first + index, token)
            best_noisy = tl.maximum(best_noisy, top)
    tl.store(tokens + row, tl.where(finite, token, NO_TOKEN))
