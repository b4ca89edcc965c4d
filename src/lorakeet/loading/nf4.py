"""Rounds a matrix to the NF4 values that bitsandbytes gives it.

A value near a threshold goes to the side that float32 arithmetic puts it on, so the order of each operation matters.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.quantized import Quantized
from lorakeet.kernels.sizes import ceil_div
from lorakeet.loading.schemes.bitsandbytes import from_blocks

BLOCK = 64  # values that share a scale
NUMBERS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
LEAST_DIVISOR = 1e-38  # A block of zeros must not divide by 0.
BLOCKS_AT_ONCE = 1 << 14  # With fewer, torch's threads spend their time waiting for each other.
VALUES_IN_CACHE = 1 << 16

# Double quantization.
NESTED_BLOCK = 256  # scales that share a scale of their own
NESTED_DECADES = 7
GRID_STEPS = 65535


def round_to_nf4(matrix: Tensor, double_quantization: bool) -> Quantized:
    table = torch.tensor(NUMBERS)
    thresholds = _midpoints(table)
    values = matrix.flatten()
    places = torch.empty(len(values), dtype=torch.int8)
    scales = torch.empty(ceil_div(len(values), BLOCK))

    whole_blocks = len(values) // BLOCK
    for first in range(0, whole_blocks, BLOCKS_AT_ONCE):
        end = min(first + BLOCKS_AT_ONCE, whole_blocks)
        span = slice(first * BLOCK, end * BLOCK)
        blocks = values[span].float().view(-1, BLOCK)
        largest = blocks.abs().amax(1)
        scaled = blocks * largest.clamp(min=LEAST_DIVISOR).reciprocal()[:, None]
        scales[first:end] = largest
        places[span] = _count_below(thresholds, scaled.flatten())

    short_block = values[whole_blocks * BLOCK :].float()
    if len(short_block):  # bitsandbytes divides this one, and multiplies the others by a reciprocal.
        scales[-1] = short_block.abs().max().clamp(min=LEAST_DIVISOR)
        places[whole_blocks * BLOCK :] = _count_below(thresholds, short_block / scales[-1])

    if double_quantization:
        scales = _round_scales(scales)
    return from_blocks(places.view(matrix.shape), scales, BLOCK, table)


def _count_below(thresholds: Tensor, values: Tensor) -> Tensor:
    """The number of thresholds under each value. For so few, numpy's comparisons are far quicker than a search."""
    counts = np.zeros(len(values), np.int8)
    for first in range(0, len(values), VALUES_IN_CACHE):
        piece = values.numpy()[first : first + VALUES_IN_CACHE]
        piece_counts = counts[first : first + VALUES_IN_CACHE]
        for threshold in thresholds.numpy():
            piece_counts += (piece > threshold).view(np.int8)
    return torch.from_numpy(counts)


def _round_scales(scales: Tensor) -> Tensor:
    """What the scales become once their distances from their mean have been stored in 8 bits."""
    mean = scales.mean()
    distances = functional.pad(scales - mean, (0, -len(scales) % NESTED_BLOCK)).view(-1, NESTED_BLOCK)
    largest = distances.abs().amax(1, keepdim=True)
    scaled = (distances * largest.reciprocal()).nan_to_num().clamp(-1, 1)
    grid_points = ((scaled + 1) * 0.5 * GRID_STEPS + 0.5).long()
    rounded = _nested_numbers_on_grid()[grid_points] * largest + mean
    return rounded.flatten()[: len(scales)]


@cache
def _nested_numbers_on_grid() -> Tensor:
    """On a CPU, bitsandbytes first rounds to an even grid from -1 to 1. This is the nearest number to each point."""
    numbers = _nested_numbers()
    grid = 2 * torch.arange(GRID_STEPS + 1.0) / GRID_STEPS - 1
    return numbers[torch.bucketize(grid, _midpoints(numbers))]


def _nested_numbers() -> Tensor:
    """The 256 numbers of 8 bits. Each decade up to 1 is cut into twice as many even steps as the one below it."""
    decades = []
    for decade in range(NESTED_DECADES):
        edges = torch.linspace(0.1, 1, 2**decade + 1)
        decades.append(_midpoints(edges) * 10.0 ** (decade + 1 - NESTED_DECADES))
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])


def _midpoints(numbers: Tensor) -> Tensor:
    return (numbers[:-1] + numbers[1:]) / 2
