"""What the registry needs of a server's memory."""

import enum
from collections.abc import Callable, Hashable
from typing import Protocol

from lorakeet.scheduler.adapters.reader import Loaded, Profile
from lorakeet.scheduler.policy.request import Adapter


class Source(Hashable, Protocol):
    """Something that an adapter can be loaded from. Equal sources share one load."""

    @property
    def digest(self) -> str | None:
        """The adapter's digest, or None until the adapter has been read."""

    def load(self) -> Loaded:
        """Reads and packs the adapter. It blocks."""


class Lease:
    """Keeps an adapter in host memory until it is released. Releasing it twice is harmless."""

    def __init__(self, profile: Profile, adapter: Adapter, host_size: int, on_release: Callable[[str], None]) -> None:
        self.profile = profile
        self.adapter = adapter
        self.host_size = host_size
        self._on_release = on_release
        self._is_released = False

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._on_release(self.adapter.digest)


class Location(enum.Enum):
    """The place nearest to the kernels that has a copy of an adapter."""

    DISK = enum.auto()
    HOST_MEMORY = enum.auto()
    DEVICE = enum.auto()


class Residency(Protocol):
    """Decides which adapters one server holds in memory. It knows them by digest, and runs on the event loop."""

    async def acquire(self, source: Source, tenant: str) -> Lease:
        """Leases the adapter. If it is not in host memory, this waits for room and loads it."""

    async def offer(self, loaded: Loaded) -> None:
        """Keeps an adapter that has just been checked for its first request, if that costs no named one its room."""

    def follow_names(self, named_digests: Callable[[], set[str]]) -> None:
        """Takes the function that tells which adapters have a name. Any other is the first to be evicted."""

    def set_retired(self, digest: str, is_retired: bool) -> None:
        """Says that a version has become old or has been unloaded, or the reverse. Such a one leaves a device first."""

    async def pin(self, source: Source) -> Lease:
        """Keeps the adapter in host memory and on the device, until the lease is passed to `unpin`."""

    def unpin(self, pin: Lease) -> None:
        """Releases a lease from `pin`. The adapter stays pinned while it has other pins."""

    def check_fit(self, digest: str, *, device_size: int, host_size: int) -> None:
        """Raises ResourceExhaustedError if the adapter could never be served beside those that are pinned."""

    def locate(self, digest: str) -> Location:
        """Tells where the adapter is now."""
