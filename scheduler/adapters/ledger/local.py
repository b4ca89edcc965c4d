"""The ledger of a state folder, which only this server changes. All of its names are always in memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path

from lorakeet.common.errors import LorakeetError, UnavailableError, quoted
from lorakeet.scheduler.adapters.adapter_dirs import MayRead
from lorakeet.scheduler.adapters.blobs.interface import Blobs
from lorakeet.scheduler.adapters.cancellation import uninterrupted
from lorakeet.scheduler.adapters.catalog.interface import Catalog
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.ledger.collector import Collector
from lorakeet.scheduler.adapters.ledger.interface import Edit, LoadOptions
from lorakeet.scheduler.adapters.ledger.mirror import Mirror
from lorakeet.scheduler.adapters.ledger.reclaiming import Reclaimable, choose_old_blobs
from lorakeet.scheduler.adapters.names import History
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.versions import Version

log = logging.getLogger(__name__)


class LocalLedger:
    """Implements Ledger."""

    is_reachable = True

    def __init__(self, catalog: Catalog, blobs: Blobs, mirror: Mirror, keep_versions: int) -> None:
        self._catalog = catalog
        self._blobs = blobs
        self._mirror = mirror
        self._names = mirror.names
        self._collector = Collector(catalog, blobs, mirror.names)
        self._keep_versions = keep_versions

    async def open(self, watched: Collection[str]) -> None:
        for record in await asyncio.to_thread(self._catalog.records):
            self._mirror.adopt(record, self._open_blob)

    async def follow(self) -> None:
        await asyncio.Event().wait()

    async def look_up(self, texts: Sequence[str], may_use: MayRead, afresh: bool) -> None:
        pass

    async def look_up_for_change(self, text: str, may_use: MayRead) -> None:
        pass

    async def look_up_next(self, after: str, count: int, may_use: MayRead) -> None:
        pass

    @contextmanager
    def keeping_files(self, versions: Sequence[Version]) -> Iterator[None]:
        keys = {version: version.key for version in versions if version.key}
        try:
            with self._collector.reading(keys.values()):
                yield
        finally:
            if not all(self._names.is_stored(version) for version in keys):
                self._collector.collect_soon()

    @asynccontextmanager
    async def incoming(self, name: str, size: int) -> AsyncIterator[Path]:
        """Old versions give way only once the new one has proved good, unless the disk itself has no room for it."""
        shortfall = self._blobs.shortfall(size)
        if shortfall.of_disk:
            await uninterrupted(self._clear_disk(name, shortfall.of_disk))
            shortfall = self._blobs.shortfall(size)
        overdraft = self._choose_old_blobs(name, shortfall.of_budget).size
        with self._blobs.incoming(size, overdraft) as folder:
            yield folder

    async def add(self, name: str, folder: Path, summary: Summary, options: LoadOptions) -> Version:
        async with self._collector.changing():
            key = await asyncio.to_thread(self._blobs.put, folder)
            self._collector.discard(key)  # It stays only if it ends up with a name.
            record = options.added_to(self._names.record(name) or Record(name), key, summary)
            history = await self._write(record)
        await self._return_to_budget(name)
        return history.versions[record.last_number]

    async def change(self, name: str, edit: Edit) -> None:
        async with self._collector.changing():
            record = edit(self._names.history(name).record)  # Another name's load may have taken old versions.
            if record.versions:
                await self._write(record)
            else:
                await self._delete(name)

    async def remove(self, name: str) -> None:
        async with self._collector.changing():
            await self._delete(name)

    # Old versions give way.

    async def _clear_disk(self, name: str, size: int) -> None:
        async with self._collector.changing():
            old = self._choose_old_blobs(name, size)
            if old.size >= size:  # Otherwise the load fails anyway.
                await self._drop_versions(old.keys)

    async def _return_to_budget(self, name: str) -> None:
        if not self._blobs.excess():
            return
        async with self._collector.changing():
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

    async def _write(self, record: Record) -> History:
        """Replaces the record that this server knows for the name.

        If the catalog has another by now, the change was prepared for a state that is gone. It is refused,
        and this server takes up the catalog's record, so that a retry can succeed.
        """
        name = record.name
        record = record.trimmed(self._keep_versions)
        expected = self._names.record(name)
        if await asyncio.to_thread(self._catalog.replace, record, expected=expected):
            for key in (expected or record).keys - record.keys:
                self._collector.discard(key)
            return self._mirror.adopt(record, self._open_blob)

        current = await asyncio.to_thread(self._catalog.get, name)
        if current is None:
            self._mirror.forget(name)
        else:
            self._mirror.adopt(current, self._open_blob)
        raise UnavailableError(f"adapter {quoted(name)} was changed elsewhere, so nothing was changed here; retry")

    async def _delete(self, name: str) -> None:
        await asyncio.to_thread(self._catalog.delete, name)
        for key in (self._names.record(name) or Record(name)).keys:
            self._collector.discard(key)
        self._mirror.forget(name)

    def _open_blob(self, key: str) -> AbstractContextManager[Path]:
        return nullcontext(self._blobs.open(key))
