"""Keeps the names that a server has used in step with the shared catalog. It never reads the whole of that."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from lorakeet.common.errors import UnavailableError
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.ledger.mirror import Mirror, OpenBlob
from lorakeet.scheduler.adapters.shared.catalog import PostgresCatalog

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

POLL_SECONDS = 0.25
WAIT_SECONDS = 5  # for a turn at the catalog
MAX_ABSENT = 65_536  # names


@dataclass
class LookUp:
    """The names that were asked for while the catalog was busy. One query answers them all."""

    names: set[str] = field(default_factory=set)
    is_done: bool = False
    failure: str = ""


class Follower:
    def __init__(self, catalog: PostgresCatalog, mirror: Mirror, open_blob: OpenBlob) -> None:
        self.is_cut_off = False  # The last poll failed.
        self._catalog = catalog
        self._mirror = mirror
        self._stored = mirror.names.stored
        self._open_blob = open_blob
        self._watched: Collection[str] = ()
        self._absent: dict[str, None] = {}  # names that the catalog lacks, the latest last
        self._revision = 0  # up to which every change has been taken up
        self._next_look_up = LookUp()
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="catalog")

    def follows(self, name: str) -> bool:
        return name in self._stored or name in self._absent or name in self._watched

    async def start(self, watched: Collection[str]) -> None:
        self._watched = frozenset(watched)
        await self._catch_up(from_scratch=True)

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                # A database that has been away may have come back with another history.
                await self._catch_up(from_scratch=self.is_cut_off)
            except UnavailableError as error:
                if not self.is_cut_off:
                    log.warning("Serving only the adapters that this server holds, because %s", error)
                self.is_cut_off = True
            else:
                if self.is_cut_off:
                    log.info("The registry's database is back, and this server has caught up.")
                self.is_cut_off = False

    async def look_up(self, names: Collection[str]) -> None:
        """Reads the names as they are now, and follows them from then on."""
        look_up = self._next_look_up
        look_up.names.update(names)
        async with self.turn():
            if not look_up.is_done:
                await self._answer(look_up)
        if look_up.failure:
            raise UnavailableError(look_up.failure)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wraps a use of the catalog with the change in memory that follows, so no old record overtakes a newer one."""
        try:
            await asyncio.wait_for(self._turn.acquire(), WAIT_SECONDS)
        except TimeoutError:
            raise UnavailableError("the registry's database does not answer; retry later") from None
        try:
            yield
        finally:
            self._turn.release()

    async def off_loop(self, method: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        return await asyncio.wrap_future(self._thread.submit(method, *arguments, **options))

    def take_up(self, name: str, record: Record | None) -> None:
        """Call it in a turn, with what the catalog has."""
        if record is None:
            if name in self._stored:
                self._mirror.forget(name)
            self._note_absence(name)
        elif record != self._mirror.names.record(name):
            self._absent.pop(name, None)
            self._mirror.adopt(record, self._open_blob)
            if record.has_pin:
                self._mirror.pins.restore_soon(name)

    async def _answer(self, look_up: LookUp) -> None:
        if look_up is self._next_look_up:
            self._next_look_up = LookUp()
        try:
            await self._read(look_up.names)
        except UnavailableError as error:
            look_up.failure = str(error)
        look_up.is_done = True

    async def _catch_up(self, from_scratch: bool) -> None:
        async with self.turn():
            revision = await self.off_loop(self._catalog.revision)
            if from_scratch or revision < self._revision:
                pinned = await self.off_loop(self._catalog.pinned_names)
                await self._read({*pinned, *self._stored, *self._absent, *self._watched})
            elif revision > self._revision:
                changed = await self.off_loop(self._catalog.changed_since, self._revision)
                await self._read([name for name, has_pin in changed.items() if has_pin or self.follows(name)])
            self._revision = revision

    async def _read(self, names: Collection[str]) -> None:
        records = await self.off_loop(self._catalog.get_many, names)
        for name, record in records.items():
            self.take_up(name, record)

    def _note_absence(self, name: str) -> None:
        self._absent.pop(name, None)
        self._absent[name] = None
        if len(self._absent) > MAX_ABSENT:
            del self._absent[next(iter(self._absent))]
