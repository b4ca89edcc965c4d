"""The host tier: packed adapters in shared memory, within a budget."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.common.sizes import exact_size
from lorakeet.link.shared_memory import Region, SharedMemory, footprint
from lorakeet.lora.packing import PackedAdapter
from lorakeet.scheduler.adapters.reader import Profile
from lorakeet.scheduler.adapters.residency.interface import Lease, Source
from lorakeet.scheduler.policy.request import Adapter
from lorakeet.scheduler.policy.tier import Tier

# Each loader holds one adapter in private memory until it has room, so this bounds the excess over the budget.
LOADERS = 2


@dataclass(frozen=True)
class Staged:
    """An adapter that lies in shared memory."""

    profile: Profile
    adapter: Adapter
    region: Region


class Staging:
    """Loads adapters into shared memory on demand, and evicts idle ones to make room."""

    def __init__(self, memory: SharedMemory, budget: int) -> None:
        self.tier = Tier(budget)
        self._memory = memory
        self._staged: dict[str, Staged] = {}  # by digest
        self._threads = ThreadPoolExecutor(LOADERS, "adapter")
        self._free_loaders = asyncio.Semaphore(LOADERS)
        self._tenant_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._source_locks: WeakValueDictionary[Source, asyncio.Lock] = WeakValueDictionary()
        self._room_lock = asyncio.Lock()  # One adapter at a time makes room and moves in.
        self._tier_changed = asyncio.Event()

    def __contains__(self, digest: str) -> bool:
        return digest in self._staged

    def hold(self, digest: str) -> Lease:
        """Leases an adapter that is staged already."""
        self.tier.use(digest)
        staged = self._staged[digest]
        return Lease(staged.profile, staged.adapter, staged.region.size, self._release)

    async def acquire(self, source: Source, tenant: str) -> Lease:
        """Leases an adapter, and first loads it if it is not staged."""
        lease = self._try_to_hold(source.digest)
        if lease is not None:
            return lease

        # A tenant queues for the loaders one adapter at a time, so that its flood does not go before everyone else.
        tenant_lock = self._tenant_locks.setdefault(tenant, asyncio.Lock())
        source_lock = self._source_locks.setdefault(source, asyncio.Lock())
        async with tenant_lock, source_lock:
            while source.digest in self.tier.draining:
                await self._tier_changed.wait()
            lease = self._try_to_hold(source.digest)  # Another request may have loaded it meanwhile.
            if lease is not None:
                return lease
            return await self._load_even_if_cancelled(source)

    def check_fit(self, digest: str, size: int) -> None:
        """Refuses an adapter that would not fit even if all but the pinned ones left."""
        room = self.tier.room_beside_pins(digest)
        if size <= room:
            return
        limit = exact_size(self.tier.capacity)
        if room < self.tier.capacity:
            limit += f", of which pins leave {exact_size(room)}"
        raise ResourceExhaustedError(
            f"the adapter takes {exact_size(size)}, but host memory for adapters is {limit}; "
            "raise --adapter-host-memory"
        )

    def pin(self, lease: Lease) -> None:
        self.tier.pins[lease.adapter.digest] = lease.host_size
        self._wake_waiters()

    def unpin(self, digest: str) -> None:
        del self.tier.pins[digest]
        self._wake_waiters()

    def _try_to_hold(self, digest: str | None) -> Lease | None:
        if digest not in self._staged:
            return None
        if digest in self.tier.draining:
            return None
        return self.hold(digest)

    async def _load_even_if_cancelled(self, source: Source) -> Lease:
        """Once begun, a load runs to its end, so a client that gives up finds the adapter ready next time."""
        await self._free_loaders.acquire()
        loading = asyncio.create_task(self._load_and_free_loader(source))
        try:
            return await asyncio.shield(loading)
        except asyncio.CancelledError:
            loading.add_done_callback(_release_unclaimed)
            raise

    async def _load_and_free_loader(self, source: Source) -> Lease:
        try:
            profile, packed = await asyncio.wrap_future(self._threads.submit(source.load))
            digest = profile.summary.digest
            lease = self._try_to_hold(digest)  # Another source may have the same content.
            if lease is not None:
                return lease
            async with self._room_lock:
                if digest not in self._staged:
                    await self._stage(profile, packed)
                return self.hold(digest)
        finally:
            self._free_loaders.release()

    async def _stage(self, profile: Profile, packed: PackedAdapter) -> None:
        digest = profile.summary.digest
        host_size = footprint(packed.tensors)
        await self._make_room(digest, host_size)
        region, handles = await asyncio.wrap_future(self._threads.submit(self._memory.write, packed.tensors))
        adapter = Adapter(digest, profile.summary.size, packed.handles_by_rank(handles), profile.visual_digest)
        self._staged[digest] = Staged(profile, adapter, region)
        self.tier.add(digest, host_size)

    async def _make_room(self, digest: str, size: int) -> None:
        """Evicts idle adapters. If that is not enough, it waits for busy ones to drain."""
        try:
            while True:
                self.check_fit(digest, size)  # Each time, since a new pin may have taken the room.
                evicted = self.tier.make_room(size)
                if evicted is not None:
                    break
                self.tier.drain_for(size)
                await self._tier_changed.wait()
        finally:
            self.tier.draining.clear()
            self._wake_waiters()
        for victim in evicted:
            self._memory.free(self._staged.pop(victim).region)

    def _release(self, digest: str) -> None:
        self.tier.release(digest)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._tier_changed.set()
        self._tier_changed.clear()


def _release_unclaimed(loading: asyncio.Task[Lease]) -> None:
    if not loading.cancelled() and not loading.exception():
        loading.result().release()
