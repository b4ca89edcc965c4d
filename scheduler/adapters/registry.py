"""Adapters by name. A name is looked for in the store, then among `--adapter`, then under `--adapter-dir`."""

import asyncio
import logging
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from lorakeet.common.errors import InvalidArgumentError, LorakeetError, NotFoundError, StartupError, quoted
from lorakeet.link.shared_memory import footprint
from lorakeet.lora.files import Files, find_files
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs, operator_folder
from lorakeet.scheduler.adapters.reader import AdapterReader, Loaded
from lorakeet.scheduler.adapters.residency.pins import Pins
from lorakeet.scheduler.adapters.residency.staging import Lease, Staging
from lorakeet.scheduler.adapters.store import Store
from lorakeet.scheduler.adapters.versions import Blend, Version, refusal_of

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_NAME = 200
CHECKS_AT_ONCE = 2


@dataclass(eq=False)
class AlreadyRead:
    loaded: Loaded

    @property
    def digest(self) -> str:
        return self.loaded[0].summary.digest

    def load(self) -> Loaded:
        return self.loaded


class Registry:
    def __init__(self, reader: AdapterReader, store: Store, roots: AdapterDirs, staging: Staging, pins: Pins) -> None:
        self.store = store
        self._reader, self._roots, self._staging, self._pins = reader, roots, staging, pins
        self._named: dict[str, Version] = {}
        self._subfolders: dict[str, Version] = {}  # those that have been used
        self._being_read: Counter[str] = Counter()  # keys in the store
        self._checks = asyncio.Semaphore(CHECKS_AT_ONCE)
        self._writing = asyncio.Lock()  # the store
        self._name_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._background: set[asyncio.Task[Any]] = set()

    async def open(self, flags: Mapping[str, str]) -> None:
        """Stored adapters are read on first use. Those on the command line are read now, to fail early."""
        for record in self.store.records():
            self._named[record.name] = self._stored_version(record.name, record.key)
            self._named[record.name].summary = record.summary
        for name, source in flags.items():
            if name in self._named:
                log.warning("--adapter %s is not used: the state folder has that name. Unload it and restart.", name)
                continue
            try:
                check_name(name)
                folder = await asyncio.to_thread(operator_folder, source)
                self._named[name] = Version(name, self._reader, partial(find_files, folder))
                profile, _ = await asyncio.to_thread(self._named[name].load)
            except LorakeetError as error:
                raise StartupError(f"--adapter {name}={source}: {error}") from error
            _log_warnings(name, profile.summary.warnings)

    async def settle(self) -> None:
        """Once the pool's size is known: restores pins, and checks that the command line's adapters fit."""
        for version in self._named.values():
            if version.key is None and version.summary:
                try:
                    self._pins.check_fit(version.summary.digest, version.summary.size, version.summary.size)
                except LorakeetError as error:
                    raise StartupError(f"--adapter {version.name}: {error}") from error
        for record in self.store.records():
            if record.pinned:
                await self._pin_again(self._named[record.name])

    def find(self, name: str) -> Version:
        if version := self._named.get(name) or self._subfolders.get(name):
            return version
        if folder := self._roots.subfolder(name):
            return self._subfolders.setdefault(name, Version(name, self._reader, partial(self._roots.files, folder)))
        raise NotFoundError(f"there is no adapter named {quoted(name)}; `lorakeet adapters list` shows the names")

    async def listing(self) -> list[tuple[str, Version | None]]:
        """By name. A subfolder that nothing has used has no version."""
        unread = dict.fromkeys(await asyncio.to_thread(self._roots.names))
        return sorted((unread | self._subfolders | self._named).items(), key=lambda item: item[0])

    async def acquire(self, names: Sequence[str], weights: Sequence[float], tenant: str) -> Lease:
        """One adapter, or with `weights` a blend."""
        versions = tuple(map(self.find, names))
        with self._reading(versions):
            unread = [version for version in versions if version.summary is None]
            try:
                source = Blend(versions, tuple(weights)) if weights else versions[0]
                lease = await self._staging.acquire(source, tenant)
            except LorakeetError:
                for version in versions:
                    if self._subfolders.get(version.name) is version and not self._roots.subfolder(version.name):
                        del self._subfolders[version.name]
                        self.find(version.name)  # Its folder is gone, so it is now unknown.
                raise
        for version in unread:
            _log_warnings(version.name, version.summary.warnings if version.summary else ())
        return lease

    async def load(self, name: str, source: str, pinned: bool, may_read: Callable[[str], bool]) -> Version:
        check_name(name)
        try:
            files = await asyncio.to_thread(self._roots.find, source, may_read)
        except (LorakeetError, OSError) as error:
            raise refusal_of(name, error) from error
        async with self._turn(name):
            return await self._copy_in(name, files, pinned)

    async def register_upload(self, name: str, folder: Path, pinned: bool) -> Version:
        async with self._turn(name):
            return await self._register(name, folder, pinned)

    async def set_pinned(self, name: str, pinned: bool) -> Version:
        async with self._turn(name):
            version = self.find(name)
            if version.key is None:  # A pin must survive a restart, so its adapter is stored too.
                return (
                    await self._copy_in(name, await asyncio.to_thread(version.find_files), True) if pinned else version
                )
            pin = await self._pins.take(version) if pinned else None
            await uninterrupted(self._commit_pin(version, pin))
            return version

    async def unload(self, name: str) -> None:
        async with self._turn(name):
            self.find(name)
            await uninterrupted(self._commit_unload(name))

    async def _copy_in(self, name: str, files: Files, pinned: bool) -> Version:
        with self.store.incoming(sum(path.stat().st_size for path in files.values())) as folder:
            for file, path in files.items():
                await uninterrupted(asyncio.to_thread(shutil.copyfile, path, folder / file))
            return await self._register(name, folder, pinned)

    async def _register(self, name: str, folder: Path, pinned: bool) -> Version:
        """Checks the copy that will be served, stores it, and only then points the name at it."""
        candidate = Version(name, self._reader, partial(find_files, folder))
        async with self._checks:
            profile, packed = loaded = await uninterrupted(asyncio.to_thread(candidate.load))
        async with self._lending_pin(self._named.get(name)):
            self._pins.check_fit(profile.summary.digest, profile.summary.size, footprint(packed.tensors))
            pin = await self._pins.take(AlreadyRead(loaded)) if pinned else None
            return await uninterrupted(self._commit(candidate, folder, pin))

    @asynccontextmanager
    async def _lending_pin(self, old: Version | None) -> AsyncIterator[None]:
        """A new version may use the room of the pin that it replaces. If it fails, the old one is pinned again."""
        if old is None or old.pin is None:
            yield
            return
        self._pins.drop(old.pin)
        old.pin = None
        try:
            yield
        finally:
            if self._named.get(old.name) is old:
                await uninterrupted(self._pin_again(old))

    async def _pin_again(self, version: Version) -> None:
        try:
            version.pin = await self._pins.take(version)
        except LorakeetError as error:
            log.warning("Adapter %r cannot be pinned again: %s", version.name, error)

    async def _commit(self, candidate: Version, folder: Path, pin: Lease | None) -> Version:
        assert candidate.summary
        name = candidate.name
        async with self._changing_store(undo=pin):
            key = await asyncio.to_thread(self.store.put, name, folder, candidate.summary, pin is not None)
            self._forget(name)
            version = self._named[name] = self._stored_version(name, key)
            version.summary, version.pin = candidate.summary, pin
        log.info("Adapter %r is now %s.", name, candidate.digest)
        _log_warnings(name, candidate.summary.warnings)
        return version

    async def _commit_pin(self, version: Version, pin: Lease | None) -> None:
        async with self._changing_store(undo=pin):
            await asyncio.to_thread(self.store.set_pinned, version.name, pin is not None)
            self._pins.drop(version.pin)
            version.pin = pin

    async def _commit_unload(self, name: str) -> None:
        async with self._changing_store():
            await asyncio.to_thread(self.store.delete, name)
            self._forget(name)

    def _forget(self, name: str) -> None:
        self._subfolders.pop(name, None)
        if version := self._named.pop(name, None):
            self._pins.drop(version.pin)

    def _stored_version(self, name: str, key: str) -> Version:
        return Version(name, self._reader, partial(find_files, self.store.folder(key)), key)

    @asynccontextmanager
    async def _changing_store(self, undo: Lease | None = None) -> AsyncIterator[None]:
        async with self._writing:
            try:
                yield
            except BaseException:
                self._pins.drop(undo)
                raise
            finally:
                await asyncio.to_thread(self.store.collect, list(self._being_read))

    def _turn(self, name: str) -> asyncio.Lock:
        """Changes to one name happen one at a time."""
        return self._name_turns.setdefault(name, asyncio.Lock())

    @contextmanager
    def _reading(self, versions: Sequence[Version]) -> Iterator[None]:
        """Keeps their stored files, even if their names are replaced meanwhile."""
        keys = Counter(version.key for version in versions if version.key)
        self._being_read += keys
        try:
            yield
        finally:
            self._being_read -= keys
            if any(version.key and self._named.get(version.name) is not version for version in versions):
                self._background.add(task := asyncio.create_task(self._collect()))
                task.add_done_callback(self._background.discard)

    async def _collect(self) -> None:
        async with self._changing_store():
            pass


def check_name(name: str) -> None:
    if not name or len(name) > MAX_NAME or not name.isprintable() or name != name.strip():
        raise InvalidArgumentError(
            f"an adapter's name must have 1 to {MAX_NAME} printable characters and no space at its ends: {quoted(name)}"
        )


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """A cancelled call still waits for `work`, so that the disk and the names in memory never disagree."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


def _log_warnings(name: str, warnings: Sequence[str]) -> None:
    for warning in warnings:
        log.warning("Adapter %r: %s.", name, warning)
