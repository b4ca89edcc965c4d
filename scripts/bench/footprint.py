"""The memory that a server's executor takes besides its KV cache and its adapters."""

from collections.abc import Sequence
from typing import NamedTuple

import psutil

from lorakeet.kernels.step import PAGE_TOKENS
from scripts.bench.ceilings import VALUE_BYTES, Costs
from scripts.load.jobs import Job
from scripts.server import Server


class Footprint(NamedTuple):
    """In bytes."""

    total: int  # all that is resident now
    caches: int  # the KV and adapters in that
    peak: int  # the most that was ever resident besides them

    @property
    def resident(self) -> int:
        return self.total - self.caches


class FootprintMeter:
    """It must be made before the server's first request, and be told of every job.

    The caches take memory only as they are written. Only bytes that were surely written count as theirs, so the rest
    of a huge page that they have begun is charged to the executor.
    """

    def __init__(self, server: Server, costs: Costs, kv_memory: int) -> None:
        self._server = server
        self._costs = costs
        self._kv_memory = kv_memory
        self._loading_peak = self._peak()
        self._kv_tokens = 0
        self._adapters: set[str] = set()

    def count(self, jobs: Sequence[Job]) -> None:
        """Whole pages stay in the prefix cache, and none is used again while there are untouched ones."""
        for job in jobs:
            stored_tokens = len(job.prompt) + job.output_tokens - 1  # No step reads the last token.
            self._kv_tokens += stored_tokens - stored_tokens % PAGE_TOKENS
            if job.adapter:
                self._adapters.add(job.adapter)

    def read(self) -> Footprint:
        kv = min(self._kv_memory, VALUE_BYTES * self._kv_tokens * self._costs.kv)
        caches = kv + VALUE_BYTES * len(self._adapters) * self._costs.adapter
        (executor,) = psutil.Process(self._server.process.pid).children()
        total = executor.memory_info().rss
        peak = max(self._loading_peak, self._peak() - caches)  # While it loaded, the caches were empty.
        return Footprint(total, caches, peak)

    def _peak(self) -> int:
        _scheduler, executor = self._server.peak_bytes()
        return executor
