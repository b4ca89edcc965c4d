"""Counts of latencies, in the buckets that the metrics show."""

from bisect import bisect_left
from dataclasses import dataclass, field

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)  # upper bounds, in seconds


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))  # The last is for anything longer.
    total: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / max(1, sum(self.counts))

    def add(self, seconds: float, count: int = 1) -> None:
        """Records `count` events that took `seconds` between them."""
        bucket = bisect_left(BUCKETS, seconds / count)
        self.counts[bucket] += count
        self.total += seconds

    def copy(self) -> "Histogram":
        return Histogram(self.counts.copy(), self.total)
