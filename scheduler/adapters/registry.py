"""Adapters by name. A name is looked for in the catalog, then among `--adapter`, then under `--adapter-dir`."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from lorakeet.common.errors import LorakeetError, NotFoundError, StartupError, UnavailableError, quoted
from lorakeet.link.shared_memory import footprint
from lorakeet.lora.files import Files, find_files
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs, MayRead, operator_folder
from lorakeet.scheduler.adapters.blobs.interface import Blobs
from lorakeet.scheduler.adapters.cancellation import UninterruptedWorkers, uninterrupted
from lorakeet.scheduler.adapters.catalog.interface import Catalog, Record
from lorakeet.scheduler.adapters.collector import Collector
from lorakeet.scheduler.adapters.names import BaseModel, Listed, Names, check_name
from lorakeet.scheduler.adapters.reader import AdapterReader, Loaded, Summary
from lorakeet.scheduler.adapters.residency.interface import Lease, Residency, Source
from lorakeet.scheduler.adapters.versions import AlreadyLoaded, Blend, Version, refusal_of
from lorakeet.scheduler.workers.pool import Workers
from lorakeet.scheduler.workers.turns import Turns

log = logging.getLogger(__name__)

HIDES_BASE = "the base model has this name too, but requests for it now get this adapter; an empty name gets the base"


class Registry:
    """Orders the steps of every change to a name: check the adapter, store its files, commit the name."""

    def __init__(
        self,
        reader: AdapterReader,
        adapter_dirs: AdapterDirs,
        catalog: Catalog,
        blobs: Blobs,
        residency: Residency,
        base: BaseModel,
    ) -> None:
        self._reader = reader
        self._adapter_dirs = adapter_dirs
        self._catalog = catalog
        self._blobs = blobs
        self._residency = residency
        self._base = base
        self._names = Names(reader, adapter_dirs)
        self._collector = Collector(catalog, blobs, self._names)
        # From its check to its commit, a new version is held whole in private memory.
        self._registrations = Turns(places=6, per_tenant=2)
        self._checkers = UninterruptedWorkers("adapter-check", threads=2, per_tenant=1)
        self._copiers = UninterruptedWorkers("adapter-copy", threads=2, per_tenant=1)
        self._finders = Workers("adapter-find", threads=12, per_tenant=4)  # They may wait long for the Hub.
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        residency.follow_names(self._names.digests)

    # Start-up

    async def open(self, command_line_adapters: Mapping[str, str]) -> None:
        """Registers the catalog's names, and those of `--adapter`, which come with their sources.

        Stored adapters are read on first use. Those on the command line are read now, to fail early.
        """
        for record in await asyncio.to_thread(self._catalog.records):
            self._adopt(record)
        for name, source in command_line_adapters.items():
            if name in self._names.registered:
                log.warning("--adapter %s is not used: the state folder has that name. Unload it and restart.", name)
                continue
            try:
                await self._open_from_command_line(name, source)
            except LorakeetError as error:
                raise StartupError(f"--adapter {name}={source}: {error}") from error
        for name in dict.fromkeys(self._base.names):
            # The others are not read until their first use, and would warn only then.
            was_read = name in self._names.registered and self._names.registered[name].record is None
            if not was_read and self._names.has_adapter(name, self._base.path):
                log.warning("Adapter %r: %s.", name, HIDES_BASE)

    def check_command_line_fit(self) -> None:
        """Checks that each `--adapter` fits in memory. Call it once the device pool's size is known."""
        for version in self._names.registered.values():
            summary = version.summary
            if version.record is not None or summary is None:
                continue
            try:
                self._residency.check_fit(summary.digest, device_size=summary.size, host_size=summary.size)
            except LorakeetError as error:
                raise StartupError(f"--adapter {version.name}: {error}") from error

    async def restore_pins(self) -> None:
        """Pins the adapters that the catalog has as pinned. Call it once the device pool's size is known."""
        for version in list(self._names.registered.values()):
            was_pinned = version.record is not None and version.record.pinned
            if was_pinned and self._names.is_registered(version):  # A client may have unloaded it meanwhile.
                await self._pin_again(version)

    async def _open_from_command_line(self, name: str, source: str) -> None:
        check_name(name)
        folder = await asyncio.to_thread(operator_folder, source)
        version = Version(name, self._reader, partial(find_files, folder))
        loaded = await asyncio.to_thread(version.load)
        self._names.registered[name] = version
        await self._residency.offer(loaded)
        self._log_warnings(version)

    # Using adapters

    def find(self, name: str) -> Version:
        """Returns the version that a change to `name` is about."""
        if name in self._base.names and not self._names.has_adapter(name, self._base.path):
            raise NotFoundError(f"there is no adapter named {quoted(name)}; that name means the base model")
        return self._names.find(name)

    def means_base(self, name: str, may_use: MayRead) -> bool:
        """Tells whether a request that gives this name is for the base model.

        An adapter that has one of the base's names answers to it, but only for callers who may use that adapter.
        The others get the base whether or not there is one, and so learn nothing.
        """
        if not name:
            return True
        if name not in self._base.names:
            return False
        return not may_use(name) or not self._names.has_adapter(name, self._base.path)

    def warnings(self, version: Version) -> list[str]:
        """Returns what an adapter's owner should know of its files and of its name."""
        warnings = list(version.summary.warnings) if version.summary else []
        if version.name in self._base.names:
            warnings.append(HIDES_BASE)
        return warnings

    def _log_warnings(self, version: Version) -> None:
        for warning in self.warnings(version):
            log.warning("Adapter %r: %s.", version.name, warning)

    async def listing(self) -> list[Listed]:
        """Returns every name, in sorted order."""
        return await self._names.listing()

    async def acquire(self, names: Sequence[str], weights: Sequence[float], tenant: str) -> Lease:
        """Leases the one adapter in `names`, or, if there are `weights`, the blend of them all."""
        versions = tuple(self._names.find(name) for name in names)
        unread = [version for version in versions if version.summary is None]
        source: Source = Blend(versions, tuple(weights)) if weights else versions[0]
        with self._keeping_files(versions):
            try:
                lease = await self._residency.acquire(source, tenant)
            except LorakeetError:
                for version in versions:
                    self._names.check_still_exists(version)
                raise
        for version in unread:
            self._log_warnings(version)
        return lease

    @contextmanager
    def _keeping_files(self, versions: Sequence[Version]) -> Iterator[None]:
        """Keeps the versions' stored files during the block, even if their names are replaced meanwhile."""
        keys = {version: version.record.key for version in versions if version.record}
        try:
            with self._collector.reading(keys.values()):
                yield
        finally:
            if not all(self._names.is_registered(version) for version in keys):
                self._collector.collect_soon()

    # Changing names

    async def load(self, name: str, source: str, pinned: bool, may_read: MayRead) -> Version:
        """Registers a copy of the adapter at `source`, which is under `--adapter-dir` or on the Hub."""
        check_name(name)
        try:
            files = await self._finders.run(partial(self._adapter_dirs.find, source, may_read))
        except (LorakeetError, OSError) as error:
            raise refusal_of(name, error) from error
        async with self._lock_for(name):
            return await self._register_copy(name, files, pinned)

    def upload_folder(self, size: int) -> AbstractContextManager[Path]:
        """Lends a folder with room for `size` bytes, to be filled and passed to `register_upload`."""
        return self._blobs.incoming(size)

    async def register_upload(self, name: str, folder: Path, pinned: bool) -> Version:
        async with self._lock_for(name), self._registrations.take():
            return await self._register(name, folder, pinned)

    async def set_pinned(self, name: str, pinned: bool) -> Version:
        async with self._lock_for(name):
            version = self.find(name)
            if version.record is not None:
                pin = await self._residency.pin(version) if pinned else None
                await uninterrupted(self._commit_pin(version, pin))
                return version
            if pinned:  # A pin must survive a restart, so its adapter is stored too.
                files = await self._finders.run(version.find_files)
                return await self._register_copy(name, files, pinned=True)
            return version

    async def unload(self, name: str) -> None:
        async with self._lock_for(name):
            self.find(name)  # Refuses an unknown name.
            await uninterrupted(self._commit_unload(name))

    def _lock_for(self, name: str) -> asyncio.Lock:
        """Changes to one name happen one at a time."""
        return self._name_locks.setdefault(name, asyncio.Lock())

    async def _register_copy(self, name: str, files: Files, pinned: bool) -> Version:
        size = sum(path.stat().st_size for path in files.values())
        async with self._registrations.take():  # First, so that a backlog reserves no room on the disk.
            with self._blobs.incoming(size) as folder:
                for file_name, path in files.items():
                    await self._copiers.run(partial(shutil.copyfile, path, folder / file_name))
                return await self._register(name, folder, pinned)

    async def _register(self, name: str, folder: Path, pinned: bool) -> Version:
        """Checks the very copy that will be served, stores it, and only then points the name at it."""
        loaded = await self._check(name, folder)
        profile, packed = loaded
        summary = profile.summary
        async with self._lending_pin(name):
            self._residency.check_fit(summary.digest, device_size=summary.size, host_size=footprint(packed.tensors))
            pin = await self._residency.pin(AlreadyLoaded(loaded)) if pinned else None
            version = await uninterrupted(self._commit_version(name, folder, summary, pin))
        await uninterrupted(self._residency.offer(loaded))
        return version

    async def _check(self, name: str, folder: Path) -> Loaded:
        """Loads the adapter in `folder` as serving it would, so that a bad one is refused now."""
        candidate = Version(name, self._reader, partial(find_files, folder))
        return await self._checkers.run(candidate.load)

    # Commits. Each changes the catalog first, and then makes the names in memory agree with it.

    async def _commit_version(self, name: str, folder: Path, summary: Summary, pin: Lease | None) -> Version:
        async with self._collector.changing():
            with self._unpinning_on_failure(pin):
                key = await asyncio.to_thread(self._blobs.put, folder)
                self._collector.discard(key)  # Of the new files and the old, those that end up with the name stay.
                self._discard_files_of(name)
                record = Record(name=name, key=key, pinned=pin is not None, summary=summary)
                await self._write_record(record)
            version = self._adopt(record)
            version.pin = pin
        log.info("Adapter %r is now %s.", name, summary.digest)
        self._log_warnings(version)
        return version

    async def _commit_pin(self, version: Version, pin: Lease | None) -> None:
        assert version.record is not None
        record = replace(version.record, pinned=pin is not None)
        async with self._collector.changing():
            with self._unpinning_on_failure(pin):
                await self._write_record(record)
            self._unpin(version)
            version.record = record
            version.pin = pin

    async def _commit_unload(self, name: str) -> None:
        async with self._collector.changing():
            await asyncio.to_thread(self._catalog.delete, name)
            self._discard_files_of(name)
            self._forget(name)

    def _discard_files_of(self, name: str) -> None:
        version = self._names.registered.get(name)
        if version is not None and version.record is not None:
            self._collector.discard(version.record.key)

    async def _write_record(self, record: Record) -> None:
        """Replaces the record that this server knows for the name.

        If the catalog has another by now, the change was prepared for a version that is gone. It is refused,
        and this server takes up the catalog's record, so that a retry can succeed.
        """
        name = record.name
        known_version = self._names.registered.get(name)
        expected = known_version.record if known_version else None
        if await asyncio.to_thread(self._catalog.replace, record, expected=expected):
            return

        current = await asyncio.to_thread(self._catalog.get, name)
        if current is None:
            self._forget(name)
        else:
            self._adopt(current)
        raise UnavailableError(f"adapter {quoted(name)} was changed elsewhere, so nothing was changed here; retry")

    def _adopt(self, record: Record) -> Version:
        """Points the record's name at its stored files, in place of whatever the name stood for."""

        def find_stored_files() -> Files:
            return find_files(self._blobs.open(record.key))

        self._forget(record.name)
        version = Version(record.name, self._reader, find_stored_files, record)
        self._names.registered[record.name] = version
        return version

    def _forget(self, name: str) -> None:
        version = self._names.remove(name)
        if version is not None:
            self._unpin(version)

    # Pins

    @asynccontextmanager
    async def _lending_pin(self, name: str) -> AsyncIterator[None]:
        """Lets a new version use the room of the pin that it replaces. If it fails, the old one is pinned again."""
        old = self._names.registered.get(name)
        if old is None or old.pin is None:
            yield
            return
        self._unpin(old)
        try:
            yield
        finally:
            if self._names.is_registered(old):
                await uninterrupted(self._pin_again(old))

    @contextmanager
    def _unpinning_on_failure(self, pin: Lease | None) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if pin is not None:
                self._residency.unpin(pin)
            raise

    async def _pin_again(self, version: Version) -> None:
        try:
            version.pin = await self._residency.pin(version)
        except LorakeetError as error:
            log.warning("Adapter %r cannot be pinned again: %s", version.name, error)

    def _unpin(self, version: Version) -> None:
        if version.pin is not None:
            self._residency.unpin(version.pin)
            version.pin = None
