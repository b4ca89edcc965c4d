"""Counts by adapter and version, for a bounded number of them."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lorakeet.scheduler.engine.histogram import Histogram

MAX_LABELS = 500
MAX_LABEL_LENGTH = 200  # It cuts only blends.
IDLE_SECONDS = 600  # Once labels run out, one that has been unused for so long makes room. It has been scraped by then.


class Answerer(NamedTuple):
    """One adapter of those that a call is for."""

    name: str
    version: int


class Label(NamedTuple):
    adapter: str
    version: str = ""

    @classmethod
    def of(cls, answerers: Sequence[Answerer] | None) -> "Label":
        """None stands for a call whose adapter does not exist, so that callers cannot make labels up."""
        if answerers is None:
            return UNKNOWN
        if not answerers:
            return BASE
        names = "+".join(answerer.name for answerer in answerers)
        return cls(names[:MAX_LABEL_LENGTH], "+".join(str(answerer.version) for answerer in answerers))


BASE = Label("(base)")
UNKNOWN = Label("(unknown)")
OTHER = Label("(other)")


@dataclass
class AdapterCounts:
    names: frozenset[str] = frozenset()  # of the adapters that a caller must be allowed in order to see these
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cold_loads: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    last_used: float = 0


class AdapterStats:
    def __init__(self) -> None:
        self._by_label: OrderedDict[Label, AdapterCounts] = OrderedDict()  # least recently used first
        self._other = AdapterCounts()

    def counts_for(self, answerers: Sequence[Answerer] | None) -> AdapterCounts:
        """Returns the counts that a call adds to."""
        now = time.monotonic()
        label = Label.of(answerers)
        if label not in self._by_label:
            if not self._make_room(now):
                return self._other
            self._by_label[label] = AdapterCounts(frozenset(answerer.name for answerer in answerers or ()))
        self._by_label.move_to_end(label)
        counts = self._by_label[label]
        counts.last_used = now
        return counts

    def snapshot(self) -> dict[Label, AdapterCounts]:
        """Returns copies, which another thread may read."""
        by_label = dict(self._by_label)
        if self._other.requests:
            by_label[OTHER] = self._other
        return {label: replace(counts, first_token=counts.first_token.copy()) for label, counts in by_label.items()}

    def _make_room(self, now: float) -> bool:
        if len(self._by_label) < MAX_LABELS:
            return True
        label, counts = next(iter(self._by_label.items()))
        if now - counts.last_used < IDLE_SECONDS:
            return False
        del self._by_label[label]
        return True
