"""Which adapters' names are in a device pool or are waited for, as a router wants to know."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lorakeet.common.config import MAX_SLOTS

MAX_NAMES = 4 * MAX_SLOTS


class Presence:
    def __init__(self) -> None:
        self._open_calls: Counter[str] = Counter()  # by name
        self._digests: dict[str, str] = {}  # that last answered each name, the latest last

    @contextmanager
    def asking_for(self, names: Sequence[str]) -> Iterator[None]:
        self._open_calls.update(names)
        try:
            yield
        finally:
            for name in names:
                self._open_calls[name] -= 1
                if not self._open_calls[name]:
                    del self._open_calls[name]

    def note_answer(self, names: Sequence[str], digest: str) -> None:
        for name in names:
            self._digests.pop(name, None)
            self._digests[name] = digest
            if len(self._digests) > MAX_NAMES:
                del self._digests[next(iter(self._digests))]

    def resident_and_waiting(self, is_resident: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        resident = {name for name, digest in self._digests.items() if is_resident(digest)}
        return sorted(resident), sorted(self._open_calls.keys() - resident)
