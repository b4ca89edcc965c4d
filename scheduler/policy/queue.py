"""The requests that wait for a row, in order of arrival."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from lorakeet.scheduler.policy.request import Request

by_arrival = attrgetter("arrival")


class RequestQueue:
    def __init__(self) -> None:
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, request: Request) -> None:
        """A preempted request goes back to its old place."""
        insort(self._requests, request, key=by_arrival)

    def discard(self, request: Request) -> None:
        index = bisect_left(self._requests, request.arrival, key=by_arrival)
        if self._requests[index : index + 1] == [request]:
            del self._requests[index]
