"""What the registry needs of a ledger, whether that is one server's or a fleet's."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.adapters.adapter_dirs import MayRead
from lorakeet.scheduler.adapters.catalog.record import Record, StoredVersion
from lorakeet.scheduler.adapters.ledger.mirror import Mirror
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.versions import Version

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

    def added_to(self, record: Record, key: str, summary: Summary) -> Record:
        """Returns the record with its next version, whose files have this key."""
        stored = StoredVersion(
            number=record.last_number + 1,
            key=key,
            summary=summary,
            created=int(time.time()),
            note=self.note,
            held=self.hold,
            pinned=self.pinned,
        )
        return record.with_new(stored)


class Ledger(Protocol):
    """It runs on the event loop. A caller must not be cancelled in the middle of `add`, `change` or `remove`."""

    @property
    def is_reachable(self) -> bool:
        """Tells whether the catalog answered when it was last asked for changes."""

    async def open(self, watched: Collection[str]) -> None:
        """Brings into memory at least the pinned names and the `watched` ones, which never need a look-up."""

    async def follow(self) -> None:
        """Takes up what other servers change, until it is cancelled."""

    async def look_up(self, texts: Sequence[str], may_use: MayRead, afresh: bool) -> None:
        """Brings into memory what each NAME or NAME@VERSION may mean. `afresh` does not trust what is there."""

    async def look_up_for_change(self, text: str, may_use: MayRead) -> None:
        """Does so afresh or fails, since a change must not be judged by an old record."""

    async def look_up_next(self, after: str, count: int, may_use: MayRead) -> None:
        """Brings into memory the first `count` usable names that sort after a name."""

    def keeping_files(self, versions: Sequence[Version]) -> AbstractContextManager[None]:
        """Keeps the versions' stored files during the block, even if their names drop them meanwhile."""

    def incoming(self, name: str, size: int) -> AbstractAsyncContextManager[Path]:
        """Lends a folder for a new version's files."""

    async def add(self, name: str, folder: Path, summary: Summary, options: LoadOptions) -> Version:
        """Stores the files of an incoming folder as a name's next version."""

    async def change(self, name: str, edit: Edit) -> None:
        """`edit` gets the record as it is at the commit. One that leaves no version removes the name."""

    async def remove(self, name: str) -> None:
        """Removes a name with all its versions."""


class Storage(Protocol):
    """Where names and their files are kept."""

    def ledger(self, mirror: Mirror, keep_versions: int) -> Ledger: ...
