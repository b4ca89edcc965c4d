"""Biases, penalties, bans and masks, as reference.py defines them.

Adjusting takes all rows at once, and touches only the tokens that change. On short arrays, numpy beats torch.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.kernels.interface import BANNED, EXTREME, LAST_RESORT, Adjustments, TokenMasks
from lorakeet.kernels.records import Integers

Floats = npt.NDArray[np.float32]

# For each value of a mask's byte, what it adds to the logits of its eight tokens.
BITS_BY_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
BANS_BY_BYTE = np.where(BITS_BY_BYTE, 0, BANNED).astype(np.float32)


@np.errstate(over="ignore", invalid="ignore")  # `_replace` sees to both.
def adjust(logits: Tensor, adjustments: Adjustments) -> None:
    count, width = logits.shape
    stride = logits.stride(0)  # Rows may be padded.
    cells = logits.as_strided([(count - 1) * stride + width], [1]).numpy()
    histories = adjustments.histories.view(-1).numpy()
    listed_tokens, bias_bits = adjustments.listed.numpy().T
    repetition, presence, frequency = adjustments.penalties.numpy().T
    records = adjustments.records.numpy().astype(np.int64)
    draws, rows, first_seen, first_output, ends, first_listed, biased, banned = records.T
    logit_origins = draws * stride
    history_origins = rows * adjustments.histories.shape[1]

    if np.count_nonzero(biased):
        places = _ranges(first_listed, biased)
        changed = logit_origins.repeat(biased) + listed_tokens[places]
        values = cells[changed]
        _replace(cells, changed, values, values + bias_bits[places].view(np.float32))

    seen = (ends - first_seen) * (repetition != 1)
    if np.count_nonzero(seen):
        changed = logit_origins.repeat(seen) + histories[_ranges(history_origins + first_seen, seen)]
        values = cells[changed]
        penalty = repetition.repeat(seen)
        _replace(cells, changed, values, np.where(values > 0, values / penalty, values * penalty))

    output = ends - first_output
    if np.count_nonzero(output):
        changed = logit_origins.repeat(output) + histories[_ranges(history_origins + first_output, output)]
        changed, counts = np.unique(changed, return_counts=True)
        owners = logit_origins.searchsorted(changed, side="right") - 1
        values = cells[changed]
        _replace(cells, changed, values, values - presence[owners] - frequency[owners] * counts.astype(np.float32))

    if np.count_nonzero(banned):
        cells[logit_origins.repeat(banned) + listed_tokens[_ranges(first_listed + biased, banned)]] = BANNED


def mask(logits: Tensor, masks: TokenMasks) -> Tensor:
    """Takes a row at a time, which then stays in the processor's cache."""
    for draw, bits in zip(masks.draws.tolist(), masks.bits.numpy(), strict=True):
        values = logits[draw]
        bans = BANS_BY_BYTE.take(bits, axis=0).reshape(-1)
        values.clamp_(min=LAST_RESORT).add_(torch.from_numpy(bans[: len(values)]))
    return logits


def _ranges(starts: Integers, lengths: Integers) -> Integers:
    """Returns range(start, start + length) for each pair, one after another."""
    ends = lengths.cumsum()
    shifts: Integers = (starts + lengths - ends).repeat(lengths)
    return np.arange(len(shifts)) + shifts


def _replace(cells: Floats, changed: Integers, old: Floats, new: Floats) -> None:
    """Sets the changed logits, kept finite. A token that was banned stays banned."""
    new = np.maximum(np.minimum(new, EXTREME), -EXTREME)
    new[old == BANNED] = BANNED
    cells[changed] = new
