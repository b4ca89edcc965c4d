"""Which adapters are in an executor's pool, where, and which row uses which."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection

from lorakeet.link.plan import Capacity, Install
from lorakeet.scheduler.policy.request import Adapter
from lorakeet.scheduler.policy.tier import Tier


class LoraState:
    """An adapter keeps its slot and pages for as long as it is resident: nothing is ever moved."""

    def __init__(self, capacity: Capacity, events: Counter[str]) -> None:
        self._events = events
        self._page_bytes = capacity.adapter_page_bytes
        self.tier = Tier(capacity.adapter_pages * self._page_bytes, capacity.adapter_slots)
        # Heaps: the lowest pages first keeps an adapter in one piece where it can.
        self._free_pages = list(range(capacity.adapter_pages))
        self._free_slots = list(range(1, capacity.adapter_slots + 1))
        self._residents: dict[str, Install] = {}
        self._bindings: dict[int, str] = {}  # by row
        self._installs: dict[str, Adapter] = {}  # that the next plan must carry
        self._awaited_pins: dict[str, Adapter] = {}
        self._first_blocked: str | None = None
        self.is_blocked = False

    def footprint(self, size: int) -> int:
        return -(-size // self._page_bytes) * self._page_bytes

    def can_ever_hold(self, adapter: Adapter) -> bool:
        return self.footprint(adapter.size) <= self.tier.room_beside_pins(adapter.digest)

    def pin(self, adapter: Adapter) -> None:
        """Keeps it resident from the first plan that has room for it."""
        self.tier.pins[adapter.digest] = self.footprint(adapter.size)
        self._awaited_pins[adapter.digest] = adapter

    def unpin(self, digest: str) -> None:
        self.tier.pins.pop(digest, None)
        self._awaited_pins.pop(digest, None)

    def begin_plan(self) -> None:
        self.is_blocked = False
        for adapter in list(self._awaited_pins.values()):
            if self.make_resident(adapter):
                del self._awaited_pins[adapter.digest]

    def make_resident(self, adapter: Adapter, dispensable: Callable[[], Collection[str]] = tuple) -> bool:
        """Call it in order of priority. Once one is blocked, later ones pass only if they do not delay it.

        If adapters in use must leave, those that are `dispensable` go first.
        """
        digest = adapter.digest
        if digest in self._residents:
            return not (self.is_blocked and digest in self.tier.draining)
        if self.is_blocked:
            return False
        size = self.footprint(adapter.size)
        if (evicted := self.tier.make_room(size)) is None:
            if digest != self._first_blocked:
                self.tier.draining.clear()
            self.is_blocked, self._first_blocked = True, digest
            self.tier.drain_for(size, dispensable())
            return False
        for victim in evicted:
            self._forget(victim)
        pages = [heapq.heappop(self._free_pages) for _ in range(size // self._page_bytes)]
        self._residents[digest] = Install(heapq.heappop(self._free_slots), pages, adapter.images)
        self._installs[digest] = adapter
        self.tier.add(digest, size)
        self._events.update(adapter_loads=1, adapter_evictions=len(evicted))
        return True

    def take_installs(self) -> list[tuple[Adapter, Install]]:
        installs, self._installs = self._installs, {}
        return [(adapter, self._residents[digest]) for digest, adapter in installs.items()]

    def bind(self, row: int, adapter: Adapter) -> int:
        """Returns the slot of the row's tokens and logits. A row that is not bound has slot 0."""
        self.tier.use(adapter.digest)
        self._bindings[row] = adapter.digest
        return self._residents[adapter.digest].slot

    def unbind(self, row: int) -> None:
        if digest := self._bindings.pop(row, None):
            self.tier.release(digest)

    def in_use(self) -> set[str]:
        return set(self._bindings.values())

    def check(self) -> None:
        held = sum(len(install.pages) for install in self._residents.values())
        assert held * self._page_bytes == self.tier.used, "adapter pages do not add up"
        assert (held + len(self._free_pages)) * self._page_bytes == self.tier.capacity, "adapter pages do not add up"
        assert sum(map(self.tier.users, self._residents)) == len(self._bindings), "adapter users do not add up"

    def _forget(self, digest: str) -> None:
        install = self._residents.pop(digest)
        self._installs.pop(digest, None)
        heapq.heappush(self._free_slots, install.slot)
        for page in install.pages:
            heapq.heappush(self._free_pages, page)
