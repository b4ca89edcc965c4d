"""Runs Python's garbage collector by the bytes that requests leave, where it would go by their number of objects."""

import asyncio
import gc

OBJECTS_BETWEEN_COLLECTIONS = 20_000  # At the default of 700, collecting is nearly half the cost of accepting a burst.
BYTES_BETWEEN_COLLECTIONS = 128 << 20
SETTLING_SECONDS = 0.1  # for the cancelled calls of the last request to end


def collect_less_often() -> None:
    """Call it after the imports, whose objects no collection then looks at again."""
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


class Garbage:
    """An ended call and its messages lie in cycles of references, which only a collection frees."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        if self._size >= BYTES_BETWEEN_COLLECTIONS:
            self._size = 0
            asyncio.get_running_loop().call_later(SETTLING_SECONDS, gc.collect)
