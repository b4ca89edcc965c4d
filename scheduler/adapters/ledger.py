"""Commits the changes to stored names. Each changes the catalog first, and then makes the names in memory agree."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from lorakeet.common.errors import InvalidArgumentError, LorakeetError, UnavailableError, quoted
from lorakeet.lora.files import Files, find_files
from lorakeet.scheduler.adapters.blobs.interface import Blobs
from lorakeet.scheduler.adapters.cancellation import uninterrupted
from lorakeet.scheduler.adapters.catalog.interface import Catalog
from lorakeet.scheduler.adapters.catalog.record import Record, StoredVersion
from lorakeet.scheduler.adapters.collector import Collector
from lorakeet.scheduler.adapters.names import History, Names
from lorakeet.scheduler.adapters.pins import Pins
from lorakeet.scheduler.adapters.reader import AdapterReader, Summary
from lorakeet.scheduler.adapters.reclaiming import Reclaimable, choose_old_blobs
from lorakeet.scheduler.adapters.residency.interface import Residency
from lorakeet.scheduler.adapters.versions import Version

log = logging.getLogger(__name__)

MAX_NOTE = 1000  # characters

Edit = Callable[[Record], Record]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What a load or an upload asks for its new version."""

    pinned: bool = False
    hold: bool = False
    note: str = ""

    def __post_init__(self) -> None:
        if len(self.note) > MAX_NOTE or not self.note.isprintable():
            raise InvalidArgumentError(f"a note is one line of up to {MAX_NOTE} printable characters")


class Ledger:
    """A caller must not be cancelled in the middle of `add`, `change` or `remove`."""

    def __init__(
        self,
        reader: AdapterReader,
        catalog: Catalog,
        blobs: Blobs,
        names: Names,
        residency: Residency,
        keep_versions: int,
    ) -> None:
        self.collector = Collector(catalog, blobs, names)
        self._reader = reader
        self._catalog = catalog
        self._blobs = blobs
        self._names = names
        self._residency = residency
        self._pins = Pins(residency, names)
        self._keep_versions = keep_versions

    async def open(self) -> None:
        for record in await asyncio.to_thread(self._catalog.records):
            self._adopt(record)

    @asynccontextmanager
    async def incoming(self, name: str, size: int) -> AsyncIterator[Path]:
        """Lends a folder for a new version's files.

        Old versions give way only once the new one has proved good, unless the disk itself has no room for it.
        """
        shortfall = self._blobs.shortfall(size)
        if shortfall.of_disk:
            await uninterrupted(self._clear_disk(name, shortfall.of_disk))
            shortfall = self._blobs.shortfall(size)
        overdraft = self._choose_old_blobs(name, shortfall.of_budget).size
        with self._blobs.incoming(size, overdraft) as folder:
            yield folder

    async def add(self, name: str, folder: Path, summary: Summary, options: LoadOptions) -> Version:
        """Stores the files of an incoming folder as a name's next version."""
        async with self.collector.changing():
            key = await asyncio.to_thread(self._blobs.put, folder)
            self.collector.discard(key)  # It stays only if it ends up with a name.
            record = self._names.record(name) or Record(name)
            stored = StoredVersion(
                number=record.last_number + 1,
                key=key,
                summary=summary,
                created=int(time.time()),
                note=options.note,
                held=options.hold,
                pinned=options.pinned,
            )
            await self._write(record.with_new(stored))
            version = self._names.stored[name].versions[stored.number]
        await self._return_to_budget(name)
        return version

    async def change(self, name: str, edit: Edit) -> None:
        """`edit` gets the record as it is at the commit, when another name's load may have taken old versions."""
        async with self.collector.changing():
            await self._write(edit(self._names.stored[name].record))

    async def remove(self, name: str) -> None:
        async with self.collector.changing():
            await asyncio.to_thread(self._catalog.delete, name)
            for key in (self._names.record(name) or Record(name)).keys:
                self.collector.discard(key)
            self._forget(name)

    # Old versions give way.

    async def _clear_disk(self, name: str, size: int) -> None:
        async with self.collector.changing():
            old = self._choose_old_blobs(name, size)
            if old.size >= size:  # Otherwise the load fails anyway.
                await self._drop_versions(old.keys)

    async def _return_to_budget(self, name: str) -> None:
        if not self._blobs.excess():
            return
        async with self.collector.changing():
            try:
                await self._drop_versions(self._choose_old_blobs(name, self._blobs.excess()).keys)
            except LorakeetError as error:  # The load itself has succeeded.
                log.warning("The state folder stays over --adapter-disk for now: %s", error)

    def _choose_old_blobs(self, name: str, size: int) -> Reclaimable:
        if not size:
            return Reclaimable(keys=set(), size=0)
        records = [history.record for history in self._names.stored.values()]
        return choose_old_blobs(records, size, self._blobs.size_of, loading=name)

    async def _drop_versions(self, keys: Collection[str]) -> None:
        for history in list(self._names.stored.values()):
            record = history.record
            numbers = [version.number for version in record.versions if version.key in keys]
            if numbers:
                await self._write(record.without(numbers))
                log.info("Adapter %r gave up its old versions %s, to make room on the disk.", record.name, numbers)

    # The catalog, and then the memory

    async def _write(self, record: Record) -> None:
        """Replaces the record that this server knows for the name.

        If the catalog has another by now, the change was prepared for a state that is gone. It is refused,
        and this server takes up the catalog's record, so that a retry can succeed.
        """
        name = record.name
        record = record.trimmed(self._keep_versions)
        expected = self._names.record(name)
        if await asyncio.to_thread(self._catalog.replace, record, expected=expected):
            for key in (expected or record).keys - record.keys:
                self.collector.discard(key)
            self._adopt(record)
            return

        current = await asyncio.to_thread(self._catalog.get, name)
        if current is None:
            self._forget(name)
        else:
            self._adopt(current)
        raise UnavailableError(f"adapter {quoted(name)} was changed elsewhere, so nothing was changed here; retry")

    def _adopt(self, record: Record) -> None:
        """Points the record's name at its stored files. The versions that stay keep what is known of them."""
        history = self._names.stored.get(record.name)
        known = dict(history.versions) if history else {}
        versions = {}
        for stored in record.versions:
            version = known.get(stored.number)
            if version is not None and version.key == stored.key:
                del known[stored.number]
                version.stored = stored
            else:
                version = self._new_version(record.name, stored)
            if not stored.pinned:
                self._pins.release(version)
            versions[stored.number] = version
        for dropped in known.values():
            self._pins.release(dropped)
        self._retire_unwanted(record)
        self._names.store(History(record, versions))

    def _new_version(self, name: str, stored: StoredVersion) -> Version:
        def find_stored_files() -> Files:
            return find_files(self._blobs.open(stored.key))

        return Version(name, self._reader, find_stored_files, stored)

    def _retire_unwanted(self, record: Record) -> None:
        """Compares a name's next record with its present one."""
        were_wanted = (self._names.record(record.name) or Record(record.name)).wanted_digests
        for digest in were_wanted ^ record.wanted_digests:
            self._residency.set_retired(digest, is_retired=digest in were_wanted)

    def _forget(self, name: str) -> None:
        self._retire_unwanted(Record(name))
        for version in self._names.remove(name):
            self._pins.release(version)
