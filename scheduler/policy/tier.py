"""A budget of memory that holds adapters: the rules of eviction that the device pool and host memory share."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass
class _Entry:
    size: int
    users: int = 0
    is_retired: bool = False


class Tier:
    """Holds adapters by digest. One without users stays until its room is needed, least recently used first."""

    def __init__(self, capacity: int, max_entries: int | None = None) -> None:
        self.capacity = capacity
        self.used = 0
        self.pins: dict[str, int] = {}  # sizes. A pinned adapter is never evicted, and may not have arrived yet.
        self.draining: set[str] = set()  # adapters that take no new users, so that a cold one gets its turn
        self._max_entries = max_entries
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def users(self, key: str) -> int:
        entry = self._entries.get(key)
        return entry.users if entry else 0

    def room_beside_pins(self, key: str) -> int:
        """Returns the most memory that an adapter could ever have, given the other adapters that are pinned."""
        pinned_sizes = [size for pinned, size in self.pins.items() if pinned != key]
        if len(pinned_sizes) == self._max_entries:
            return 0
        return self.capacity - sum(pinned_sizes)

    def make_room(self, size: int) -> list[str] | None:
        """Evicts idle adapters until one of `size` fits, and returns them. If it cannot fit, returns None."""
        idle = (key for key, entry in self._entries.items() if not entry.users)
        victims = self._choose_victims(size, idle)
        if victims is None:
            return None
        for key in victims:
            self.remove(key)
        return victims

    def drain_for(self, size: int, drain_first: Collection[str] = ()) -> None:
        """Marks as draining the adapters that must go for one of `size`.

        Those already draining are chosen again, then idle ones and those in `drain_first`, then the least used.
        """

        def reluctance(key: str) -> tuple[bool, bool, int]:
            users = self.users(key)
            is_new_choice = key not in self.draining
            is_wanted = users > 0 and key not in drain_first
            return is_new_choice, is_wanted, users

        victims = self._choose_victims(size, sorted(self._entries, key=reluctance))
        self.draining = set(victims or ())

    def add(self, key: str, size: int) -> None:
        self._entries[key] = _Entry(size)
        self.used += size

    def remove(self, key: str) -> None:
        entry = self._entries.pop(key)
        self.used -= entry.size

    def use(self, key: str) -> None:
        self._entries[key].users += 1

    def release(self, key: str) -> None:
        self._entries[key].users -= 1
        self._entries.move_to_end(key, last=not self._entries[key].is_retired)

    def set_retired(self, key: str, is_retired: bool) -> None:
        """A retired adapter is the first to be evicted, however lately it was used."""
        if key in self._entries:
            self._entries[key].is_retired = is_retired
            self._entries.move_to_end(key, last=not is_retired)

    def _choose_victims(self, size: int, candidates: Iterable[str]) -> list[str] | None:
        """Returns the first unpinned candidates without which an adapter of `size` fits, or None if all are too few."""
        unpinned = (key for key in candidates if key not in self.pins)
        victims = []
        shortfall = self.used + size - self.capacity
        entries_left = len(self._entries)
        while shortfall > 0 or entries_left == self._max_entries:
            key = next(unpinned, None)
            if key is None:
                return None
            victims.append(key)
            shortfall -= self._entries[key].size
            entries_left -= 1
        return victims
