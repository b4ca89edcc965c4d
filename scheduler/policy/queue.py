"""The requests that wait for a row: in order of arrival within a tenant, and in fair turns between tenants."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from lorakeet.scheduler.policy.request import Request

by_arrival = attrgetter("arrival")


class _Turn(NamedTuple):
    """A tenant's next request. Turns sort by virtual time, then by arrival, which no two tenants' requests share."""

    virtual_time: float
    arrival: int
    request: Request
    later_requests: Iterator[Request]


class RequestQueue:
    """Start-time fair queueing.

    Each tenant has a virtual time that its tokens advance, more slowly the greater its weight. The tenant with the
    earliest goes next. No tenant's time lags the system's, which is that of the last to go, so idleness earns nothing.
    """

    def __init__(self) -> None:
        self.by_tenant: dict[str, list[Request]] = {}  # None of the lists is empty.
        self.wanted_adapters: Counter[str] = Counter()  # the number of requests, by digest
        self._length = 0
        self._tenant_times: dict[str, float] = {}
        self._system_time = 0.0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self.by_tenant.values())

    def add(self, request: Request) -> None:
        """Inserts a request by its arrival, so a preempted one goes back to its old place."""
        queue = self.by_tenant.setdefault(request.tenant, [])
        insort(queue, request, key=by_arrival)
        self._count(request, change=1)

    def discard(self, request: Request) -> None:
        queue = self.by_tenant.get(request.tenant, [])
        index = bisect_left(queue, request.arrival, key=by_arrival)
        if index == len(queue) or queue[index] is not request:
            return
        del queue[index]
        if not queue:
            del self.by_tenant[request.tenant]
        self._count(request, change=-1)

    def charge(self, request: Request, tokens: int) -> None:
        """Advances the virtual time of a request's tenant, for tokens that the request was given."""
        self._tenant_times[request.tenant] = self._virtual_time(request.tenant) + tokens / request.weight

    def reset_virtual_times(self) -> None:
        """Forgets all charges: what a tenant takes while nobody else wants anything costs the others nothing."""
        self._tenant_times.clear()

    def in_fair_order(
        self, prefilling: Mapping[str, Iterable[Request]], closed_tenants: Container[str]
    ) -> Iterator[Request]:
        """Yields the next request of the tenant with the earliest virtual time, again and again.

        A tenant's `prefilling` requests come before its waiting ones, which a closed tenant does not get to.
        Between two requests, the caller may charge tenants and close them, but must not add or discard.
        """
        self._drop_lagging_times()
        turns: list[_Turn] = []
        for tenant in {*prefilling, *self.by_tenant}:
            requests = chain(prefilling.get(tenant, ()), self.by_tenant.get(tenant, ()))
            self._push_turn(turns, requests)

        while turns:
            turn = heapq.heappop(turns)
            request = turn.request
            if request.seat is None and request.tenant in closed_tenants:
                continue
            computed_before = request.computed
            time_before = self._system_time
            self._system_time = max(time_before, turn.virtual_time)
            yield request
            if request.computed == computed_before:  # It could not go after all.
                self._system_time = time_before
            self._push_turn(turns, turn.later_requests)

    def _push_turn(self, turns: list[_Turn], requests: Iterator[Request]) -> None:
        """Puts the next of one tenant's requests on the heap of turns, if it has another."""
        request = next(requests, None)
        if request:
            turn = _Turn(self._virtual_time(request.tenant), request.arrival, request, requests)
            heapq.heappush(turns, turn)

    def _virtual_time(self, tenant: str) -> float:
        return max(self._system_time, self._tenant_times.get(tenant, 0))

    def _drop_lagging_times(self) -> None:
        """A time that the system's has passed means nothing, and keeping all would take ever more memory."""
        self._tenant_times = {tenant: time for tenant, time in self._tenant_times.items() if time > self._system_time}

    def _count(self, request: Request, change: int) -> None:
        self._length += change
        if request.adapter:
            digest = request.adapter.digest
            self.wanted_adapters[digest] += change
            if not self.wanted_adapters[digest]:
                del self.wanted_adapters[digest]
