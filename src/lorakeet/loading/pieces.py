"""A token table may have billions of values, so it is widened only a few rows at a time."""

import math
from collections.abc import Sequence

from torch import Tensor

VALUES_AT_ONCE = 1 << 22


def rows_at_once(width: int) -> int:
    return max(1, VALUES_AT_ONCE // width)


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Views of its rows, in order."""
    if tensor.numel() <= VALUES_AT_ONCE:
        return [tensor]
    return list(tensor.split(rows_at_once(math.prod(tensor.shape[1:]))))


def have_equal_values(first: Tensor, second: Tensor) -> bool:
    """Whatever their types."""
    if first.shape != second.shape:
        return False
    return all(one.float().equal(other.float()) for one, other in zip(pieces(first), pieces(second), strict=True))
