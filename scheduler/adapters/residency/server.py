"""This server's residency: its host memory, and pins that span host memory and the engine's device pools."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from lorakeet.scheduler.adapters.reader import Loaded
from lorakeet.scheduler.adapters.residency.interface import Lease, Location, Source
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.policy.request import Adapter
from lorakeet.scheduler.workers.turns import current_tenant

# A pin whose room is held by long requests takes effect when they end. The reply does not wait for that.
INSTALL_WAIT_SECONDS = 5
INSTALL_POLL_SECONDS = 0.02


class DevicePools(Protocol):
    """The executors' pools of adapters, which the engine keeps."""

    def pin(self, adapter: Adapter) -> None: ...

    def unpin(self, digest: str) -> None: ...

    def check_fit(self, digest: str, size: int) -> None: ...

    def set_retired(self, digest: str, is_retired: bool) -> None: ...

    def is_resident(self, digest: str) -> bool: ...


class ServerResidency:
    """Implements Residency. A pinned adapter stays in host memory too, because a new executor is filled from there."""

    def __init__(self, staging: Staging, pools: DevicePools) -> None:
        self._staging = staging
        self._pools = pools
        self._pin_counts: Counter[str] = Counter()  # by digest, which several names may share

    async def acquire(self, source: Source, tenant: str) -> Lease:
        return await self._staging.acquire(source, tenant)

    async def offer(self, loaded: Loaded) -> None:
        await self._staging.offer(loaded)

    def follow_names(self, named_digests: Callable[[], set[str]]) -> None:
        self._staging.named_digests = named_digests

    def set_retired(self, digest: str, is_retired: bool) -> None:
        self._pools.set_retired(digest, is_retired)

    async def pin(self, source: Source) -> Lease:
        lease = await self._staging.acquire(source, current_tenant.get())
        digest = lease.adapter.digest
        try:
            self.check_fit(digest, device_size=lease.adapter.size, host_size=lease.host_size)
        except BaseException:
            lease.release()
            raise

        self._pin_counts[digest] += 1
        self._staging.pin(lease)
        self._pools.pin(lease.adapter)
        try:
            await self._wait_for_install(digest)
        except asyncio.CancelledError:
            self.unpin(lease)
            raise
        return lease

    def unpin(self, pin: Lease) -> None:
        digest = pin.adapter.digest
        self._pin_counts[digest] -= 1
        if self._pin_counts[digest] == 0:
            del self._pin_counts[digest]
            self._pools.unpin(digest)
            self._staging.unpin(digest)
        pin.release()

    def check_fit(self, digest: str, *, device_size: int, host_size: int) -> None:
        self._pools.check_fit(digest, device_size)
        self._staging.check_fit(digest, host_size)

    def locate(self, digest: str) -> Location:
        if self._pools.is_resident(digest):
            return Location.DEVICE
        if digest in self._staging:
            return Location.HOST_MEMORY
        return Location.DISK

    async def _wait_for_install(self, digest: str) -> None:
        deadline = time.monotonic() + INSTALL_WAIT_SECONDS
        while not self._pools.is_resident(digest) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(INSTALL_POLL_SECONDS)
