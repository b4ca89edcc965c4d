"""Remembers what has been found out about the chat formats in recent use."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from lorakeet.scheduler.workers.turns import Turns

T = TypeVar("T")

TENANTS_AT_ONCE = 64


class Cache(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()  # least recently used first
        # A tenant fills one entry at a time, so that a burst of its calls does the work only once.
        self._filling = Turns(TENANTS_AT_ONCE, per_tenant=1)

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        if key not in self._values:
            async with self._filling.take():
                if key not in self._values:
                    self._values[key] = await make()
        self._values.move_to_end(key)
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)
        return self._values[key]
