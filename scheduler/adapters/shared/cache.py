"""A server's local copies of the shared store's files, within a budget. The least recently used go first."""

import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.common.sizes import exact_size
from lorakeet.scheduler.adapters.blobs.interface import files_key
from lorakeet.scheduler.adapters.blobs.local import INCOMING, STORED, files_in, total_size
from lorakeet.scheduler.adapters.disk_errors import explaining_disk_errors
from lorakeet.scheduler.adapters.shared.copies import Copies


class Cache:
    """Threads may share it. Nothing is synced, since files that outlast a restart are hashed before their first use."""

    def __init__(self, folder: Path, budget: int, copies: Copies) -> None:
        self._stored = folder / STORED
        self._incoming = folder / INCOMING
        self._budget = budget
        self._copies = copies
        shutil.rmtree(self._incoming, ignore_errors=True)
        self._stored.mkdir(parents=True, exist_ok=True)
        self._incoming.mkdir()

        self._lock = threading.Lock()  # for all that follows
        blobs = sorted(self._stored.iterdir(), key=lambda blob: blob.stat().st_mtime)
        self._sizes = {blob.name: total_size(blob) for blob in blobs}  # by key, the least recently used first
        self._checked: set[str] = set()
        self._readers: Counter[str] = Counter()
        self._reserved = 0  # bytes, for the incoming folders
        self._make_room()

    @contextmanager
    def open(self, key: str) -> Iterator[Path]:
        """Lends a folder with a key's files, which are fetched if need be. While it is lent it may pass the budget."""
        with self._reading(key):
            if not self._has_sound_copy(key):
                with self._copies.fetched(key, self._lend_folder) as folder:
                    self._move_in(folder, key)
            yield self._stored / key

    @contextmanager
    def incoming(self, size: int) -> Iterator[Path]:
        """Lends an empty folder for a new version's files."""
        if self._reserved + size > self._budget:
            raise ResourceExhaustedError(
                f"the adapter's files take {exact_size(size)}, but the disk budget is {exact_size(self._budget)}, "
                f"of which other transfers take {exact_size(self._reserved)}; retry later, or raise --adapter-disk"
            )
        with self._lend_folder(size) as folder:
            yield folder

    def put(self, folder: Path) -> str:
        """Sends an incoming folder's files to the shared store, keeps them here too, and returns their key."""
        with explaining_disk_errors():
            key = self._copies.put(folder)
            self._move_in(folder, key)
        return key

    @contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        with self._lock:
            self._readers[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= Counter([key])
                self._make_room()

    @contextmanager
    def _lend_folder(self, size: int) -> Iterator[Path]:
        with self._lock:
            self._reserved += size
            self._make_room()
        try:
            with explaining_disk_errors():
                folder = Path(tempfile.mkdtemp(dir=self._incoming))
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
        finally:
            with self._lock:
                self._reserved -= size

    def _has_sound_copy(self, key: str) -> bool:
        blob = self._stored / key
        with self._lock:
            if key not in self._sizes:
                return False
            self._sizes[key] = self._sizes.pop(key)
            if key in self._checked and total_size(blob) == self._sizes[key]:
                return True
            self._checked.discard(key)
        try:
            if files_key(files_in(blob)) != key:
                return False
        except OSError:
            return False
        with self._lock:
            self._checked.add(key)
        return True

    def _move_in(self, folder: Path, key: str) -> None:
        blob = self._stored / key
        with self._lock:
            if key in self._checked and self._readers[key]:  # Another thread was quicker, and may be reading it.
                return
            shutil.rmtree(blob, ignore_errors=True)
            folder.rename(blob)
            self._sizes[key] = total_size(blob)
            self._checked.add(key)

    def _make_room(self) -> None:
        excess = sum(self._sizes.values()) + self._reserved - self._budget
        for key in list(self._sizes):
            if excess <= 0:
                return
            if not self._readers[key]:
                excess -= self._sizes.pop(key)
                self._checked.discard(key)
                shutil.rmtree(self._stored / key, ignore_errors=True)
