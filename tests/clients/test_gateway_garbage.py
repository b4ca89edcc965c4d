"""What ended requests leave is freed, even if Python's own counts never start a collection."""

import asyncio
import gc
import weakref

from lorakeet.clients.gateway.garbage import BYTES_BETWEEN_COLLECTIONS, SETTLING_SECONDS, Garbage


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_are_freed_once_enough_bytes_are_left():
    async def leave_two_halves():
        garbage = Garbage()
        cycle = weakref.ref(Cycle())
        freed = []
        for _ in range(2):
            garbage.add(BYTES_BETWEEN_COLLECTIONS // 2)
            await asyncio.sleep(2 * SETTLING_SECONDS)
            freed.append(cycle() is None)
        return freed

    gc.disable()
    try:
        assert asyncio.run(leave_two_halves()) == [False, True]
    finally:
        gc.enable()
