"""A request's own tensors in shared memory: its pixels, or its prompt's embeddings."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from torch import Tensor

from lorakeet.link.plan import Handle
from lorakeet.link.shared_memory import Region, SharedMemory

BUDGET = 1 << 30
PREPARERS = 2  # Each may pass the budget by one request's tensors.


class Attachment:
    """It is freed when its request and every plan that reads it have let go."""

    def __init__(self, handles: list[Handle], free: Callable[[], None]) -> None:
        self.handles = handles
        self._free, self._holders = free, 1

    def hold(self) -> "Attachment":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._free()


class Attachments:
    def __init__(self, memory: SharedMemory) -> None:
        self.used = 0
        self._memory = memory
        self._turns = asyncio.Semaphore(PREPARERS)
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """For making tensors and writing them. Until there is room, requests wait in their smaller, encoded form."""
        async with self._turns:
            while self.used > BUDGET:
                self._freed.clear()
                await self._freed.wait()
            yield

    async def write(self, tensors: Sequence[Tensor]) -> Attachment:
        writing = asyncio.ensure_future(asyncio.to_thread(self._memory.write, tensors))
        try:
            region, handles = await asyncio.shield(writing)
        except asyncio.CancelledError:
            writing.add_done_callback(lambda done: None if done.exception() else self._memory.free(done.result()[0]))
            raise
        self.used += region.size
        return Attachment(handles, lambda: self._release(region))

    def _release(self, region: Region) -> None:
        self._memory.free(region)
        self.used -= region.size
        self._freed.set()
