"""Logs how much a replica did, after each stretch of continuous work and at intervals during a long one."""

import logging
import time
from dataclasses import dataclass

from lorakeet.link.plan import Result

log = logging.getLogger(__name__)

MIN_SECONDS = 1  # A shorter stretch is not logged.
MAX_SECONDS = 30


@dataclass
class _Stretch:
    started: float
    steps: int = 0
    tokens: int = 0
    busy_seconds: float = 0
    idle_seconds: float = 0  # between its steps


class ThroughputLog:
    def __init__(self) -> None:
        self._stretch: _Stretch | None = None

    def record(self, result: Result, has_more_work: bool) -> None:
        now = time.monotonic()
        if self._stretch is None:
            self._stretch = _Stretch(started=now - result.busy_seconds)
        else:
            self._stretch.idle_seconds += result.idle_seconds
        stretch = self._stretch
        stretch.steps += 1
        stretch.tokens += sum(map(len, result.tokens))
        stretch.busy_seconds += result.busy_seconds

        elapsed = now - stretch.started
        if has_more_work and elapsed < MAX_SECONDS:
            return
        self._stretch = None
        if elapsed >= MIN_SECONDS:
            self._log(stretch, elapsed)

    def _log(self, stretch: _Stretch, elapsed: float) -> None:
        waiting = ""
        if stretch.busy_seconds:
            idle_share = stretch.idle_seconds / (stretch.idle_seconds + stretch.busy_seconds)
            waiting = f" The executor waited for {idle_share:.2%} of that time."
        log.info("%d steps gave %d tokens in %.1f s.%s", stretch.steps, stretch.tokens, elapsed, waiting)
