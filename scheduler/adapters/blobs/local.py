"""A blob store in a local folder that only this process uses.

A blob arrives in `incoming/`. It is synced there and then renamed to `weights/KEY/`, so it appears whole or not at all.
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.common.sizes import exact_size
from lorakeet.lora.files import Files
from lorakeet.scheduler.adapters.blobs.interface import Shortfall, files_key
from lorakeet.scheduler.adapters.disk_errors import explaining_disk_errors

STORED = "weights"
INCOMING = "incoming"
DISK_MARGIN = 64 << 10  # bytes, for whole blocks, a folder and the catalog's change


class LocalBlobs:
    """Implements Blobs. A `budget` of None leaves the disk as the only limit."""

    def __init__(self, folder: Path, budget: int | None) -> None:
        self._stored = folder / STORED
        self._incoming = folder / INCOMING
        self._budget = budget
        self._reserved = 0  # bytes, for the incoming folders

        shutil.rmtree(self._incoming, ignore_errors=True)  # A crash may have left uploads unfinished.
        self._stored.mkdir(exist_ok=True)
        self._incoming.mkdir(exist_ok=True)
        sync(folder)
        # Each change replaces this dict whole, because `incoming` sums it on another thread.
        self._sizes = {blob.name: total_size(blob) for blob in self._stored.iterdir()}

    def shortfall(self, size: int) -> Shortfall:
        with explaining_disk_errors():
            free = shutil.disk_usage(self._stored).free
        return Shortfall(of_budget=self._over_budget(self._reserved + size), of_disk=max(0, size + DISK_MARGIN - free))

    def excess(self) -> int:
        return self._over_budget(0)

    def size_of(self, key: str) -> int:
        return self._sizes.get(key, 0)

    @contextmanager
    def incoming(self, size: int, overdraft: int = 0) -> Iterator[Path]:
        self._check_budget(size, overdraft)
        with explaining_disk_errors():
            folder = Path(tempfile.mkdtemp(dir=self._incoming))
            self._reserved += size
            try:
                yield folder
            finally:
                self._reserved -= size
                shutil.rmtree(folder, ignore_errors=True)

    def put(self, folder: Path) -> str:
        with explaining_disk_errors():
            files = files_in(folder)
            key = files_key(files)
            for path in files.values():
                sync(path)
            sync(folder)

            blob = self._stored / key
            if blob.exists():
                _overwrite(blob, files)
            else:
                folder.rename(blob)
            self._sizes = self._sizes | {key: total_size(blob)}
            sync(self._stored)
        return key

    def open(self, key: str) -> Path:
        return self._stored / key

    def remove(self, keys: Collection[str]) -> None:
        for key in keys:
            if key in self._sizes:  # A damaged key could be any path.
                shutil.rmtree(self._stored / key, ignore_errors=True)
        self._sizes = {key: size for key, size in self._sizes.items() if key not in keys}

    def _over_budget(self, more: int) -> int:
        if self._budget is None:
            return 0
        return max(0, sum(self._sizes.values()) + more - self._budget)

    def _check_budget(self, size: int, overdraft: int) -> None:
        if self._budget is None:
            return
        used = sum(self._sizes.values()) + self._reserved - overdraft
        if used + size > self._budget:
            raise ResourceExhaustedError(
                f"the adapter's files take {exact_size(size)}, but the disk budget is {exact_size(self._budget)}, "
                f"of which {exact_size(used)} is used; unload others, or raise --adapter-disk"
            )


def holds_blobs(folder: Path) -> bool:
    """Tells whether a LocalBlobs in `folder` would find anything stored or incoming."""
    subfolders = (folder / STORED, folder / INCOMING)
    return any(subfolder.exists() and any(subfolder.iterdir()) for subfolder in subfolders)


def files_in(folder: Path) -> Files:
    return {path.name: path for path in folder.iterdir()}


def total_size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.glob("*"))


def _overwrite(blob: Path, files: Files) -> None:
    """Replaces a stored blob file by file, which mends any damage and never leaves a reader without one."""
    for name, path in files.items():
        path.replace(blob / name)
    sync(blob)


def sync(path: Path) -> None:
    """Flushes a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
