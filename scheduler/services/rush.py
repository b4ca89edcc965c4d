"""Clears the event loop while calls are queueing in gRPC, so that they are all accepted soon.

gRPC hands calls over in order of arrival, one in every few turns of the event loop, and only then is a call's tenant
known. An idle loop accepts thousands of calls a second, and one that is streaming tokens only a few dozen. gRPC does
not tell how many are left, so a queue shows only as calls that each come as soon as they can.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

CALLS_BETWEEN_LOOKS = 4
# A hold leaves a GPU idle, so a rush must be a series that calls at random seldom make: this many, at the pace of one
# for each round trip.
CALLS_IN_A_RUSH = 20
SPARE_ROUND_TRIPS = 2  # by which the calls may fall behind that pace
LONGEST_HOLD = 0.1  # seconds
ROUND_TRIPS_IN_A_RUSH = 8  # Once calls have come, ending too soon costs more than looking longer.
PAUSE_BETWEEN_LOOKS = 0.002  # seconds. A round trip costs about as much as accepting a call.

# A flood without an end must not keep tokens back for ever, so holds spend a credit that time earns back.
MAX_CREDIT = 3.0  # seconds
CREDIT_PER_SECOND = 0.5


class Rush:
    """Is told of each call's arrival.

    `hold_work` keeps the other work back for as long as its context lasts. `round_trip` returns when gRPC has passed on
    the events that it had, which on a busy machine no fixed time would ensure.
    """

    def __init__(
        self, hold_work: Callable[[], AbstractContextManager[None]], round_trip: Callable[[], Awaitable[None]]
    ) -> None:
        self._hold_work = hold_work
        self._round_trip = round_trip
        self.was_cut_short = False  # Calls were still coming when the last hold ended.
        self._arrivals = 0  # since the last look began
        self._look: asyncio.Task[None] | None = None
        self._credit = MAX_CREDIT
        self._credited_at = time.monotonic()

    def note_arrival(self) -> None:
        self._arrivals += 1
        if self._arrivals < CALLS_BETWEEN_LOOKS or self._is_looking:
            return
        self._earn_credit()
        if self._credit >= LONGEST_HOLD:
            self._arrivals = 0
            self._look = asyncio.create_task(self._hold_in_a_rush())

    async def wait_out_hold(self) -> None:
        if self._look is not None:
            await asyncio.shield(self._look)

    @property
    def _is_looking(self) -> bool:
        return self._look is not None and not self._look.done()

    def _earn_credit(self) -> None:
        now = time.monotonic()
        earned = CREDIT_PER_SECOND * (now - self._credited_at)
        self._credit = min(MAX_CREDIT, self._credit + earned)
        self._credited_at = now

    async def _hold_in_a_rush(self) -> None:
        if self.was_cut_short or await self._calls_are_queueing():
            await self._hold_while_calls_come()

    async def _calls_are_queueing(self) -> bool:
        round_trips = 0
        while self._arrivals < CALLS_IN_A_RUSH:
            if round_trips > self._arrivals + SPARE_ROUND_TRIPS:
                return False
            await self._round_trip()
            round_trips += 1
        return True

    async def _hold_while_calls_come(self) -> None:
        started = time.monotonic()
        with self._hold_work():
            calls_come = True
            while calls_come and time.monotonic() - started < LONGEST_HOLD:
                calls_come = await self._more_calls_come()
        self.was_cut_short = calls_come
        self._credit -= time.monotonic() - started

    async def _more_calls_come(self) -> bool:
        before = self._arrivals
        for _ in range(ROUND_TRIPS_IN_A_RUSH):
            await self._round_trip()
            if self._arrivals > before:
                await asyncio.sleep(PAUSE_BETWEEN_LOOKS)
                return True
        return False
