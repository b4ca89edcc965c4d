"""Counts and latencies since the start, for the metrics and for `lorakeet status`."""

import time
from collections import Counter

from lorakeet.scheduler.engine.adapter_stats import AdapterStats
from lorakeet.scheduler.engine.histogram import Histogram
from lorakeet.scheduler.engine.presence import Presence
from lorakeet.scheduler.engine.streams import Stream

# Callers choose their tenants' names, so the metrics' labels need limits.
MAX_TENANTS = 100
MAX_LABEL_LENGTH = 64
OTHER_TENANTS = "(other)"


class Stats:
    def __init__(self) -> None:
        self.events: Counter[str] = Counter()
        self.statuses: Counter[str] = Counter()  # of ended calls
        self.prompt_tokens: Counter[str] = Counter()  # by tenant
        self.generated_tokens: Counter[str] = Counter()  # by tenant
        self.first_token = Histogram()
        self.between_tokens = Histogram()
        self.whole_request = Histogram()
        self.adapters = AdapterStats()
        self.presence = Presence()

    def count_tokens(self, stream: Stream) -> None:
        """Counts the outputs that a stream holds, as they go out. The first token of a request goes out alone."""
        count = 0
        for output in stream.held:
            count += len(output.tokens)
            if output.drafted:
                self.events["drafted_tokens"] += output.drafted
                self.events["accepted_draft_tokens"] += output.accepted
        last_output = stream.held[-1]
        if not count and not last_output.end:
            return
        now = time.monotonic()

        timeline = stream.timeline
        if timeline.last_token_at is None:
            timeline.first_token_at = now
            request = last_output.request
            stream.tenant_label = self._label(request.tenant)
            self.first_token.add(now - timeline.opened_at)
            self.prompt_tokens[stream.tenant_label] += request.prompt_length
            self.events["cached_prompt_tokens"] += request.progress.cached_tokens or 0
        else:
            self.between_tokens.add(now - timeline.last_token_at, count)
        timeline.last_token_at = now
        self.generated_tokens[stream.tenant_label] += count
        if last_output.end:
            self.whole_request.add(now - timeline.opened_at)

    def _label(self, tenant: str) -> str:
        label = tenant[:MAX_LABEL_LENGTH]
        if label in self.prompt_tokens or len(self.prompt_tokens) < MAX_TENANTS:
            return label
        return OTHER_TENANTS
