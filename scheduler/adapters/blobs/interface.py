"""What the registry needs of a blob store."""

import hashlib
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from lorakeet.lora.files import Files


class Shortfall(NamedTuple):
    """The bytes that some new files lack."""

    of_budget: int
    of_disk: int


class Blobs(Protocol):
    """Stores sets of files that never change, each under its `files_key`. It knows nothing of names.

    Every method blocks. The caller runs `put` and `remove` one at a time, while the others
    may run beside them on other threads.
    """

    def shortfall(self, size: int) -> Shortfall:
        """Tells how much would have to go for `size` more bytes to come."""

    def excess(self) -> int:
        """Returns the bytes by which the stored blobs pass the budget."""

    def size_of(self, key: str) -> int:
        """Returns 0 for a key that is not stored."""

    def incoming(self, size: int, overdraft: int = 0) -> AbstractContextManager[Path]:
        """Reserves room for `size` bytes, and lends an empty local folder to write the files in.

        They may pass the budget by `overdraft`, which the caller will remove once they are stored.
        Raises ResourceExhaustedError if the room cannot be had, or if a write to the folder finds the disk full.
        Whatever `put` has not taken is removed at the end. All calls must come from one thread.
        """

    def put(self, folder: Path) -> str:
        """Takes the files of an incoming folder, and returns their key once they would survive a crash.

        Putting files that are stored already mends the stored copy.
        """

    def open(self, key: str) -> Path:
        """Returns a local folder with the key's files, which stays until they are removed."""

    def remove(self, keys: Collection[str]) -> None:
        """Removes these blobs and nothing else. A key that is not stored is passed over."""


def files_key(files: Files) -> str:
    """Hashes the files' names and bytes. State folders hold these keys, so the rule must never change."""
    key = hashlib.sha256()
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256")
        key.update(name.encode() + content_hash.digest())
    return key.hexdigest()
