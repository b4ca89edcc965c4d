"""Protects work that must not stop halfway when its caller is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lorakeet.scheduler.workers.turns import Turns

T = TypeVar("T")


async def uninterrupted(work: Awaitable[T]) -> T:
    """Runs `work` to its end. A cancellation reaches the caller only after that.

    So the disk and the names in memory never disagree, and no thread writes to a folder that is being removed.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs a traceback for a refusal that nobody is left to hear.
        raise


class UninterruptedWorkers:
    """Threads that tenants share in turns. A cancelled caller leaves the queue at once, but waits for begun work."""

    def __init__(self, name: str, threads: int, per_tenant: int) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._turns = Turns(threads, per_tenant)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._turns.take():
            return await uninterrupted(asyncio.wrap_future(self._threads.submit(work)))
