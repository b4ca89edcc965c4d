"""Counts the open requests, refuses those past the limits, and closes for a drain."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet.common.config import Limits
from lorakeet.common.errors import ResourceExhaustedError, UnavailableError, quoted


class Gate:
    def __init__(self, limits: Limits) -> None:
        self.open = 0
        self.is_closed = False
        self._limits = limits
        self._by_tenant: Counter[str] = Counter()
        self._empty = asyncio.Event()

    @contextmanager
    def admit(self, tenant: str, count: int = 1) -> Iterator[None]:
        if self.is_closed:
            raise UnavailableError("the server is stopping; retry the request on another")
        if self.open + count > (limit := self._limits.max_queue):
            raise ResourceExhaustedError(f"the queue is full: --max-queue allows {limit} open requests; retry later")
        if self._by_tenant[tenant] + count > (limit := self._limits.max_tenant_queue):
            raise ResourceExhaustedError(
                f"the queue of tenant {quoted(tenant)} is full: "
                f"--max-tenant-queue allows {limit} open requests; retry later"
            )
        self.open += count
        self._by_tenant[tenant] += count
        try:
            yield
        finally:
            self.open -= count
            self._by_tenant[tenant] -= count
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
            if self.is_closed and not self.open:
                self._empty.set()

    async def drain(self) -> None:
        self.is_closed = True
        if self.open:
            await self._empty.wait()
