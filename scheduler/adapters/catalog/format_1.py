"""Reads the catalog of format 1, which had one row for each name and no history."""

import json
import sqlite3
from collections.abc import Callable

from lorakeet.scheduler.adapters.catalog.record import Record, StoredVersion
from lorakeet.scheduler.adapters.reader import Summary

TABLE = "adapters"
COLUMN_TYPES = {"name": str, "key": str, "pinned": int, "digest": str, "rank": int, "size": int, "warnings": str}


def read_records(database: sqlite3.Connection, stored_at: Callable[[str], int]) -> list[Record]:
    """Each name's files become its version 1. `stored_at` gives the time of a blob's key. Damage raises ValueError."""
    records = []
    for row in database.execute(f"SELECT * FROM {TABLE}"):
        if {column: type(value) for column, value in dict(row).items()} != COLUMN_TYPES:
            raise ValueError("a row has the wrong columns or types")
        version = StoredVersion(
            number=1, key=row["key"], summary=_summary(row), created=stored_at(row["key"]), pinned=bool(row["pinned"])
        )
        records.append(Record(row["name"]).with_new(version))
    return records


def _summary(row: sqlite3.Row) -> Summary:
    warnings = json.loads(row["warnings"])
    if not isinstance(warnings, list) or not all(isinstance(warning, str) for warning in warnings):
        raise ValueError("a row's warnings are not a list of texts")
    return Summary(digest=row["digest"], rank=row["rank"], size=row["size"], warnings=tuple(warnings))
