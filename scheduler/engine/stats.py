"""Counts and latencies since the start, for the metrics and for `lorakeet status`."""

import time
from bisect import bisect_left
from collections import Counter

from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy.request import Progress

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
MAX_TENANTS, MAX_LABEL, OTHERS = 100, 64, "(other)"


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.total = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(BUCKETS, seconds / count)] += count
        self.total += seconds


class Stats:
    def __init__(self) -> None:
        self.events: Counter[str] = Counter()
        self.statuses: Counter[str] = Counter()  # of ended calls
        self.prompt_tokens: Counter[str] = Counter()  # by tenant
        self.generated_tokens: Counter[str] = Counter()
        self.first_token, self.between_tokens, self.whole_request = Histogram(), Histogram(), Histogram()

    def count_tokens(self, progress: Progress, stream: Stream) -> None:
        request, now, count = progress.request, time.monotonic(), len(progress.tokens)
        if not count and not progress.end:
            return
        tenant = request.tenant[:MAX_LABEL]
        if tenant not in self.prompt_tokens and len(self.prompt_tokens) >= MAX_TENANTS:
            tenant = OTHERS
        if stream.last_token is None:
            self.first_token.add(now - stream.opened)
            self.prompt_tokens[tenant] += request.prompt_length
            self.events["cached_prompt_tokens"] += request.cached_tokens or 0
        else:
            self.between_tokens.add(now - stream.last_token, count)
        stream.last_token = now
        self.generated_tokens[tenant] += count
        if progress.drafted:
            self.events.update(drafted_tokens=progress.drafted, accepted_draft_tokens=count - 1)
        if progress.end:
            self.whole_request.add(now - stream.opened)
