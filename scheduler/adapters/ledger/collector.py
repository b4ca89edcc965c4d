"""Removes the blobs of the versions that this server has dropped."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

from lorakeet.common.errors import LorakeetError
from lorakeet.scheduler.adapters.blobs.interface import Blobs
from lorakeet.scheduler.adapters.catalog.interface import Catalog
from lorakeet.scheduler.adapters.names import Names
from lorakeet.scheduler.workers.turns import Turns

log = logging.getLogger(__name__)


class Collector:
    """Removes a blob only once it has been discarded, has no name, and is not being read.

    A blob's absence from the catalog is never enough, because the catalog may have been damaged or swapped.
    """

    def __init__(self, catalog: Catalog, blobs: Blobs, names: Names) -> None:
        self._catalog = catalog
        self._blobs = blobs
        self._names = names
        self._discarded: set[str] = set()  # blob keys
        self._readers: Counter[str] = Counter()  # by blob key
        self._changes = Turns(places=1, per_tenant=1)
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to them.

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Wraps one change to the catalog or the blobs, and collects after it, whether it succeeds or fails.

        Changes and collections take turns, so a blob that is stored but not yet named is never collected.
        """
        async with self._changes.take():
            try:
                yield
            finally:
                await self._collect()

    def discard(self, key: str) -> None:
        """Has the blob removed, unless it has a name at the end of the current change."""
        self._discarded.add(key)

    @contextmanager
    def reading(self, keys: Iterable[str]) -> Iterator[None]:
        """Keeps these blobs during the block, even if their names are replaced meanwhile."""
        readers = Counter(keys)
        self._readers += readers
        try:
            yield
        finally:
            self._readers -= readers

    def collect_soon(self) -> None:
        """Starts a collection in the background."""
        task = asyncio.create_task(self._collect_in_turn())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _collect_in_turn(self) -> None:
        async with self._changes.take():
            await self._collect()

    async def _collect(self) -> None:
        self._discarded -= self._names.blob_keys()
        unused = self._discarded - self._readers.keys()
        if not unused:
            return
        try:
            await asyncio.to_thread(self._remove_unnamed, unused)
        except LorakeetError as error:
            log.warning("The files of a dropped or unloaded version stay for now: %s", error)
        else:
            self._discarded -= unused

    def _remove_unnamed(self, keys: set[str]) -> None:
        self._blobs.remove(keys - self._catalog.blob_keys())
