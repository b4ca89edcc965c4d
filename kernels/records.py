"""Tables of int32 records, which the host fills a column at a time."""

from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.integer[Any]]
Records = npt.NDArray[np.void]


def empty_records(count: int, fields: tuple[str, ...]) -> Records:
    return np.empty(count, _record_type(fields))


def flat(records: Records) -> Integers:
    return records.view(np.int32)


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """Lays groups of `counts` members end to end. Returns each member's group, and its index in that group."""
    groups = np.arange(len(counts))
    if not np.count_nonzero(counts != 1):  # A decoding step has only this case.
        return groups, np.zeros(len(counts), np.intp)
    groups = groups.repeat(counts)
    firsts = counts.cumsum() - counts
    return groups, np.arange(len(groups)) - firsts[groups]


@cache
def _record_type(fields: tuple[str, ...]) -> np.dtype[np.void]:
    return np.dtype([(name, np.int32) for name in fields])
