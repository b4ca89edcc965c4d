"""A pool of threads that tenants share in turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lorakeet.scheduler.workers.turns import Turns

T = TypeVar("T")


class Workers:
    def __init__(self, name: str, threads: int, per_tenant: int) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._turns = Turns(threads, per_tenant)

    async def run(self, work: Callable[[], T]) -> T:
        """Runs `work` in the current tenant's turn. If the caller is cancelled before that, it never starts."""
        release = await self._turns.acquire()
        running = asyncio.wrap_future(self._threads.submit(_call, work))
        # A thread cannot be stopped, so its place is held until it ends, even if its caller has gone.
        running.add_done_callback(lambda _: release())
        running.add_done_callback(_ignore_unclaimed_failure)
        return await asyncio.shield(running)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _call(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # A future cannot hold this one, and would never end.
        raise RuntimeError("the work raised StopIteration") from error


def _ignore_unclaimed_failure(running: asyncio.Future[T]) -> None:
    """asyncio would log the failure of work whose caller has gone, with a message that may quote a prompt."""
    if not running.cancelled():
        running.exception()
