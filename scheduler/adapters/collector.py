"""Removes the blobs that are no longer needed."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

from lorakeet.scheduler.adapters.blobs.interface import Blobs
from lorakeet.scheduler.adapters.catalog.interface import Catalog


class Collector:
    """Decides which blobs to keep: those that the catalog names, and those that this server is reading."""

    def __init__(self, catalog: Catalog, blobs: Blobs) -> None:
        self._catalog = catalog
        self._blobs = blobs
        self._readers: Counter[str] = Counter()  # by blob key
        self._change_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to them.

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Wraps one change to the catalog or the blobs, and collects after it, whether it succeeds or fails.

        Changes and collections take turns, so a blob that is stored but not yet named is never collected.
        """
        async with self._change_lock:
            try:
                yield
            finally:
                await self._collect()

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
        async with self._change_lock:
            await self._collect()

    async def _collect(self) -> None:
        being_read = set(self._readers)

        def collect() -> None:
            self._blobs.collect(keep=self._catalog.blob_keys() | being_read)

        await asyncio.to_thread(collect)
