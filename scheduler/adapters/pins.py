"""Keeps the versions' pins in memory in step with a change that may still fail."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from lorakeet.common.errors import LorakeetError, UnavailableError
from lorakeet.scheduler.adapters.cancellation import uninterrupted
from lorakeet.scheduler.adapters.names import Names
from lorakeet.scheduler.adapters.residency.interface import Lease, Residency, Source
from lorakeet.scheduler.adapters.versions import Version

log = logging.getLogger(__name__)

RETRY_SECONDS = 5

Commit = Callable[[], Awaitable[Version]]


class Pins:
    def __init__(self, residency: Residency, names: Names) -> None:
        self._residency = residency
        self._names = names
        self._names_to_restore: asyncio.Queue[str] = asyncio.Queue()

    async def commit(self, commit: Commit, pinning: Source | None) -> Version:
        """Pins a source first, so that one without room changes nothing. The committed version then gets that pin."""
        pin = await self._residency.pin(pinning) if pinning else None
        return await uninterrupted(self._commit(commit, pin))

    @asynccontextmanager
    async def lending(self, old: Version | None) -> AsyncIterator[None]:
        """Lets a version use the room of the pin that it replaces. If it fails, the old one is pinned again."""
        if old is None or old.pin is None:
            yield
            return
        self.release(old)
        try:
            yield
        finally:
            await uninterrupted(self.restore(old))

    async def restore(self, version: Version) -> None:
        """Pins a version if its record says so."""
        if not self._should_be_pinned(version):
            return
        try:
            pin = await self._residency.pin(version)
        except UnavailableError as error:
            log.warning("Adapter %r cannot be pinned yet: %s", version.name, error)
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self.restore_soon, version.name)
        except LorakeetError as error:
            log.warning("Adapter %r cannot be pinned again: %s", version.name, error)
        else:
            self._give(version, pin)

    def restore_soon(self, name: str) -> None:
        """Has `keep_restoring` pin whatever the name's record says, as after another server's change."""
        self._names_to_restore.put_nowait(name)

    async def keep_restoring(self, lock_for: Callable[[str], asyncio.Lock]) -> None:
        while True:
            name = await self._names_to_restore.get()
            async with lock_for(name):  # A change to the name may have lent its pin.
                history = self._names.stored.get(name)
                for version in history.versions.values() if history else ():
                    if version.pin is None:
                        await self.restore(version)

    def release(self, version: Version) -> None:
        if version.pin is not None:
            self._residency.unpin(version.pin)
            version.pin = None

    async def _commit(self, commit: Commit, pin: Lease | None) -> Version:
        try:
            version = await commit()
        except BaseException:
            if pin is not None:
                self._residency.unpin(pin)
            raise
        if pin is not None:
            self._give(version, pin)
        return version

    def _give(self, version: Version, pin: Lease) -> None:
        self.release(version)
        version.pin = pin
        if not self._should_be_pinned(version):  # A client may have unloaded it meanwhile.
            self.release(version)

    def _should_be_pinned(self, version: Version) -> bool:
        return version.stored is not None and version.stored.pinned and self._names.is_stored(version)
