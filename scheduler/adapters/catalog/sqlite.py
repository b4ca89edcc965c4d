"""A catalog in one SQLite file. Each change is a single statement, and so a transaction of its own."""

import json
import sqlite3
from pathlib import Path
from typing import Any

from lorakeet.common.errors import first_line, one_line
from lorakeet.scheduler.adapters.catalog.interface import Record
from lorakeet.scheduler.adapters.disk_errors import explaining_disk_errors
from lorakeet.scheduler.adapters.reader import Summary

CREATE_TABLE = """
CREATE TABLE adapters (
    name TEXT PRIMARY KEY, key TEXT NOT NULL, pinned INTEGER NOT NULL,
    digest TEXT NOT NULL, rank INTEGER NOT NULL, size INTEGER NOT NULL, warnings TEXT NOT NULL
)"""
INSERT_IF_ABSENT = """
INSERT INTO adapters VALUES (:name, :key, :pinned, :digest, :rank, :size, :warnings)
ON CONFLICT (name) DO NOTHING
"""
UPDATE_IF_UNCHANGED = """
UPDATE adapters
SET key = :key, pinned = :pinned, digest = :digest, rank = :rank, size = :size, warnings = :warnings
WHERE name = :name AND key = :expected_key AND pinned = :expected_pinned
"""
COLUMN_TYPES = {"name": str, "key": str, "pinned": int, "digest": str, "rank": int, "size": int, "warnings": str}


def connect(file: Path) -> sqlite3.Connection:
    """Opens the database without changing it, for use from any thread."""
    database = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
    database.row_factory = sqlite3.Row
    return database


def find_damage(database: sqlite3.Connection) -> str | None:
    """Returns what is wrong with a catalog's database, or None if every record can be read."""
    try:
        verdict = database.execute("PRAGMA integrity_check(1)").fetchone()[0]
        if verdict != "ok":
            return one_line(verdict)
        for row in database.execute("SELECT * FROM adapters"):
            _check_row(row)
    except (sqlite3.DatabaseError, ValueError) as error:
        return first_line(error)
    return None


class SqliteCatalog:
    """Implements Catalog on a connection from `connect`, which stays the caller's to close."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        # The journal keeps its space, so that a name can be unloaded when the disk is full.
        database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL;")

    def create_table(self, format_version: int) -> None:
        """Sets up a new database. The table and the version are committed together."""
        self._database.executescript(f"BEGIN; {CREATE_TABLE}; PRAGMA user_version = {format_version}; COMMIT;")

    def get(self, name: str) -> Record | None:
        with explaining_disk_errors():
            row = self._database.execute("SELECT * FROM adapters WHERE name = ?", (name,)).fetchone()
        if row is None:
            return None
        return _from_row(row)

    def records(self) -> list[Record]:
        return [_from_row(row) for row in self._database.execute("SELECT * FROM adapters")]

    def blob_keys(self) -> set[str]:
        with explaining_disk_errors():
            return {row["key"] for row in self._database.execute("SELECT key FROM adapters")}

    def replace(self, record: Record, *, expected: Record | None) -> bool:
        values = _to_row(record)
        if expected is None:
            statement = INSERT_IF_ABSENT
        else:
            statement = UPDATE_IF_UNCHANGED
            values["expected_key"] = expected.key
            values["expected_pinned"] = expected.pinned
        with explaining_disk_errors():
            changed_rows = self._database.execute(statement, values).rowcount
        return changed_rows == 1

    def delete(self, name: str) -> None:
        with explaining_disk_errors():
            self._database.execute("DELETE FROM adapters WHERE name = ?", (name,))


def _to_row(record: Record) -> dict[str, Any]:
    return {
        "name": record.name,
        "key": record.key,
        "pinned": record.pinned,
        "digest": record.summary.digest,
        "rank": record.summary.rank,
        "size": record.summary.size,
        "warnings": json.dumps(record.summary.warnings),
    }


def _check_row(row: sqlite3.Row) -> None:
    """SQLite checks its own structure, but not the values in it."""
    types = {column: type(value) for column, value in dict(row).items()}
    if types != COLUMN_TYPES:
        raise ValueError("a row has the wrong columns or types")
    if row["rank"] < 0 or row["size"] < 0:
        raise ValueError("a row has a negative rank or size")
    warnings = json.loads(row["warnings"])
    if not isinstance(warnings, list) or not all(isinstance(warning, str) for warning in warnings):
        raise ValueError("a row's warnings are not a list of texts")


def _from_row(row: sqlite3.Row) -> Record:
    warnings = tuple(json.loads(row["warnings"]))
    summary = Summary(digest=row["digest"], rank=row["rank"], size=row["size"], warnings=warnings)
    return Record(name=row["name"], key=row["key"], pinned=bool(row["pinned"]), summary=summary)
