"""Adapters by name: finding the version that answers, and the steps of every change."""

import asyncio
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import islice
from pathlib import Path
from weakref import WeakValueDictionary

from lorakeet.common.adapter_files import CONFIG
from lorakeet.common.config import KEEP_VERSIONS
from lorakeet.common.errors import InvalidArgumentError, LorakeetError, NotFoundError, StartupError, quoted
from lorakeet.link.shared_memory import footprint
from lorakeet.lora.files import Files, find_files
from lorakeet.lora.formats.peft import read_config
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs, MayRead, operator_folder
from lorakeet.scheduler.adapters.cancellation import UninterruptedWorkers, uninterrupted
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.ledger.interface import Edit, LoadOptions, Storage
from lorakeet.scheduler.adapters.ledger.mirror import Mirror
from lorakeet.scheduler.adapters.names import BaseModel, Listed, Names, check_name
from lorakeet.scheduler.adapters.pins import Pins
from lorakeet.scheduler.adapters.reader import AdapterReader, Loaded
from lorakeet.scheduler.adapters.references import Reference, select
from lorakeet.scheduler.adapters.residency.interface import Lease, Location, Residency, Source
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
        storage: Storage,
        residency: Residency,
        base: BaseModel,
        keep_versions: int = KEEP_VERSIONS,
    ) -> None:
        self._reader = reader
        self._adapter_dirs = adapter_dirs
        self._residency = residency
        self._base = base
        self._names = Names(reader, adapter_dirs)
        self._pins = Pins(residency, self._names)
        self._ledger = storage.ledger(Mirror(reader, self._names, self._pins, residency), keep_versions)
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
        await self._ledger.open(watched=[*command_line_adapters, *self._base.names])
        for name, source in command_line_adapters.items():
            if self._names.live(name):
                log.warning("--adapter %s is not used: the state folder has that name. Unload it and restart.", name)
                continue
            try:
                await self._open_from_command_line(name, source)
            except LorakeetError as error:
                raise StartupError(f"--adapter {name}={source}: {error}") from error
        for name in dict.fromkeys(self._base.names):
            # The others are not read until their first use, and would warn only then.
            was_read = name in self._names.from_command_line
            if not was_read and self._names.has_adapter(name, self._base.path):
                log.warning("Adapter %r: %s.", name, HIDES_BASE)

    def check_command_line_fit(self) -> None:
        """Checks that each `--adapter` fits in memory. Call it once the device pool's size is known."""
        for version in self._names.from_command_line.values():
            try:
                self._check_summary_fit(version)
            except LorakeetError as error:
                raise StartupError(f"--adapter {version.name}: {error}") from error

    async def restore_pins(self) -> None:
        """Pins the adapters that the catalog has as pinned. Call it once the device pool's size is known."""
        for version in self._names.stored_versions():
            await self._pins.restore(version)

    async def follow(self) -> None:
        """Takes up what other servers change, until it is cancelled."""
        await self._ledger.follow()

    def is_reachable(self) -> bool:
        return self._ledger.is_reachable

    async def follow_pins(self) -> None:
        """Likewise pins what other servers pin. Call it after `restore_pins`."""
        await self._pins.keep_restoring(self._lock_for)

    def _check_summary_fit(self, version: Version) -> None:
        summary = version.summary
        assert summary is not None
        self._residency.check_fit(summary.digest, device_size=summary.size, host_size=summary.size)

    async def _open_from_command_line(self, name: str, source: str) -> None:
        check_name(name)
        folder = await asyncio.to_thread(operator_folder, source)
        version = Version.unstored(name, self._reader, partial(find_files, folder))
        loaded = await asyncio.to_thread(version.load)
        self._names.from_command_line[name] = version
        await self._residency.offer(loaded)
        self._log_warnings(version)

    # Using adapters

    async def look_up(self, texts: Sequence[str], may_use: MayRead, afresh: bool = False) -> None:
        """Comes before `parse`, since a shared registry has names that this server has not yet heard of."""
        await self._ledger.look_up(texts, may_use, afresh)

    async def look_up_for_change(self, text: str, may_use: MayRead) -> None:
        await self._ledger.look_up_for_change(text, may_use)

    def parse(self, text: str, may_use: MayRead) -> Reference:
        """Reads NAME or NAME@VERSION. The caller's rights must then be checked against the reference's name."""
        return self._names.parse(text, may_use)

    def find(self, reference: Reference) -> Version:
        """Returns the version that a change is about."""
        name = reference.name
        is_base_name = name in self._base.names and name not in self._names.stored
        if is_base_name and not self._names.has_adapter(name, self._base.path):
            raise NotFoundError(f"there is no adapter named {quoted(name)}; that name means the base model")
        version = self._names.find(reference)
        if not (version.digest or "").startswith(reference.digest_prefix):
            raise _other_digest(reference)
        return version

    async def is_unstored_classifier(self, name: str) -> bool:
        """Reads the config, and no more. An adapter that cannot be read says why at its first use."""
        try:
            version = self.find(Reference(name))
            return not version.stored and await asyncio.to_thread(_classifies, version)
        except (LorakeetError, OSError):
            return False

    def answering(self, reference: Reference, user: str) -> Version:
        return self._names.find(reference, user)

    def record(self, name: str) -> Record:
        return self._names.history(name).record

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

    async def listing(self, after: str, count: int, may_use: MayRead) -> list[Listed]:
        """Returns the first `count` usable names that sort after a name."""
        await self._ledger.look_up_next(after, count + len(self._base.names), may_use)
        usable = (listed for listed in await self._names.listing(after) if may_use(listed.name))
        # The model's own folder may lie among the adapters.
        adapters = (listed for listed in usable if not self.means_base(listed.name, may_use))
        return list(islice(adapters, count))

    async def acquire(
        self, references: Sequence[Reference], weights: Sequence[float], tenant: str, user: str | None = None
    ) -> tuple[Lease, Sequence[Version]]:
        """Leases one adapter, or, if there are `weights`, the blend of them all. Also returns the versions."""
        versions = tuple(self._names.find(reference, user) for reference in references)
        unread = [version for version in versions if version.summary is None]
        source: Source = Blend(versions, tuple(weights)) if weights else versions[0]
        with self._ledger.keeping_files(versions):
            try:
                lease = await self._residency.acquire(source, tenant)
            except LorakeetError:
                for version in versions:
                    self._names.check_still_exists(version)
                raise
        for version in unread:
            self._log_warnings(version)
        for reference, digest in zip(references, lease.profile.digests, strict=True):
            if not digest.startswith(reference.digest_prefix):
                lease.release()
                raise _other_digest(reference)
        if not any(map(self._names.is_old, versions)):  # Another name's old version may have had the same digest.
            self._residency.set_retired(lease.profile.summary.digest, is_retired=False)
        return lease, versions

    # New versions

    async def load(self, name: str, source: str, options: LoadOptions, may_read: MayRead) -> Version:
        """Registers a copy of the adapter at `source`, which is under `--adapter-dir` or on the Hub."""
        check_name(name)
        try:
            files = await self._finders.run(partial(self._adapter_dirs.find, source, may_read))
        except (LorakeetError, OSError) as error:
            raise refusal_of(name, error) from error
        async with self._lock_for(name):
            return await self._register_copy(name, files, options)

    def upload_folder(self, name: str, size: int) -> AbstractAsyncContextManager[Path]:
        """Lends a folder with room for `size` bytes, to be filled and passed to `register_upload`."""
        return self._ledger.incoming(name, size)

    async def register_upload(self, name: str, folder: Path, options: LoadOptions) -> Version:
        async with self._lock_for(name), self._registrations.take():
            return await self._register(name, folder, options)

    def _lock_for(self, name: str) -> asyncio.Lock:
        """Changes to one name happen one at a time."""
        return self._name_locks.setdefault(name, asyncio.Lock())

    async def _register_copy(self, name: str, files: Files, options: LoadOptions) -> Version:
        size = sum(path.stat().st_size for path in files.values())
        # The turn comes first, so that a backlog reserves no room on the disk.
        async with self._registrations.take(), self._ledger.incoming(name, size) as folder:
            for file_name, path in files.items():
                await self._copiers.run(partial(shutil.copyfile, path, folder / file_name))
            return await self._register(name, folder, options)

    async def _register(self, name: str, folder: Path, options: LoadOptions) -> Version:
        """Checks the very copy that will be served, stores it, and only then points the name at it."""
        candidate = Version.unstored(name, self._reader, partial(find_files, folder))
        loaded = await self._checkers.run(candidate.load)
        profile, _ = loaded
        add = partial(self._ledger.add, name, folder, profile.summary, options)
        async with self._pins.lending(None if options.hold else self._names.live(name)):
            self._check_fit(loaded)
            version = await self._pins.commit(add, pinning=AlreadyLoaded(loaded) if options.pinned else None)
        state = "held" if options.hold else "live"
        log.info("Adapter %r has version %d, %s, which is %s.", name, version.number, version.digest, state)
        self._log_warnings(version)
        await uninterrupted(self._residency.offer(loaded))
        return version

    def _check_fit(self, loaded: Loaded) -> None:
        profile, packed = loaded
        summary = profile.summary
        self._residency.check_fit(summary.digest, device_size=summary.size, host_size=footprint(packed.tensors))

    # Choosing among a name's versions

    async def promote(self, name: str, selector: str) -> Record:
        return await self._reroute(name, lambda record: record.promoted(select(record, selector)))

    async def roll_back(self, name: str) -> Record:
        return await self._reroute(name, Record.rolled_back)

    async def split(self, name: str, weights: Sequence[tuple[str, float]]) -> Record:
        """Each weight comes with a version's number or digest."""

        def edit(record: Record) -> Record:
            by_number = {select(record, selector): weight for selector, weight in weights}
            if len(by_number) < len(weights):
                raise InvalidArgumentError("a split names one version twice")
            return record.with_split(by_number)

        return await self._reroute(name, edit)

    async def _reroute(self, name: str, edit: Edit) -> Record:
        """Changes which versions answer, once those that are new to it have shown that they can be served."""
        async with self._lock_for(name):
            before, versions = self._names.history(name)
            after = edit(before)
            assert after.live is not None
            live = versions[after.live]
            newcomers = [versions[n] for n in versions if after.fraction_of(n) and not before.fraction_of(n)]
            moves_pin = after.live != before.live and after.version(after.live).pinned
            for version in newcomers:
                await self._warm(version)
            async with self._pins.lending(self._names.live(name) if moves_pin else None):
                for version in newcomers:
                    self._check_summary_fit(version)
                await self._pins.commit(partial(self._change, live, edit), pinning=live if moves_pin else None)
            record = self.record(name)
        shares = ", ".join(f"{share.number} for {share.fraction:.1%}" for share in record.split)
        log.info("Adapter %r now answers with version %s.", name, shares or record.live)
        return record

    async def _warm(self, version: Version) -> None:
        """Reads a version that is only on the disk, which refuses one whose files are damaged."""
        assert version.digest
        if self._residency.locate(version.digest) is Location.DISK:
            with self._ledger.keeping_files([version]):
                async with self._registrations.take():
                    await self._residency.offer(await self._checkers.run(version.load))

    async def _change(self, version: Version, edit: Edit) -> Version:
        await self._ledger.change(version.name, edit)
        return version

    # Pinning and unloading

    async def set_pinned(self, reference: Reference, pinned: bool) -> Version:
        async with self._lock_for(reference.name):
            version = self.find(reference)
            if version.stored is not None:
                edit = partial(Record.with_pin, number=version.number, pinned=pinned)
                with self._ledger.keeping_files([version]):
                    return await self._pins.commit(partial(self._change, version, edit), version if pinned else None)
            if pinned:  # A pin must survive a restart, so its adapter is stored too.
                files = await self._finders.run(version.find_files)
                return await self._register_copy(reference.name, files, LoadOptions(pinned=True))
            return version

    async def unload(self, reference: Reference) -> None:
        """Removes a name with all its versions, or only the version that is selected."""
        name = reference.name
        async with self._lock_for(name):
            record = self._names.record(name)
            if record is None:
                self.find(reference)  # Refuses an unknown name.
            elif reference.selector:
                edit = partial(Record.without, numbers=[select(record, reference.selector)])
                await uninterrupted(self._ledger.change(name, edit))
                return
            await uninterrupted(self._ledger.remove(name))


def _classifies(version: Version) -> bool:
    files = version.find_files()
    return CONFIG in files and read_config(files).classifies


def _other_digest(reference: Reference) -> NotFoundError:
    return NotFoundError(f"adapter {quoted(reference.name)} is not known by the digest {reference.digest_prefix}")
