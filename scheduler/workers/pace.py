"""Shares the event loop itself between tenants, for work that comes in pieces too small for a thread."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from lorakeet.scheduler.workers.turns import current_tenant


class _Waiter(NamedTuple):
    cost: int
    turn: asyncio.Future[None]


async def next_loop_turn() -> None:
    await asyncio.sleep(0)


class Pace:
    """Gives each tenant an `allowance` of work in each round. A round lasts as long as one call of `pause`.

    Work that costs more than is left still runs, and the tenant pays the rest off in later rounds.
    """

    def __init__(self, allowance: int, pause: Callable[[], Awaitable[None]] = next_loop_turn) -> None:
        self._allowance = allowance
        self._pause = pause
        self._spent: Counter[str] = Counter()  # A tenant with waiters has always spent its allowance.
        self._waiting: dict[str, deque[_Waiter]] = {}
        self._rounds: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        """How many pieces of the current tenant's work are waiting."""
        return len(self._waiting.get(current_tenant.get(), ()))

    async def spend(self, cost: int) -> None:
        """Returns when the current tenant may do work of that cost, which is at once if it has some allowance left."""
        if self._rounds is None or self._rounds.done():
            self._rounds = asyncio.create_task(self._run_rounds())
        tenant = current_tenant.get()
        if self._spent[tenant] < self._allowance:
            self._spent[tenant] += cost
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(_Waiter(cost, turn))
        await turn

    async def _run_rounds(self) -> None:
        while self._spent:
            await self._pause()
            for tenant in list(self._spent):
                self._renew_allowance(tenant)

    def _renew_allowance(self, tenant: str) -> None:
        spent = max(0, self._spent.pop(tenant) - self._allowance)
        queue = self._waiting.pop(tenant, None)
        while queue and spent < self._allowance:
            waiter = queue.popleft()
            if not waiter.turn.cancelled():
                spent += waiter.cost
                waiter.turn.set_result(None)
        if queue:
            self._waiting[tenant] = queue
        if spent:
            self._spent[tenant] = spent
