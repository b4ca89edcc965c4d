"""How the sampling kernels read logits: in aligned rows, each of which is cut into parts for as many programs.

They work on gaps: how far each logit is below its row's maximum, over the temperature.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels import interface

# Triton loads vectors only if an address in bytes, and a size in elements, is a multiple of this.
ALIGNMENT = tl.constexpr(16)
BANNED = tl.constexpr(interface.BANNED)
INFINITY = tl.constexpr(float("inf"))
MOST_PARTS = tl.constexpr(32)

# The columns of Draws.floats, and of Draws.integers.
DRAW_FIELDS = tl.constexpr(3)
INVERSE_TEMPERATURE = tl.constexpr(0)
TOP_P = tl.constexpr(1)
LOG_MIN_P = tl.constexpr(2)
TOP_K = tl.constexpr(0)
FIRST_KEY = tl.constexpr(1)
SECOND_KEY = tl.constexpr(2)

# A row's summary is float32 [SUMMARY_FIELDS, MOST_PARTS]. A token's id is exact in float32.
SUMMARY_FIELDS = tl.constexpr(5)
HIGHEST = tl.constexpr(0)  # logit of the part, or infinity if it has a NaN
LIKELIEST = tl.constexpr(MOST_PARTS.value)  # the first token that has it
LOWEST = tl.constexpr(2 * MOST_PARTS.value)  # logit that is not banned
BEST_NOISY = tl.constexpr(3 * MOST_PARTS.value)  # the most that noise less gap comes to, over the surely kept tokens
WINNER = tl.constexpr(4 * MOST_PARTS.value)  # the first token that has it


def aligned(logits: Tensor) -> Tensor:
    """Returns the logits with every row aligned, so that one compiled variant serves any vocabulary.

    A usual vocabulary needs no copy. Any other gets banned tokens at its end.
    """
    missing = -logits.shape[1] % ALIGNMENT.value
    if missing or logits.data_ptr() % ALIGNMENT.value or not logits.is_contiguous():
        return functional.pad(logits, (0, missing), value=interface.BANNED).contiguous()
    return logits


@triton.jit
def load_parts(field: tl.tensor, width: tl.tensor, part_size: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Returns one field of a summary for all parts, and `other` for those that the row lacks."""
    parts = tl.arange(0, MOST_PARTS)
    return tl.load(field + parts, parts * part_size < width, other=other)


@triton.jit
def highest_logit(summary: tl.tensor, width: tl.tensor, part_size: tl.tensor) -> tl.tensor:
    return tl.max(load_parts(summary + HIGHEST, width, part_size, BANNED))


@triton.jit
def is_random(best: tl.tensor, floats: tl.tensor) -> tl.tensor:
    """Says whether a row is drawn at random: it is not greedy, and has not failed."""
    return (tl.abs(best) < INFINITY) & (tl.load(floats + INVERSE_TEMPERATURE) > 0)
