"""A catalog in one SQLite file, with a JSON document for each name."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakeet.common.errors import one_line
from lorakeet.scheduler.adapters.catalog import documents, format_1
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.disk_errors import explaining_disk_errors

CREATE_TABLE = "CREATE TABLE names (name TEXT PRIMARY KEY, record TEXT NOT NULL)"
STORE = "INSERT OR REPLACE INTO names VALUES (?, ?)"
SELECT_KEYS = "SELECT json_extract(version.value, '$.key') FROM names, json_each(record, '$.versions') AS version"


def connect(file: Path) -> sqlite3.Connection:
    """Opens the database without changing it, for use from any thread."""
    database = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
    database.row_factory = sqlite3.Row
    return database


def check_integrity(database: sqlite3.Connection) -> None:
    verdict = database.execute("PRAGMA integrity_check(1)").fetchone()[0]
    if verdict != "ok":
        raise ValueError(one_line(verdict))


def read_records(database: sqlite3.Connection) -> list[Record]:
    """Damage raises ValueError."""
    records = []
    for name, document in database.execute("SELECT name, record FROM names"):
        record = documents.decode(document)
        # A damaged field's name would leave that field at its default.
        if record.name != name or not documents.is_complete(document, record):
            raise ValueError("a row has the wrong name or fields")
        records.append(record)
    return records


class SqliteCatalog:
    """Implements Catalog on a connection from `connect`, which stays the caller's to close."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        # The journal keeps its space, so that a name can be unloaded when the disk is full.
        database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL;")

    def set_up(self, format_version: int, records: Iterable[Record] = ()) -> None:
        """Sets up a new database, or one of format 1 with its records. A crash leaves it as it was."""
        with self._transaction():
            self._database.execute(CREATE_TABLE)
            for record in records:
                self._store(record)
            self._database.execute(f"DROP TABLE IF EXISTS {format_1.TABLE}")
            self._database.execute(f"PRAGMA user_version = {format_version}")

    def get(self, name: str) -> Record | None:
        with explaining_disk_errors():
            row = self._database.execute("SELECT record FROM names WHERE name = ?", (name,)).fetchone()
        if row is None:
            return None
        return documents.decode(row["record"])

    def records(self) -> list[Record]:
        return [documents.decode(row["record"]) for row in self._database.execute("SELECT record FROM names")]

    def blob_keys(self) -> set[str]:
        with explaining_disk_errors():
            return {key for (key,) in self._database.execute(SELECT_KEYS)}

    def replace(self, record: Record, *, expected: Record | None) -> bool:
        with explaining_disk_errors(), self._transaction():
            if self.get(record.name) != expected:
                return False
            self._store(record)
        return True

    def delete(self, name: str) -> None:
        with explaining_disk_errors():
            self._database.execute("DELETE FROM names WHERE name = ?", (name,))

    def _store(self, record: Record) -> None:
        self._database.execute(STORE, (record.name, documents.encode(record)))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:  # It commits, or after an error rolls back.
            yield
