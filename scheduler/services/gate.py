"""Counts the open requests, refuses those past the limits, and closes for a drain."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet.common.config import Limits
from lorakeet.common.errors import ResourceExhaustedError, UnavailableError, quoted


class Gate:
    def __init__(self, limits: Limits) -> None:
        self.open = 0  # requests that have been let in and have not ended
        self.is_closed = False
        self._limits = limits
        self._open_by_tenant: Counter[str] = Counter()
        self._drained = asyncio.Event()

    @contextmanager
    def admit(self, tenant: str, count: int = 1) -> Iterator[None]:
        """Counts `count` requests as open for as long as the context lasts, or refuses them all."""
        self._check_room(tenant, count)
        self.open += count
        self._open_by_tenant[tenant] += count
        try:
            yield
        finally:
            self._release(tenant, count)

    async def drain(self) -> None:
        """Refuses all new requests, and waits for the open ones to end."""
        self.is_closed = True
        if self.open:
            await self._drained.wait()

    def _check_room(self, tenant: str, count: int) -> None:
        limits = self._limits
        if self.is_closed:
            raise UnavailableError("the server is stopping; retry the request on another")
        if self.open + count > limits.max_queue:
            raise ResourceExhaustedError(
                f"the queue is full: --max-queue allows {limits.max_queue} open requests; retry later"
            )
        if self._open_by_tenant[tenant] + count > limits.max_tenant_queue:
            raise ResourceExhaustedError(
                f"the queue of tenant {quoted(tenant)} is full: "
                f"--max-tenant-queue allows {limits.max_tenant_queue} open requests; retry later"
            )

    def _release(self, tenant: str, count: int) -> None:
        self.open -= count
        self._open_by_tenant[tenant] -= count
        if not self._open_by_tenant[tenant]:
            del self._open_by_tenant[tenant]
        if self.is_closed and not self.open:
            self._drained.set()
