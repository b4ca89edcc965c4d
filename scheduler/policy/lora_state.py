"""Which adapters are in an executor's pool, where they lie, and which row uses which."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from enum import Enum, auto
from math import ceil
from typing import NamedTuple

from lorakeet.link.plan import Capacity, Install
from lorakeet.scheduler.policy.request import Adapter
from lorakeet.scheduler.policy.tier import Tier

# An executor makes its background copies in order. While few are queued there, the fair order decides who is next.
MAX_COPIES = 8


class LoadStatus(Enum):
    """The answer to a request for an adapter, in the plan that is being made."""

    RESIDENT = auto()  # It is in the pool, or on its way there.
    NEEDS_ROOM = auto()  # It is the first that does not fit, and the adapters in its way are now draining.
    DEFERRED = auto()  # Using it would delay the adapter that needs room, or too many copies are under way.


class Load(NamedTuple):
    """An adapter that a plan copies into the pool, and its place there."""

    adapter: Adapter
    install: Install


class LoraState:
    """Hands out the pool's slots and pages. An adapter keeps them while it is resident: nothing is ever moved."""

    def __init__(self, capacity: Capacity, events: Counter[str]) -> None:
        self._events = events
        self._page_bytes = capacity.adapter_page_bytes
        self._copies_in_background = capacity.background_copies
        self.tier = Tier(capacity.adapter_pages * self._page_bytes, max_entries=capacity.adapter_slots)
        # Both are heaps. Taking the lowest pages first keeps an adapter in one piece where it can.
        self._free_pages = list(range(capacity.adapter_pages))
        self._free_slots = list(range(1, capacity.adapter_slots + 1))
        self._residents: dict[str, Install] = {}  # by digest
        self._digest_of_row: dict[int, str] = {}
        self._loads: dict[str, Load] = {}  # by digest: those that the next plan must carry
        # Digests by slot, until every rank has ended the copy. A copy counts as a user, so its pages stay its own.
        self.copying: dict[int, str] = {}
        self._pins_to_load: dict[str, Adapter] = {}  # by digest
        self._draining_for: str | None = None  # the digest of the last adapter that needed room
        self._is_blocked = False  # An adapter has needed room in this plan.
        self._is_out_of_copies = False  # An adapter has been deferred for MAX_COPIES in this plan.

    def footprint(self, size: int) -> int:
        """Rounds a size in bytes up to whole pages."""
        return ceil(size / self._page_bytes) * self._page_bytes

    def can_ever_hold(self, adapter: Adapter) -> bool:
        return self.footprint(adapter.size) <= self.tier.room_beside_pins(adapter.digest)

    def is_ready(self, digest: str) -> bool:
        """Whether a chunk of the next plan could use an adapter."""
        install = self._residents.get(digest)
        return install is not None and install.slot not in self.copying

    def waits_for_a_copy(self, adapter: Adapter) -> bool:
        """Whether a request for this adapter should stay in the queue until a copy has ended.

        One request takes its seat during its adapter's copy, which keeps the adapter from being evicted unused.
        Any others come after it, and so can share its prefix.
        """
        install = self._residents.get(adapter.digest)
        if install is None:
            return self._is_out_of_copies
        return install.slot in self.copying and self.tier.users(adapter.digest) > 1

    def pin(self, adapter: Adapter) -> None:
        """Keeps an adapter resident, from the first plan that has room for it."""
        self.tier.pins[adapter.digest] = self.footprint(adapter.size)
        self._pins_to_load[adapter.digest] = adapter

    def unpin(self, digest: str) -> None:
        self.tier.pins.pop(digest, None)
        self._pins_to_load.pop(digest, None)

    def begin_plan(self) -> None:
        self._is_blocked = False
        self._is_out_of_copies = False
        for adapter in list(self._pins_to_load.values()):
            if self.load(adapter) is LoadStatus.RESIDENT:
                del self._pins_to_load[adapter.digest]

    def load(self, adapter: Adapter, drain_first: Callable[[], Collection[str]] = tuple) -> LoadStatus:
        """Makes an adapter resident if it can. Within a plan, call this in order of priority.

        If adapters in use must drain to make room, those whose digests `drain_first` returns are preferred.
        """
        digest = adapter.digest
        if digest in self._residents:
            if self._is_blocked and digest in self.tier.draining:
                return LoadStatus.DEFERRED
            return LoadStatus.RESIDENT
        if self._is_blocked:
            return LoadStatus.DEFERRED
        if len(self.copying) == MAX_COPIES:
            self._is_out_of_copies = True
            return LoadStatus.DEFERRED

        size = self.footprint(adapter.size)
        evicted = self.tier.make_room(size)
        if evicted is None:
            self._drain_for(digest, size, drain_first())
            return LoadStatus.NEEDS_ROOM
        for victim in evicted:
            self._free(victim)
        self._allocate(adapter, size)
        self._events["adapter_loads"] += 1
        self._events["adapter_evictions"] += len(evicted)
        return LoadStatus.RESIDENT

    def take_loads(self) -> list[Load]:
        loads = list(self._loads.values())
        self._loads.clear()
        return loads

    def end_copy(self, slot: int, failed: bool) -> None:
        """A failed copy's slot and pages are freed, so no row may be bound to it."""
        digest = self.copying.pop(slot)
        self.tier.release(digest)
        if failed:
            self.tier.remove(digest)
            self._free(digest)

    def bind(self, row: int, adapter: Adapter) -> int:
        """Records that a row uses a resident adapter, and returns the adapter's slot."""
        self.tier.use(adapter.digest)
        self._digest_of_row[row] = adapter.digest
        return self._residents[adapter.digest].slot

    def unbind(self, row: int) -> None:
        digest = self._digest_of_row.pop(row, None)
        if digest:
            self.tier.release(digest)

    def in_use(self) -> set[str]:
        return set(self._digest_of_row.values())

    def check(self) -> None:
        held_pages = sum(len(install.pages) for install in self._residents.values())
        all_pages = held_pages + len(self._free_pages)
        users = sum(self.tier.users(digest) for digest in self._residents)
        assert held_pages * self._page_bytes == self.tier.used, "adapter pages do not add up"
        assert all_pages * self._page_bytes == self.tier.capacity, "adapter pages do not add up"
        assert users == len(self._digest_of_row) + len(self.copying), "adapter users do not add up"

    def _drain_for(self, digest: str, size: int, drain_first: Collection[str]) -> None:
        if digest != self._draining_for:
            self.tier.draining.clear()  # Those were chosen for another adapter.
        self._draining_for = digest
        self._is_blocked = True
        self.tier.drain_for(size, drain_first)

    def _allocate(self, adapter: Adapter, size: int) -> None:
        slot = heapq.heappop(self._free_slots)
        pages = [heapq.heappop(self._free_pages) for _ in range(size // self._page_bytes)]
        install = Install(slot, pages, adapter.handles)
        self._residents[adapter.digest] = install
        self._loads[adapter.digest] = Load(adapter, install)
        self.tier.add(adapter.digest, size)
        if self._copies_in_background:
            self.copying[slot] = adapter.digest
            self.tier.use(adapter.digest)

    def _free(self, digest: str) -> None:
        install = self._residents.pop(digest)
        self._loads.pop(digest, None)
        heapq.heappush(self._free_slots, install.slot)
        for page in install.pages:
            heapq.heappush(self._free_pages, page)
