"""The state folder, which holds one server's catalog and blob store.

    lock              held while a server runs
    registry.sqlite   the catalog, with one row for each name; user_version is the format's version
    weights/KEY/      a version's files as they came, under a hash of them
    incoming/         files that are still arriving
    set-aside/        whatever a start found in weights/ that the registry did not name
    cache/            with --registry, which uses only this and the lock: copies of the shared store's files

Files are synced and renamed into place before their row is committed, so a crash leaves at most
unreferenced folders, which the next start sets aside.
"""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorakeet.common.errors import StartupError, first_line
from lorakeet.scheduler.adapters.blobs.interface import Blobs
from lorakeet.scheduler.adapters.blobs.local import STORED, LocalBlobs, holds_blobs
from lorakeet.scheduler.adapters.blobs.set_aside import bring_back_named, report_set_aside, set_aside_unnamed
from lorakeet.scheduler.adapters.catalog import documents, format_1
from lorakeet.scheduler.adapters.catalog.interface import Catalog
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.catalog.sqlite import SqliteCatalog, check_integrity, connect, read_records
from lorakeet.scheduler.adapters.ledger.local import LocalLedger
from lorakeet.scheduler.adapters.ledger.mirror import Mirror

log = logging.getLogger(__name__)

CATALOG_FILE = "registry.sqlite"
FORMAT_VERSION = 2
NO_FORMAT = 0  # SQLite's user_version in a new database


@dataclass(frozen=True)
class StateFolder:
    """Implements Storage."""

    catalog: Catalog
    blobs: Blobs

    def ledger(self, mirror: Mirror, keep_versions: int) -> LocalLedger:
        return LocalLedger(self.catalog, self.blobs, mirror, keep_versions)


@contextmanager
def open_state_folder(folder: Path, disk_budget: int | None) -> Iterator[StateFolder]:
    """Creates the folder if need be, and keeps other servers out of it until the block ends."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
            database = stack.enter_context(closing(connect(folder / CATALOG_FILE)))
            catalog = _open_catalog(database, folder)
            blobs = _open_blobs(folder, catalog, disk_budget)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot use the state folder {folder}: {error}") from error
        yield StateFolder(catalog, blobs)


def read_catalog(folder: Path) -> list[Record]:
    """Returns the records of a folder of any format, and leaves it as it is."""
    if not (folder / CATALOG_FILE).is_file():
        raise StartupError(f"{folder} is not a state folder or a backup: it has no {CATALOG_FILE}")
    try:
        with closing(connect(folder / CATALOG_FILE)) as database:
            return _read_checked_records(database, folder, _read_format_version(database, folder))
    except sqlite3.Error as error:
        raise StartupError(f"cannot read the state folder {folder}: {error}") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"the state folder {folder} is locked: another server is using it") from None
        yield
    finally:
        os.close(lock)


def _open_catalog(database: sqlite3.Connection, folder: Path) -> Catalog:
    format_version = _read_format_version(database, folder)
    if format_version == NO_FORMAT and holds_blobs(folder):  # An empty catalog would serve none of them.
        raise StartupError(
            f"the state folder {folder} has files in weights/ or incoming/ but no registry; "
            "restore registry.sqlite, or choose another folder"
        )
    records = _read_checked_records(database, folder, format_version)
    catalog = SqliteCatalog(database)
    if format_version != FORMAT_VERSION:
        catalog.set_up(FORMAT_VERSION, records)
    if format_version == 1:
        log.info("The state folder now has format %d, in which each of its adapters is version 1.", FORMAT_VERSION)
    return catalog


def _read_checked_records(database: sqlite3.Connection, folder: Path, format_version: int) -> list[Record]:
    if format_version == NO_FORMAT:
        return []
    try:
        check_integrity(database)
        if format_version == 1:
            records = format_1.read_records(database, stored_at=partial(_time_stored, folder))
        else:
            records = read_records(database)
        for record in records:
            documents.check(record)
    except (sqlite3.DatabaseError, ValueError) as error:
        raise _damaged_registry(folder, first_line(error)) from error
    return records


def _time_stored(folder: Path, key: str) -> int:
    """Format 1 kept no time, so that of the blob's folder stands in."""
    try:
        return max(0, int((folder / STORED / key).stat().st_mtime))
    except (OSError, ValueError):
        return 0


def _read_format_version(database: sqlite3.Connection, folder: Path) -> int:
    try:
        format_version: int = database.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.OperationalError:  # The file cannot be reached, which says nothing of its contents.
        raise
    except sqlite3.DatabaseError as error:
        raise _damaged_registry(folder, first_line(error)) from error
    if format_version > FORMAT_VERSION:
        raise StartupError(
            f"the state folder {folder} has format version {format_version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade Lorakeet"
        )
    return format_version


def _damaged_registry(folder: Path, damage: str) -> StartupError:
    return StartupError(
        f"registry.sqlite in the state folder {folder} is damaged ({damage}), so nothing was changed; "
        "restore a copy of it, or choose another folder and upload the adapters in weights/ again"
    )


def _open_blobs(folder: Path, catalog: Catalog, disk_budget: int | None) -> Blobs:
    """The folder's lock shows that nobody is reading a blob without a name, or is about to name one."""
    records = catalog.records()
    keys = {key for record in records for key in record.keys}
    set_aside_unnamed(folder, keys)
    bring_back_named(folder, keys)
    report_set_aside(folder)

    blobs = LocalBlobs(folder, disk_budget)
    for record in records:
        for version in record.versions:
            if not os.path.isdir(blobs.open(version.key)):  # noqa: PTH112  Path.is_dir raises for too long a key.
                log.warning(
                    "Adapter %r has no files for version %d; load or upload it again.", record.name, version.number
                )
    return blobs
