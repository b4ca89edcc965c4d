"""Deals a model's paged states into groups, so that one pool of equal pages serves full and windowed layers alike.

A page holds the same tokens of every state of one group, and each group has its own page table. A group has only full
states or only windowed ones, which lets a windowed group give back its pages behind the window.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

MAX_GROUPS = 8  # Each costs the scheduler a page table to keep.


class StateSize(NamedTuple):
    page_bytes: int
    window: int | None


class Place(NamedTuple):
    """Where a state lies in the pages of its group."""

    group: int
    offset: int  # in bytes


@dataclass(frozen=True)
class PageGroups:
    """How many groups there are of each kind. The full ones are numbered first."""

    full: int = 1
    windowed: int = 0
    window: int = 0  # what the windowed groups keep. A state with a longer window counts as full.

    def place(self, states: Mapping[str, StateSize]) -> dict[str, Place]:
        """Puts each state, largest first, in the emptiest group of its kind."""
        filled = [0] * (self.full + self.windowed)
        places = {}
        for name in sorted(states, key=lambda name: -states[name].page_bytes):
            group = min(self._groups_for(states[name]), key=filled.__getitem__)
            places[name] = Place(group, offset=filled[group])
            filled[group] += states[name].page_bytes
        return places

    def page_bytes(self, states: Mapping[str, StateSize]) -> int:
        """Returns the size of the fullest group."""
        ends = (place.offset + states[name].page_bytes for name, place in self.place(states).items())
        return max(ends, default=0)

    def _groups_for(self, state: StateSize) -> range:
        if _fits_window(state, self.window):
            return range(self.full, self.full + self.windowed)
        return range(self.full)


def choose_groups(states: Mapping[str, StateSize], context: int, maximum: Callable[[int], int]) -> PageGroups:
    """Returns the groups that waste least. `maximum` is over a replica's executors, which all choose the same."""
    own_windows = [state.window for state in states.values() if state.window and state.window < context]
    window = maximum(max(own_windows, default=0))
    if not window:
        return PageGroups()
    full_states = maximum(sum(1 for state in states.values() if not _fits_window(state, window)))
    if not full_states:
        return PageGroups(full=0, windowed=1, window=window)

    def cost(groups: PageGroups) -> int:
        """A product, so that a saving of a tenth counts the same for short rows as for long ones."""
        page_bytes = maximum(groups.page_bytes(states))
        short_row = page_bytes * (groups.full + groups.windowed)
        long_row = page_bytes * (groups.full * context + groups.windowed * window)
        return short_row * long_row

    return min(_candidates(window), key=cost)


def _candidates(window: int) -> Iterator[PageGroups]:
    """Yields the fewest groups first. A single one is best if the windows would save less than the padding costs."""
    yield PageGroups()
    for count in range(2, MAX_GROUPS + 1):
        for full in range(1, count):
            yield PageGroups(full=full, windowed=count - full, window=window)


def _fits_window(state: StateSize, window: int) -> bool:
    return state.window is not None and state.window <= window
