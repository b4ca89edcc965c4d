"""The registry's tables. Databases hold them, so any change makes a new format."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, LiteralString

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.adapters.shared.database import Connection, Database

FORMAT_VERSION = 1
SET_UP_LOCK = int.from_bytes(b"lorakeet")  # an advisory lock's number
CREATE_TABLES = """
    CREATE TABLE lorakeet_registry (   -- It has one row, which every writer locks.
        format integer NOT NULL,
        id text NOT NULL,
        revision bigint NOT NULL DEFAULT 0,   -- counts the changes to names
        base jsonb,                           -- of the first server
        has_store boolean NOT NULL DEFAULT false
    );
    CREATE TABLE lorakeet_names (
        name text COLLATE "C" PRIMARY KEY,
        record text,                          -- as in a state folder. Null tells servers that the name was unloaded.
        keys text[] NOT NULL,
        pinned boolean NOT NULL,
        revision bigint NOT NULL UNIQUE
    );
    CREATE INDEX ON lorakeet_names USING gin (keys);
    CREATE INDEX ON lorakeet_names (name) WHERE pinned;
    CREATE TABLE lorakeet_copies (
        folder text PRIMARY KEY,              -- in the store
        key text NOT NULL,
        size bigint NOT NULL,
        state text NOT NULL CHECK (state IN ('arriving', 'spare', 'named', 'replaced', 'doomed')),
        changed timestamptz NOT NULL DEFAULT now()
    );
    CREATE UNIQUE INDEX ON lorakeet_copies (key) WHERE state IN ('spare', 'named');
    CREATE INDEX ON lorakeet_copies (changed) WHERE state <> 'named';
"""
FIND_TABLES = """
    SELECT true FROM pg_tables WHERE tablename = 'lorakeet_registry' AND schemaname = ANY(current_schemas(false))
"""


def has_tables(connection: Connection) -> bool:
    return connection.execute(FIND_TABLES).fetchone() is not None


def set_up(database: Database) -> None:
    """Makes the tables unless they exist, even if several servers start at once."""
    with database.changing() as connection:
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [SET_UP_LOCK])
        if not has_tables(connection):
            connection.execute(CREATE_TABLES)
            connection.execute("INSERT INTO lorakeet_registry VALUES (%s, %s)", [FORMAT_VERSION, secrets.token_hex(8)])
        format_version = registry_field(connection, "format")
    if format_version > FORMAT_VERSION:
        raise StartupError(
            f"the registry has format version {format_version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Lorakeet"
        )


def registry_field(connection: Connection, column: LiteralString) -> Any:
    [(value,)] = connection.execute(f"SELECT {column} FROM lorakeet_registry")
    return value


@contextmanager
def writing(database: Database) -> Iterator[Connection]:
    """Runs a transaction while no other writer does. So revisions become visible in their order."""
    with database.changing() as connection:
        connection.execute("SELECT FROM lorakeet_registry FOR UPDATE")
        yield connection
