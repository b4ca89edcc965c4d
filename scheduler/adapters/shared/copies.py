"""The files in the shared store, and the collection of those that no name has.

Each upload goes to a folder of its own, which has a row in the database before its first byte:

    arriving -> spare <-> named          A later upload of the same files makes a spare or a named one `replaced`.

A copy that has been anything but named for long enough is doomed, and only then deleted. No doomed copy is ever
named, and no folder is used twice. So a collection cannot harm a version, however long any server stalls.
"""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from lorakeet.common.errors import AdapterError, StartupError, UnavailableError
from lorakeet.scheduler.adapters.blobs.interface import files_key
from lorakeet.scheduler.adapters.blobs.local import files_in, total_size
from lorakeet.scheduler.adapters.shared.catalog import COLLECTED
from lorakeet.scheduler.adapters.shared.database import Database
from lorakeet.scheduler.adapters.shared.schema import registry_field, writing
from lorakeet.scheduler.adapters.shared.stores import Store

COLLECTED_AT_ONCE = 1000  # copies
BEGIN_COPY = "INSERT INTO lorakeet_copies (folder, key, size, state) VALUES (%s, %s, %s, 'arriving')"
FIND_COPY = "SELECT folder, size, state FROM lorakeet_copies WHERE key = %s AND state IN ('spare', 'named')"
SET_STATE = "UPDATE lorakeet_copies SET state = %s, changed = now() WHERE folder = %s AND state <> 'doomed'"
DOOM = """
    UPDATE lorakeet_copies SET state = 'doomed' WHERE folder IN (
        SELECT folder FROM lorakeet_copies WHERE state <> 'named' AND changed < now() - make_interval(secs => %s)
        LIMIT %s
    ) RETURNING folder
"""
DAMAGED = "its files in the adapter store are missing or damaged; load or upload it again"
OTHER_STORE = "--adapter-store is not the store that this registry's servers use: it lacks the folder {marker}"

Incoming = Callable[[int], AbstractContextManager[Path]]
"""Lends an empty local folder with room for that many bytes."""


class Copies:
    """Every method blocks, and threads may call them at once."""

    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    def claim_store(self) -> None:
        """Marks the store of a new registry, and refuses any other from then on."""
        with self._database.reading() as connection:
            marker = f"registry-{registry_field(connection, 'id')}"
            has_store = registry_field(connection, "has_store")
        if has_store:
            if not self._store.list(marker):
                raise StartupError(OTHER_STORE.format(marker=marker))
            return
        with tempfile.NamedTemporaryFile() as empty_file:
            self._store.write(marker, {"marker": Path(empty_file.name)})
        with writing(self._database) as connection:
            connection.execute("UPDATE lorakeet_registry SET has_store = true")

    def put(self, source: Path) -> str:
        """Stores a local folder's files, and returns their key. Files that are stored already are thus mended."""
        files = files_in(source)
        key = files_key(files)
        folder = f"{key}-{secrets.token_hex(8)}"
        with self._database.changing() as connection:
            connection.execute(BEGIN_COPY, [folder, key, total_size(source)])
        self._store.write(folder, files)
        if not self._finish_copy(folder, key):
            with suppress(UnavailableError):  # Some files may have arrived after the collection.
                self._store.remove(folder)
            raise UnavailableError(COLLECTED)
        return key

    def _finish_copy(self, folder: str, key: str) -> bool:
        """Makes a copy the one that its key stands for, unless it has been doomed."""
        with writing(self._database) as connection:
            if not connection.execute(SET_STATE, ["arriving", folder]).rowcount:
                return False
            state = "spare"
            earlier = connection.execute(FIND_COPY, [key]).fetchone()
            if earlier:
                earlier_folder, _, state = earlier
                connection.execute(SET_STATE, ["replaced", earlier_folder])
            connection.execute(SET_STATE, [state, folder])
        return True

    @contextmanager
    def fetched(self, key: str, incoming: Incoming) -> Iterator[Path]:
        """Lends a local folder with a key's files, once they have proved to be those that the key names."""
        with self._database.reading() as connection:
            copy = connection.execute(FIND_COPY, [key]).fetchone()
        if copy is None:
            raise AdapterError(DAMAGED)
        folder, size, _ = copy
        sizes = self._store.list(folder)
        if sum(sizes.values()) != size:
            raise AdapterError(DAMAGED)
        with incoming(size) as target:
            for name, file_size in sizes.items():
                with (target / name).open("wb") as file:
                    file.writelines(self._store.read(folder, name, file_size))
            if files_key(files_in(target)) != key:
                raise AdapterError(DAMAGED)
            yield target

    def collect(self, keep_seconds: float) -> int:
        """Deletes copies that no name has had for that long, and returns how many."""
        with writing(self._database) as connection:
            doomed = [folder for (folder,) in connection.execute(DOOM, [keep_seconds, COLLECTED_AT_ONCE])]
        for folder in doomed:
            self._store.remove(folder)
            with self._database.changing() as connection:
                connection.execute("DELETE FROM lorakeet_copies WHERE folder = %s", [folder])
        return len(doomed)
