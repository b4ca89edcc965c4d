"""A semaphore at which tenants take turns, so that one tenant's backlog never stands in front of another's call."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

# The door sets this for each call, and the tasks that the call starts inherit it.
current_tenant = ContextVar("current_tenant", default="")


class Turns:
    """Lends `places` places. A tenant holds at most `per_tenant` of them, which keeps some free for the others."""

    def __init__(self, places: int, per_tenant: int) -> None:
        self._free = places
        self._per_tenant = per_tenant
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # in the order in which the tenants are served

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        release = await self.acquire()
        try:
            yield
        finally:
            release()

    async def acquire(self) -> Callable[[], None]:
        """Waits for the current tenant's turn, and returns the function that gives the place back."""
        tenant = current_tenant.get()
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        self._lend_free_places()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The place came in the same moment.
                self._release(tenant)
            raise
        return partial(self._release, tenant)

    def _release(self, tenant: str) -> None:
        self._free += 1
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        self._lend_free_places()

    def _lend_free_places(self) -> None:
        while self._free:
            tenant = next((tenant for tenant in self._waiting if self._held[tenant] < self._per_tenant), None)
            if tenant is None:
                return
            queue = self._waiting.pop(tenant)
            turn = queue.popleft()
            if queue:
                self._waiting[tenant] = queue  # It goes to the back of the line.
            if not turn.cancelled():
                self._free -= 1
                self._held[tenant] += 1
                turn.set_result(None)
