"""Limits the size of prompts, and works on them off the event loop unless that is quick."""

from collections.abc import Callable
from typing import TypeVar

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.workers.pace import Pace
from lorakeet.scheduler.workers.pool import Workers

T = TypeVar("T")

QUICK_SIZE = 2000  # A tenant gets this much done on the event loop in each of its turns.
THREADS = 4
THREADS_PER_TENANT = 2


class Prompts:
    """Does the work whose cost grows with a prompt. A size counts characters or token ids."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self._workers = Workers("tokenizer", THREADS, THREADS_PER_TENANT)
        self._pace = Pace(QUICK_SIZE)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise InvalidArgumentError(
                f"the prompt is too long: its size is {size}, past the --max-prompt of {self.max_size}"
            )

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` in the current tenant's turn. Small work stays on the event loop, as a thread would cost more."""
        if size > QUICK_SIZE:
            return await self._workers.run(work)
        if size:
            await self._pace.spend(size)
        return work()

    def close(self) -> None:
        self._workers.close()
