"""The ledger of a registry that other servers change too."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from lorakeet.common.errors import LorakeetError, UnavailableError, quoted
from lorakeet.scheduler.adapters.adapter_dirs import MayRead
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.ledger.interface import Edit, LoadOptions
from lorakeet.scheduler.adapters.ledger.mirror import Mirror
from lorakeet.scheduler.adapters.names import is_valid_name
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.references import versioned
from lorakeet.scheduler.adapters.shared.cache import Cache
from lorakeet.scheduler.adapters.shared.catalog import PostgresCatalog
from lorakeet.scheduler.adapters.shared.copies import Copies
from lorakeet.scheduler.adapters.shared.follower import Follower
from lorakeet.scheduler.adapters.versions import Version

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 100  # at one change. Each failure means that another server's succeeded.
NAMES_PER_QUERY = 4096
LONGEST_PAUSE_SECONDS = 60  # between collections
SHORTEST_PAUSE_SECONDS = 1


class SharedLedger:
    """Implements Ledger. A change that loses a race is made again on the winner's record."""

    def __init__(
        self,
        catalog: PostgresCatalog,
        copies: Copies,
        cache: Cache,
        mirror: Mirror,
        keep_versions: int,
        keep_unused_seconds: float,
    ) -> None:
        self._catalog = catalog
        self._copies = copies
        self._cache = cache
        self._mirror = mirror
        self._names = mirror.names
        self._follower = Follower(catalog, mirror, cache.open)
        self._keep_versions = keep_versions
        self._keep_unused_seconds = keep_unused_seconds

    @property
    def is_reachable(self) -> bool:
        return not self._follower.is_cut_off

    async def open(self, watched: Collection[str]) -> None:
        await self._follower.start(watched)

    async def follow(self) -> None:
        await asyncio.gather(self._follower.keep_up(), self._keep_collecting())

    async def _keep_collecting(self) -> None:
        pause = min(LONGEST_PAUSE_SECONDS, max(SHORTEST_PAUSE_SECONDS, self._keep_unused_seconds))
        while True:
            await asyncio.sleep(pause)
            try:
                count = await asyncio.to_thread(self._copies.collect, self._keep_unused_seconds)
            except UnavailableError as error:
                log.warning("Unused files stay in the adapter store for now, because %s", error)
                continue
            if count:
                log.info("Unused copies of adapters were deleted from the store: %d.", count)

    # Reading

    async def look_up(self, texts: Sequence[str], may_use: MayRead, afresh: bool) -> None:
        """In an outage, whatever this server can answer by itself is answered so."""
        follower = self._follower
        needed: set[str] = set()
        wanted: set[str] = set()
        for text in texts:
            names = _names_in(text, may_use)
            if not self._has_answer(text, may_use):
                needed.update(names)
            elif not follower.is_cut_off:
                wanted.update(name for name in names if afresh or not follower.follows(name))
        if needed:
            await follower.look_up(needed | wanted)
        elif wanted:
            with suppress(UnavailableError):
                await follower.look_up(wanted)

    async def look_up_for_change(self, text: str, may_use: MayRead) -> None:
        await self._follower.look_up(_names_in(text, may_use))

    def _has_answer(self, text: str, may_use: MayRead) -> bool:
        try:
            self._names.find(self._names.parse(text, may_use))
        except LorakeetError:
            return False
        return True

    async def look_up_next(self, after: str, count: int, may_use: MayRead) -> None:
        """In an outage, a list has the names that this server holds."""
        if self._follower.is_cut_off:
            return
        with suppress(UnavailableError):
            await self._follower.look_up(await self._usable_names_after(after, count, may_use))

    async def _usable_names_after(self, after: str, count: int, may_use: MayRead) -> list[str]:
        usable: list[str] = []
        while len(usable) < count:
            async with self._follower.turn():
                names = await self._follower.off_loop(self._catalog.names_after, after, NAMES_PER_QUERY)
            usable += filter(may_use, names)
            if len(names) < NAMES_PER_QUERY:
                break
            after = names[-1]
        return usable[:count]

    def keeping_files(self, versions: Sequence[Version]) -> AbstractContextManager[None]:
        return nullcontext()  # The store keeps a dropped version's files for --keep-unused-files.

    # Changing

    @asynccontextmanager
    async def incoming(self, name: str, size: int) -> AsyncIterator[Path]:
        await self._follower.look_up([name])  # An outage is thus reported before the files are sent.
        with self._cache.incoming(size) as folder:
            yield folder

    async def add(self, name: str, folder: Path, summary: Summary, options: LoadOptions) -> Version:
        key = await asyncio.to_thread(self._cache.put, folder)
        append = partial(options.added_to, key=key, summary=summary)
        async with self._follower.turn():
            record = await self._commit(name, append, may_create=True)
            return self._names.history(name).versions[record.last_number]

    async def change(self, name: str, edit: Edit) -> None:
        async with self._follower.turn():
            await self._commit(name, edit, may_create=False)

    async def remove(self, name: str) -> None:
        async with self._follower.turn():
            await self._follower.off_loop(self._catalog.delete, name)
            self._mirror.forget(name)

    async def _commit(self, name: str, edit: Edit, may_create: bool) -> Record:
        follower = self._follower
        for _ in range(MAX_ATTEMPTS):
            current = await follower.off_loop(self._catalog.get, name)
            follower.take_up(name, current)
            if current is None and not may_create:
                self._names.history(name)  # Refuses a name that another server has unloaded.
            record = edit(current or Record(name)).trimmed(self._keep_versions)
            if await follower.off_loop(self._catalog.replace, record, expected=current):
                follower.take_up(name, record if record.versions else None)
                return record
        raise UnavailableError(f"other servers keep changing {quoted(name)}, so nothing was changed here; retry")


def _names_in(text: str, may_use: MayRead) -> list[str]:
    """NAME@VERSION may also be a name of its own."""
    reference = versioned(text)
    names = [text, reference.name] if reference else [text]
    return [name for name in names if may_use(name) and is_valid_name(name)]
