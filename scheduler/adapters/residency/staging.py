"""The host tier: packed adapters in shared memory, within a budget."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.common.sizes import exact_size
from lorakeet.link.shared_memory import Region, SharedMemory, footprint
from lorakeet.scheduler.adapters.reader import Loaded, Profile
from lorakeet.scheduler.policy.request import Adapter
from lorakeet.scheduler.policy.tier import Tier

# Each holds one adapter in private memory until it has room, so this bounds the excess over the budget.
LOADERS = 2


class Source(Hashable, Protocol):
    @property
    def digest(self) -> str | None:
        """None until it has been read."""

    def load(self) -> Loaded:
        """Blocks."""


@dataclass(frozen=True)
class Staged:
    profile: Profile
    adapter: Adapter
    region: Region


class Lease:
    """Keeps an adapter in shared memory. Releasing it twice is harmless."""

    def __init__(self, staged: Staged, on_release: Callable[[str], None]) -> None:
        self.profile, self.adapter, self.host_size = staged.profile, staged.adapter, staged.region.size
        self._on_release: Callable[[str], None] | None = on_release

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release:
            on_release(self.adapter.digest)


class Staging:
    def __init__(self, memory: SharedMemory, budget: int) -> None:
        self.tier = Tier(budget)
        self._memory = memory
        self._staged: dict[str, Staged] = {}
        self._source_turns: WeakValueDictionary[Source, asyncio.Lock] = WeakValueDictionary()
        self._tenant_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._loaders = asyncio.Semaphore(LOADERS)
        self._threads = ThreadPoolExecutor(LOADERS, "adapter")
        self._room_turn = asyncio.Lock()
        self._changed = asyncio.Event()

    def hold(self, digest: str) -> Lease:
        """A lease on an adapter that is staged already."""
        self.tier.use(digest)
        return Lease(self._staged[digest], self._release)

    async def acquire(self, source: Source, tenant: str = "") -> Lease:
        if lease := self._try_hold(source.digest):
            return lease
        # A tenant queues for the loaders one adapter at a time, so that its flood does not go before everyone else.
        async with (
            self._tenant_turns.setdefault(tenant, asyncio.Lock()),
            self._source_turns.setdefault(source, asyncio.Lock()),
        ):
            while source.digest in self.tier.draining:
                await self._changed.wait()
            if lease := self._try_hold(source.digest):
                return lease
            await self._loaders.acquire()
            # Once begun, a load runs to its end, so a client that gives up finds the adapter ready next time.
            loading = asyncio.create_task(self._load(source))
            try:
                return await asyncio.shield(loading)
            except asyncio.CancelledError:
                loading.add_done_callback(_release_unclaimed)
                raise

    def check_fit(self, digest: str, size: int) -> None:
        if size > (room := self.tier.room_beside_pins(digest)):
            beside = f", of which pins leave {exact_size(room)}" if room < self.tier.capacity else ""
            raise ResourceExhaustedError(
                f"the adapter takes {exact_size(size)}, but host memory for adapters is "
                f"{exact_size(self.tier.capacity)}{beside}; raise --adapter-host-memory"
            )

    def pin(self, lease: Lease) -> None:
        self.tier.pins[lease.adapter.digest] = lease.host_size
        self._announce()

    def unpin(self, digest: str) -> None:
        del self.tier.pins[digest]
        self._announce()

    def _try_hold(self, digest: str | None) -> Lease | None:
        return self.hold(digest) if digest in self._staged and digest not in self.tier.draining else None

    async def _load(self, source: Source) -> Lease:
        try:
            profile, packed = await asyncio.wrap_future(self._threads.submit(source.load))
            digest, size = profile.summary.digest, footprint(packed.tensors)
            if lease := self._try_hold(digest):
                return lease
            async with self._room_turn:
                if digest not in self._staged:
                    await self._make_room(digest, size)
                    region, handles = await asyncio.wrap_future(
                        self._threads.submit(self._memory.write, packed.tensors)
                    )
                    adapter = Adapter(digest, profile.summary.size, packed.images(handles), profile.visual_digest)
                    self._staged[digest] = Staged(profile, adapter, region)
                    self.tier.add(digest, size)
                return self.hold(digest)
        finally:
            self._loaders.release()

    async def _make_room(self, digest: str, size: int) -> None:
        try:
            self.check_fit(digest, size)
            while (evicted := self.tier.make_room(size)) is None:
                self.tier.drain_for(size)
                await self._changed.wait()
                self.check_fit(digest, size)
        finally:
            self.tier.draining.clear()
            self._announce()
        for victim in evicted:
            self._memory.free(self._staged.pop(victim).region)

    def _release(self, digest: str) -> None:
        self.tier.release(digest)
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


def _release_unclaimed(loading: asyncio.Task[Lease]) -> None:
    if not loading.cancelled() and not loading.exception():
        loading.result().release()
