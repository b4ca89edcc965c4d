"""Keeps adapters on the device, and in host memory, from which a new executor would be filled."""

import asyncio
import time
from collections import Counter

from lorakeet.scheduler.adapters.residency.staging import Lease, Source, Staging
from lorakeet.scheduler.engine.engine import Engine

# A pin whose room is held by long requests takes effect when they end. The reply does not wait for that.
INSTALL_WAIT_SECONDS = 5


class Pins:
    def __init__(self, staging: Staging, engine: Engine) -> None:
        self._staging, self._engine = staging, engine
        self._names: Counter[str] = Counter()  # that pin each digest

    def check_fit(self, digest: str, device_size: int, host_size: int) -> None:
        self._engine.check_fit(digest, device_size)
        self._staging.check_fit(digest, host_size)

    async def take(self, source: Source) -> Lease:
        lease = await self._staging.acquire(source)
        digest = lease.adapter.digest
        try:
            self.check_fit(digest, lease.adapter.size, lease.host_size)
        except BaseException:
            lease.release()
            raise
        self._names[digest] += 1
        self._staging.pin(lease)
        self._engine.pin(lease.adapter)
        try:
            deadline = time.monotonic() + INSTALL_WAIT_SECONDS
            while not self._engine.is_resident(digest) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            self.drop(lease)
            raise
        return lease

    def drop(self, lease: Lease | None) -> None:
        if lease is None:
            return
        digest = lease.adapter.digest
        self._names -= Counter([digest])
        if digest not in self._names:
            self._engine.unpin(digest)
            self._staging.unpin(digest)
        lease.release()
