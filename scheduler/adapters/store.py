"""The state folder: which names are registered, and their files. Its methods block.

    lock              held while a server runs
    registry.sqlite   one row for each name; user_version is the format's version
    weights/KEY/      an adapter's files as they came, under a hash of them
    incoming/         files that are still arriving

Files are synced and renamed into place before their row is committed, so a crash leaves at most
unreferenced folders, which the next start removes.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorakeet.common.errors import LorakeetError, ResourceExhaustedError, StartupError
from lorakeet.common.sizes import exact_size
from lorakeet.lora.files import Files
from lorakeet.scheduler.adapters.reader import Summary

FORMAT_VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE adapters (
    name TEXT PRIMARY KEY, key TEXT NOT NULL, pinned INTEGER NOT NULL,
    digest TEXT NOT NULL, rank INTEGER NOT NULL, size INTEGER NOT NULL, warnings TEXT NOT NULL
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Record:
    name: str
    key: str
    pinned: bool
    summary: Summary


class Store:
    def __init__(self, folder: Path, budget: int | None) -> None:
        self._weights, self._incoming = folder / "weights", folder / "incoming"
        self._budget, self._reserved = budget, 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._database = self._open(folder)
            shutil.rmtree(self._incoming, ignore_errors=True)
            for subfolder in (self._weights, self._incoming):
                subfolder.mkdir(exist_ok=True)
            _sync(folder)
            self._sizes = {entry.name: _size(entry) for entry in self._weights.iterdir()}
            self.collect(in_use=())
        except BlockingIOError:
            raise StartupError(f"the state folder {folder} is locked: another server is using it") from None
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot use the state folder {folder}: {error}") from error

    def records(self) -> list[Record]:
        rows = self._database.execute("SELECT name, key, pinned, digest, rank, size, warnings FROM adapters")
        return [
            Record(name, key, bool(pinned), Summary(digest, rank, size, tuple(json.loads(warnings))))
            for name, key, pinned, digest, rank, size, warnings in rows
        ]

    def folder(self, key: str) -> Path:
        return self._weights / key

    @contextmanager
    def incoming(self, size: int) -> Iterator[Path]:
        """A folder for `size` bytes of files, which is removed unless `put` has taken it. For one thread's use."""
        used = sum(self._sizes.values()) + self._reserved
        if self._budget is not None and used + size > self._budget:
            raise ResourceExhaustedError(
                f"the adapter's files take {exact_size(size)}, but the disk budget is {exact_size(self._budget)}, "
                f"of which {exact_size(used)} is used; unload others, or raise --adapter-disk"
            )
        with _disk_errors():
            folder = Path(tempfile.mkdtemp(dir=self._incoming))
            self._reserved += size
            try:
                yield folder
            finally:
                self._reserved -= size
                shutil.rmtree(folder, ignore_errors=True)

    def put(self, name: str, folder: Path, summary: Summary, pinned: bool) -> str:
        """Takes an incoming folder, and returns its key once the name is on disk."""
        files = {path.name: path for path in folder.iterdir()}
        key = files_key(files)
        with _disk_errors():
            for path in (*files.values(), folder):
                _sync(path)
            if key in self._sizes:  # File by file, which also mends a damaged copy.
                self.folder(key).mkdir(exist_ok=True)
                for path in files.values():
                    path.replace(self.folder(key) / path.name)
                _sync(self.folder(key))
            else:
                self._sizes = self._sizes | {key: _size(folder)}
                folder.rename(self.folder(key))
            _sync(self._weights)
            row = name, key, pinned, summary.digest, summary.rank, summary.size, json.dumps(summary.warnings)
            self._database.execute("INSERT OR REPLACE INTO adapters VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return key

    def set_pinned(self, name: str, pinned: bool) -> None:
        with _disk_errors():
            self._database.execute("UPDATE adapters SET pinned = ? WHERE name = ?", (pinned, name))

    def delete(self, name: str) -> None:
        with _disk_errors():
            self._database.execute("DELETE FROM adapters WHERE name = ?", (name,))

    def collect(self, in_use: Collection[str]) -> None:
        """Removes the files that no name refers to, except those being read."""
        kept = {key for (key,) in self._database.execute("SELECT key FROM adapters")}.union(in_use)
        for key in self._sizes.keys() - kept:
            shutil.rmtree(self.folder(key), ignore_errors=True)
        # Replaced whole, because `incoming` sums it on another thread.
        self._sizes = {key: size for key, size in self._sizes.items() if key in kept}

    def close(self) -> None:
        self._database.close()
        os.close(self._lock)

    def _open(self, folder: Path) -> sqlite3.Connection:
        database = sqlite3.connect(folder / "registry.sqlite", isolation_level=None, check_same_thread=False)
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise StartupError(
                f"the state folder {folder} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade Lorakeet"
            )
        # The journal keeps its space, so that a name can be unloaded when the disk is full.
        database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL;")
        if version == 0:
            if any(subfolder.exists() and any(subfolder.iterdir()) for subfolder in (self._weights, self._incoming)):
                raise StartupError(
                    f"the state folder {folder} has files in weights/ or incoming/ but no registry; "
                    "restore registry.sqlite, or choose another folder"
                )
            database.executescript(SCHEMA)
        return database


def files_key(files: Files) -> str:
    key = hashlib.sha256()
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            key.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return key.hexdigest()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if no_space or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise ResourceExhaustedError(f"the state folder's disk is full, so nothing was changed: {error}") from error
        raise LorakeetError(f"the state folder cannot be written, so nothing was changed: {error}") from error


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*"))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
