"""One call to the server whose answer serves all the requests that are waiting for it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Makes one call at a time. An answer is never stale, because its call starts after it was asked for."""

    def __init__(self) -> None:
        self._calling = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None

    async def answer(self, call: Callable[[], Awaitable[T]]) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run(call))
            self._next.add_done_callback(_ignore_unclaimed_failure)
        return await asyncio.shield(self._next)

    async def _run(self, call: Callable[[], Awaitable[T]]) -> T:
        async with self._calling:
            self._next = None
            return await call()


def _ignore_unclaimed_failure(task: asyncio.Task[T]) -> None:
    """asyncio would log the failure of a call whose clients have all gone."""
    if not task.cancelled():
        task.exception()
