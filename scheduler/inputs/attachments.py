"""A request's own tensors in shared memory: its pixels, or its prompt's embeddings."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from torch import Tensor

from lorakeet.link.plan import Handle
from lorakeet.link.shared_memory import Region, SharedMemory
from lorakeet.scheduler.workers.pool import Workers
from lorakeet.scheduler.workers.turns import Turns

BUDGET = 1 << 30  # bytes
PREPARERS = 3  # Each may pass the budget by one request's tensors.
PREPARERS_PER_TENANT = 2


class Attachment:
    """One request's tensors. They are freed when the request, and every plan that reads them, has let go."""

    def __init__(self, handles: list[Handle], free: Callable[[], None]) -> None:
        self.handles = handles
        self._free = free
        self._holders = 1  # the request

    def hold(self) -> "Attachment":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self._free()


class Attachments:
    """Writes attachments to shared memory, within a budget."""

    def __init__(self, memory: SharedMemory) -> None:
        self.used = 0  # bytes
        self._memory = memory
        self._preparers = Turns(PREPARERS, PREPARERS_PER_TENANT)
        self.workers = Workers("attachment", PREPARERS, PREPARERS_PER_TENANT)  # They make the tensors and write them.
        self._room_freed = asyncio.Event()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits for a turn to make tensors and write them. Until then, a request stays in its smaller, encoded form."""
        async with self._preparers.take():
            while self.used > BUDGET:
                self._room_freed.clear()
                await self._room_freed.wait()
            yield

    async def write(self, tensors: Sequence[Tensor]) -> Attachment:
        writing = asyncio.create_task(self.workers.run(partial(self._memory.write, tensors)))
        try:
            region, handles = await asyncio.shield(writing)
        except asyncio.CancelledError:  # The thread cannot be stopped, so its work is undone when it ends.
            writing.add_done_callback(self._free_unclaimed)
            raise
        self.used += region.size
        return Attachment(handles, free=partial(self._free, region))

    def close(self) -> None:
        self.workers.close()

    def _free(self, region: Region) -> None:
        self._memory.free(region)
        self.used -= region.size
        self._room_freed.set()

    def _free_unclaimed(self, writing: asyncio.Task[tuple[Region, list[Handle]]]) -> None:
        if not writing.cancelled() and writing.exception() is None:
            region, _ = writing.result()
            self._memory.free(region)
