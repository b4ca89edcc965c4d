"""The host tier: packed adapters in shared memory, within a budget."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.common.sizes import exact_size
from lorakeet.link.shared_memory import Region, SharedMemory, footprint
from lorakeet.lora.packing import PackedAdapter
from lorakeet.scheduler.adapters.reader import Loaded, Profile
from lorakeet.scheduler.adapters.residency.interface import Lease, Source
from lorakeet.scheduler.policy.request import Adapter
from lorakeet.scheduler.policy.tier import Tier
from lorakeet.scheduler.workers.turns import Turns

# Each loader holds one adapter in private memory until it has room, so this bounds the excess over the budget.
LOADERS = 2


@dataclass(frozen=True)
class Staged:
    """An adapter that lies in shared memory."""

    profile: Profile
    adapter: Adapter
    region: Region


class Staging:
    """Loads adapters into shared memory on demand, and evicts idle ones to make room.

    Those that have lost their names go first, then those that were never used, then the least recently used.
    """

    def __init__(self, memory: SharedMemory, budget: int) -> None:
        self.tier = Tier(budget)
        self.named_digests: Callable[[], set[str]] = set  # The registry sets this.
        self._memory = memory
        self._staged: dict[str, Staged] = {}  # by digest
        self._never_used: dict[str, None] = {}  # digests, oldest first
        self._threads = ThreadPoolExecutor(LOADERS + 1, "adapter")  # The extra one writes what is offered.
        self._loaders = Turns(LOADERS, per_tenant=1)
        self._tenant_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._source_locks: WeakValueDictionary[Source, asyncio.Lock] = WeakValueDictionary()
        self._room_lock = asyncio.Lock()  # One adapter at a time makes room and moves in.
        self._tier_changed = asyncio.Event()

    def __contains__(self, digest: str) -> bool:
        return digest in self._staged

    def hold(self, digest: str) -> Lease:
        """Leases an adapter that is staged already."""
        self.tier.use(digest)
        self._never_used.pop(digest, None)
        staged = self._staged[digest]
        return Lease(staged.profile, staged.adapter, staged.region.size, self._release)

    async def acquire(self, source: Source, tenant: str) -> Lease:
        """Leases an adapter, and first loads it if it is not staged."""
        lease = self._try_to_hold(source.digest)
        if lease is not None:
            return lease

        # A tenant locks one source at a time, so that nobody who wants the same adapter waits behind its backlog.
        tenant_lock = self._tenant_locks.setdefault(tenant, asyncio.Lock())
        source_lock = self._source_locks.setdefault(source, asyncio.Lock())
        async with tenant_lock, source_lock:
            while source.digest in self.tier.draining:
                await self._tier_changed.wait()
            lease = self._try_to_hold(source.digest)  # Another request may have loaded it meanwhile.
            if lease is not None:
                return lease
            return await self._load_even_if_cancelled(source)

    async def offer(self, loaded: Loaded) -> None:
        """Stages an adapter that is packed already, if there is room that no named adapter needs."""
        profile, packed = loaded
        digest = profile.summary.digest
        if self._room_lock.locked():  # Its holder may wait for as long as a request runs.
            return
        async with self._room_lock:
            if digest in self._staged:
                return
            size = footprint(packed.tensors)
            self._evict_nameless_for(size)
            if self._has_room(size):
                with suppress(ResourceExhaustedError):  # Its first request will try again, and report it.
                    await self._stage(profile, packed)
                    self._never_used[digest] = None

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
        free_loader = await self._loaders.acquire()
        loading = asyncio.create_task(self._load(source))
        loading.add_done_callback(lambda _: free_loader())
        try:
            return await asyncio.shield(loading)
        except asyncio.CancelledError:
            loading.add_done_callback(_release_unclaimed)
            raise

    async def _load(self, source: Source) -> Lease:
        lease = self._try_to_hold(source.digest)  # The turn may have come from a cancelled request's load of it.
        if lease is not None:
            return lease
        profile, packed = await asyncio.wrap_future(self._threads.submit(source.load))
        digest = profile.summary.digest
        lease = self._try_to_hold(digest)  # Another source may have the same content.
        if lease is not None:
            return lease
        async with self._room_lock:
            if digest not in self._staged:
                await self._make_room(digest, footprint(packed.tensors))
                await self._stage(profile, packed)
            return self.hold(digest)

    async def _stage(self, profile: Profile, packed: PackedAdapter) -> None:
        digest = profile.summary.digest
        region, handles = await asyncio.wrap_future(self._threads.submit(self._memory.write, packed.tensors))
        adapter = Adapter(digest, profile.summary.size, packed.handles_by_rank(handles), profile.visual_digest)
        self._staged[digest] = Staged(profile, adapter, region)
        self.tier.add(digest, region.size)

    async def _make_room(self, digest: str, size: int) -> None:
        """Evicts idle adapters. If that is not enough, it waits for busy ones to drain."""
        try:
            while True:
                self.check_fit(digest, size)  # Each time, since a new pin may have taken the room.
                self._evict_nameless_for(size)
                self._evict_never_used_for(size)
                evicted = self.tier.make_room(size)
                if evicted is not None:
                    break
                self.tier.drain_for(size)
                await self._tier_changed.wait()
        finally:
            self.tier.draining.clear()
            self._wake_waiters()
        for victim in evicted:
            self._free(victim)

    def _evict_nameless_for(self, size: int) -> None:
        """If `size` does not fit, evicts every idle adapter that has no name, and every idle blend of one."""
        if self._has_room(size):
            return
        named = self.named_digests()
        for digest, staged in list(self._staged.items()):
            if not named.issuperset(staged.profile.digests) and not self.tier.users(digest):
                self._evict(digest)

    def _evict_never_used_for(self, size: int) -> None:
        while self._never_used and not self._has_room(size):
            self._evict(next(iter(self._never_used)))

    def _has_room(self, size: int) -> bool:
        return self.tier.used + size <= self.tier.capacity

    def _evict(self, digest: str) -> None:
        self.tier.remove(digest)
        self._free(digest)

    def _free(self, digest: str) -> None:
        self._never_used.pop(digest, None)
        self._memory.free(self._staged.pop(digest).region)

    def _release(self, digest: str) -> None:
        self.tier.release(digest)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._tier_changed.set()
        self._tier_changed.clear()


def _release_unclaimed(loading: asyncio.Task[Lease]) -> None:
    if not loading.cancelled() and not loading.exception():
        loading.result().release()
