"""A budget of memory that holds adapters: the rules that the device pool and host memory share."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass
class Holding:
    size: int
    users: int = 0


class Tier:
    """Keys are digests. An adapter without users stays until its room is needed, least recently used first."""

    def __init__(self, capacity: int, max_entries: int | None = None) -> None:
        self.capacity = capacity
        self.used = 0
        self.pins: dict[str, int] = {}  # sizes. A pinned adapter is never evicted, and may not have arrived yet.
        self.draining: set[str] = set()  # adapters that take no new users, so that a cold one gets its turn
        self._max_entries = max_entries
        self._held: OrderedDict[str, Holding] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._held

    def __len__(self) -> int:
        return len(self._held)

    def users(self, key: str) -> int:
        return self._held[key].users if key in self._held else 0

    def room_beside_pins(self, key: str) -> int:
        """The most that `key` could ever have."""
        others = [size for pinned, size in self.pins.items() if pinned != key]
        return 0 if len(others) == self._max_entries else self.capacity - sum(others)

    def make_room(self, size: int) -> list[str] | None:
        """Evicts idle adapters until one of `size` fits, and returns them. If that is not enough, returns None."""
        victims = self._cover(size, (key for key, held in self._held.items() if not held.users))
        for key in victims or ():
            self.remove(key)
        return victims

    def drain_for(self, size: int, dispensable: Collection[str] = ()) -> None:
        """Chooses who must go for an adapter of `size`. The choice stands until `draining` is cleared."""

        def reluctance(key: str) -> tuple[bool, bool, int]:
            return key not in self.draining, self.users(key) > 0 and key not in dispensable, self.users(key)

        order = sorted(self._held, key=reluctance)
        self.draining = set(self._cover(size, order) or ())

    def add(self, key: str, size: int) -> None:
        self._held[key] = Holding(size)
        self.used += size

    def remove(self, key: str) -> None:
        self.used -= self._held.pop(key).size

    def use(self, key: str) -> None:
        self._held[key].users += 1

    def release(self, key: str) -> None:
        self._held[key].users -= 1
        self._held.move_to_end(key)

    def _cover(self, size: int, candidates: Iterable[str]) -> list[str] | None:
        """The first candidates without which an adapter of `size` fits."""
        victims: list[str] = []
        unpinned = (key for key in candidates if key not in self.pins)
        short = self.used + size - self.capacity
        while short > 0 or len(self._held) - len(victims) == self._max_entries:
            if (key := next(unpinned, None)) is None:
                return None
            victims.append(key)
            short -= self._held[key].size
        return victims
