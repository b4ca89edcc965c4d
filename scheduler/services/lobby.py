"""Where the calls of a burst wait to start, so that other tenants' calls can pass them."""

import asyncio

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.scheduler.services.rush import Rush
from lorakeet.scheduler.workers.pace import Pace

CALLS_PER_ROUND = 16  # for each tenant
SHORTEST_ROUND = 0.002  # seconds
HOLDS_PER_ROUND = 5  # at most
MAX_WAITING = 16_384  # calls of one tenant


class Lobby:
    def __init__(self, rush: Rush) -> None:
        self._rush = rush
        self._pace = Pace(CALLS_PER_ROUND, pause=self._wait_out_round)

    def note_arrival(self) -> None:
        self._rush.note_arrival()

    async def wait_for_turn(self) -> None:
        """Returns when the current tenant may start a call. Unless it has just started many, that is at once."""
        if self._pace.backlog >= MAX_WAITING:
            raise ResourceExhaustedError(f"this tenant already has {MAX_WAITING} calls that wait to start; retry later")
        await self._pace.spend(1)

    async def _wait_out_round(self) -> None:
        """Lets a round last while calls keep coming, because starting a call costs several times accepting one."""
        for _ in range(HOLDS_PER_ROUND):
            await asyncio.sleep(SHORTEST_ROUND)
            await self._rush.wait_out_hold()
            if not self._rush.was_cut_short:
                return
