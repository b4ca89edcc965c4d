"""Sampling in one launch, as reference.py defines it, without sorting the vocabulary.

It works on gaps: how far each logit is below its row's maximum, over the temperature.
"""

import triton
import triton.language as tl

from lorakeet.kernels import interface

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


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
    """The number of tokens whose gap is at most `limit`, or their unnormalised probability."""
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        gaps = (best - tl.load(logits + ids, ids < width, other=float("-inf"))) * inverse_temperature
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
    """The least gap up to `limit` within which the weight reaches `needed`. Positive floats sort as their bits do."""
    high = limit.to(tl.int32, bitcast=True)
    low = high * 0
    while low < high:
        middle = low + (high - low) // 2
        gap = middle.to(tl.float32, bitcast=True)
        enough = weight_within(logits, width, best, inverse_temperature, gap, COUNT, BLOCK) >= needed
        low, high = tl.where(enough, low, middle + 1), tl.where(enough, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def sample(
    all_logits: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows."""
    row = tl.program_id(0)
    logits = all_logits + row.to(tl.int64) * width
    best, token = tl.full((), float("-inf"), tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, width, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < width, other=float("-inf"))
        top, index = tl.max(tl.where(values == values, values, float("inf")), 0, return_indices=True)
        best, token = tl.maximum(best, top), tl.where(top > best, first + index, token)

    finite, inverse_temperature = tl.abs(best) < float("inf"), tl.load(floats + row * 3)
    if finite & (inverse_temperature > 0):
        top_p, top_k = tl.load(floats + row * 3 + 1), tl.load(integers + row * 3)
        limit = tl.full((), float("inf"), tl.float32)
        if top_k > 0:
            limit = cutoff(logits, width, best, inverse_temperature, limit, top_k.to(tl.float32), True, BLOCK)
        if top_p < 1:
            needed = top_p * weight_within(logits, width, best, inverse_temperature, limit, False, BLOCK)
            limit = cutoff(logits, width, best, inverse_temperature, limit, needed, False, BLOCK)
        limit = tl.minimum(limit, -tl.load(floats + row * 3 + 2))

        key0 = tl.load(integers + row * 3 + 1).to(tl.uint32, bitcast=True)
        key1 = tl.load(integers + row * 3 + 2).to(tl.uint32, bitcast=True)
        lead = tl.full((), float("-inf"), tl.float32)
        for first in range(0, width, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            gaps = (best - tl.load(logits + ids, ids < width, other=float("-inf"))) * inverse_temperature
            uniform = ((mix(mix(ids.to(tl.uint32) ^ key0) ^ key1) >> 9).to(tl.float32) + 0.5) / 8388608.0
            # A GPU's fast logarithm may not be negative just below 1.
            noise = -tl.log(tl.maximum(-tl.log(uniform), 1 - uniform))
            top, index = tl.max(tl.where(gaps <= limit, noise - gaps, float("-inf")), 0, return_indices=True)
            lead, token = tl.maximum(lead, top), tl.where(top > lead, first + index, token)
    tl.store(tokens + row, tl.where(finite, token, NO_TOKEN))
