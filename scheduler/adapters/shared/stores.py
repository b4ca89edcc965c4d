"""Where a fleet keeps adapters' files: S3, or a folder that every server has mounted."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Protocol

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from lorakeet.common.errors import StartupError, UnavailableError, first_line
from lorakeet.lora.files import Files
from lorakeet.scheduler.adapters.blobs.local import sync

RANGE_BYTES = 16 << 20  # A timeout covers a whole reply, so a large file comes in pieces.
BAD_STORE = "--adapter-store must be s3://BUCKET/PREFIX or a folder. Keys go in AWS_ACCESS_KEY_ID and its like"


class Store(Protocol):
    """Holds folders of files, each written once. Every method blocks, and raises UnavailableError if it fails."""

    def write(self, folder: str, files: Files) -> None:
        """Returns once the files would survive a crash."""

    def list(self, folder: str) -> dict[str, int]:
        """Returns each file's size by its name. A folder that does not exist has none."""

    def read(self, folder: str, name: str, size: int) -> Iterator[bytes]:
        """Yields a file in pieces."""

    def remove(self, folder: str) -> None:
        """A folder that does not exist is passed over."""


def open_store(place: str) -> Store:
    if "://" not in place:
        return FolderStore(Path(place))
    if not place.startswith("s3://") or "@" in place:
        raise StartupError(BAD_STORE)
    return BucketStore(place)


class BucketStore:
    """Implements Store. The endpoint, the region and the keys come from the usual AWS_ variables."""

    def __init__(self, url: str) -> None:
        with _explaining_failures():
            self._bucket = S3Store.from_url(
                url,
                # Only an endpoint that starts with http:// goes without TLS.
                client_options={"allow_http": True, "connect_timeout": timedelta(seconds=3)},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )

    def write(self, folder: str, files: Files) -> None:
        with _explaining_failures():
            for name, path in files.items():
                obstore.put(self._bucket, f"{folder}/{name}", path)

    def list(self, folder: str) -> dict[str, int]:
        with _explaining_failures():
            entries = obstore.list(self._bucket, folder).collect()
        return {PurePosixPath(entry["path"]).name: entry["size"] for entry in entries}

    def read(self, folder: str, name: str, size: int) -> Iterator[bytes]:
        with _explaining_failures():
            for start in range(0, size, RANGE_BYTES):
                end = min(size, start + RANGE_BYTES)
                yield obstore.get_range(self._bucket, f"{folder}/{name}", start=start, end=end).to_bytes()

    def remove(self, folder: str) -> None:
        for name in self.list(folder):
            with _explaining_failures(), suppress(FileNotFoundError):
                obstore.delete(self._bucket, f"{folder}/{name}")


class FolderStore:
    """Implements Store. obstore's own folder store does not sync what it writes."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def write(self, folder: str, files: Files) -> None:
        target = self._root / folder
        with _explaining_failures():
            target.mkdir(parents=True, exist_ok=True)
            for name, path in files.items():
                shutil.copyfile(path, target / name)
                sync(target / name)
            sync(target)
            sync(self._root)

    def list(self, folder: str) -> dict[str, int]:
        with _explaining_failures(), suppress(FileNotFoundError):
            return {path.name: path.stat().st_size for path in (self._root / folder).iterdir()}
        return {}

    def read(self, folder: str, name: str, size: int) -> Iterator[bytes]:
        with _explaining_failures(), (self._root / folder / name).open("rb") as file:
            while piece := file.read(RANGE_BYTES):
                yield piece

    def remove(self, folder: str) -> None:
        with _explaining_failures(), suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise UnavailableError(f"the adapter store cannot be used: {first_line(error)}") from None
