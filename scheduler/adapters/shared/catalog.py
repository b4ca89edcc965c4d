"""A catalog in PostgreSQL. Each change has a revision, by which other servers find it."""

import logging
from collections.abc import Collection

from lorakeet.common.errors import LorakeetError, UnavailableError, first_line, quoted
from lorakeet.scheduler.adapters.catalog import documents
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.shared.database import Connection, Database
from lorakeet.scheduler.adapters.shared.schema import registry_field, writing

log = logging.getLogger(__name__)

STORE = """
    WITH counter AS (UPDATE lorakeet_registry SET revision = revision + 1 RETURNING revision)
    INSERT INTO lorakeet_names SELECT %s, %s, %s, %s, revision FROM counter
    ON CONFLICT (name) DO UPDATE
    SET record = excluded.record, keys = excluded.keys, pinned = excluded.pinned, revision = excluded.revision
"""
NAME_COPIES = "UPDATE lorakeet_copies SET state = 'named' WHERE key = ANY(%s) AND state IN ('spare', 'named')"
RELEASE_COPIES = """
    UPDATE lorakeet_copies SET state = 'spare', changed = now()
    WHERE key = ANY(%s) AND state = 'named' AND NOT EXISTS (SELECT FROM lorakeet_names WHERE keys @> ARRAY[key])
"""
COLLECTED = "the new version's files were collected before it was named; retry, or raise --keep-unused-files"


class PostgresCatalog:
    """Implements Catalog. A version can only be added while the store has its files."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str) -> Record | None:
        with self._database.reading() as connection:
            return _get(connection, name)

    def records(self) -> list[Record]:
        with self._database.reading() as connection:
            rows = connection.execute("SELECT name, record FROM lorakeet_names WHERE record IS NOT NULL").fetchall()
        return [_decode(name, document) for name, document in rows]

    def blob_keys(self) -> set[str]:
        with self._database.reading() as connection:
            return {key for (key,) in connection.execute("SELECT unnest(keys) FROM lorakeet_names")}

    def replace(self, record: Record, *, expected: Record | None) -> bool:
        """A record without versions removes its name."""
        with writing(self._database) as connection:
            if _get(connection, record.name) != expected:
                return False
            _store(connection, record)
        return True

    def delete(self, name: str) -> None:
        with writing(self._database) as connection:
            if _keys_of(connection, name):
                _store(connection, Record(name))

    # For following the changes of other servers

    def get_many(self, names: Collection[str]) -> dict[str, Record | None]:
        """A damaged record is left out, so that it holds up no other."""
        query = "SELECT name, record FROM lorakeet_names WHERE name = ANY(%s) AND record IS NOT NULL"
        with self._database.reading() as connection:
            rows = connection.execute(query, [list(names)]).fetchall()
        records: dict[str, Record | None] = dict.fromkeys(names)
        for name, document in rows:
            try:
                records[name] = _decode(name, document)
            except LorakeetError as error:
                log.error("A name is passed over: %s.", error)
                del records[name]
        return records

    def revision(self) -> int:
        with self._database.reading() as connection:
            return int(registry_field(connection, "revision"))

    def changed_since(self, revision: int) -> dict[str, bool]:
        """Returns the names that have changed, and whether each has a pin."""
        with self._database.reading() as connection:
            rows = connection.execute("SELECT name, pinned FROM lorakeet_names WHERE revision > %s", [revision])
            return dict(rows.fetchall())

    def pinned_names(self) -> list[str]:
        with self._database.reading() as connection:
            return [name for (name,) in connection.execute("SELECT name FROM lorakeet_names WHERE pinned")]

    def names_after(self, name: str, count: int) -> list[str]:
        """The order is that of code points, as in Python."""
        query = "SELECT name FROM lorakeet_names WHERE name > %s AND record IS NOT NULL ORDER BY name LIMIT %s"
        start, _, _ = name.partition("\0")  # PostgreSQL's text cannot hold that character, and no name has it.
        with self._database.reading() as connection:
            return [later for (later,) in connection.execute(query, [start, count])]


def _get(connection: Connection, name: str) -> Record | None:
    row = connection.execute("SELECT record FROM lorakeet_names WHERE name = %s", [name]).fetchone()
    if row is None or row[0] is None:
        return None
    return _decode(name, row[0])


def _keys_of(connection: Connection, name: str) -> set[str]:
    return {key for (key,) in connection.execute("SELECT unnest(keys) FROM lorakeet_names WHERE name = %s", [name])}


def _store(connection: Connection, record: Record) -> None:
    old_keys = _keys_of(connection, record.name)
    new_keys = list(record.keys - old_keys)
    if connection.execute(NAME_COPIES, [new_keys]).rowcount < len(new_keys):
        raise UnavailableError(COLLECTED)
    document = documents.encode(record) if record.versions else None
    connection.execute(STORE, [record.name, document, list(record.keys), record.has_pin])
    connection.execute(RELEASE_COPIES, [list(old_keys - record.keys)])


def _decode(name: str, document: str) -> Record:
    try:
        record = documents.decode(document)
        documents.check(record)
        if record.name != name:
            raise ValueError("it has another name")
    except ValueError as error:
        damage = first_line(error)
        raise LorakeetError(f"the registry's record of {quoted(name)} is damaged ({damage})") from error
    return record
