"""The requests that wait for a row: in order of arrival within a tenant, and in fair turns between tenants."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter

from lorakeet.scheduler.policy.request import Request

by_arrival = attrgetter("arrival")


class RequestQueue:
    """Start-time fair queueing. Each tenant has a clock that its tokens advance, more slowly the greater its weight.

    The tenant with the earliest clock goes next. No clock lags that of the last to go, so idleness earns nothing.
    """

    def __init__(self) -> None:
        self.lanes: dict[str, list[Request]] = {}  # by tenant, and never empty
        self.adapters: Counter[str] = Counter()  # that its requests want
        self._length = 0
        self._clocks: dict[str, float] = {}
        self._now = 0.0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self.lanes.values())

    def add(self, request: Request) -> None:
        """A preempted request goes back to its old place."""
        insort(self.lanes.setdefault(request.tenant, []), request, key=by_arrival)
        self._count(request, 1)

    def discard(self, request: Request) -> None:
        lane = self.lanes.get(request.tenant, [])
        index = bisect_left(lane, request.arrival, key=by_arrival)
        if lane[index : index + 1] == [request]:
            del lane[index]
            self._count(request, -1)
            if not lane:
                del self.lanes[request.tenant]

    def charge(self, request: Request, tokens: int) -> None:
        self._clocks[request.tenant] = self._clock(request.tenant) + tokens / request.weight

    def forget_debts(self) -> None:
        """What a tenant takes while nobody else wants anything costs the others nothing."""
        self._clocks.clear()

    def in_turn(self, first: Mapping[str, Iterable[Request]], closed: set[str]) -> Iterator[Request]:
        """Each tenant's `first` requests, then its waiting ones unless it is `closed`. Charges count as they come."""
        self._clocks = {tenant: clock for tenant, clock in self._clocks.items() if clock > self._now}
        lanes = {tenant: chain(first.get(tenant, ()), self.lanes.get(tenant, ())) for tenant in {*first, *self.lanes}}
        heads = [(self._clock(tenant), (head := next(lane)).arrival, head) for tenant, lane in lanes.items()]
        heapq.heapify(heads)
        while heads:
            clock, _, request = heapq.heappop(heads)
            if request.row is None and request.tenant in closed:
                continue
            computed, before, self._now = request.computed, self._now, max(self._now, clock)
            yield request
            if request.computed == computed:  # It could not go after all.
                self._now = before
            if following := next(lanes[request.tenant], None):
                heapq.heappush(heads, (self._clock(request.tenant), following.arrival, following))

    def _count(self, request: Request, change: int) -> None:
        self._length += change
        if request.adapter:
            self.adapters[request.adapter.digest] += change
            if not self.adapters[request.adapter.digest]:
                del self.adapters[request.adapter.digest]

    def _clock(self, tenant: str) -> float:
        return max(self._now, self._clocks.get(tenant, 0))
