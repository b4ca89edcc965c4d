"""Limits the size of prompts, and works on them off the event loop unless that is quick."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lorakeet.common.errors import InvalidArgumentError

T = TypeVar("T")

QUICK_SIZE = 2000
THREADS = 2


class Prompts:
    """Does the work whose cost grows with a prompt. A size counts characters or token ids."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self._threads = ThreadPoolExecutor(THREADS, "tokenizer")

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise InvalidArgumentError(
                f"the prompt is too long: its size is {size}, past the --max-prompt of {self.max_size}"
            )

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` in a thread. Small work is done at once, because a thread would cost more."""
        if size <= QUICK_SIZE:
            return work()
        return await asyncio.wrap_future(self._threads.submit(work))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
