"""A temporary folder of a server, for the sockets that its children dial, and its state if there is no --state-dir."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "lorakeet-run-"
MARKER = "in-use"  # A running server holds a lock on this file in its folder.
LONGEST_PARENT = 63  # characters. The whole path of a Unix socket may have only 107 bytes.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Makes a private folder for the length of the block, after removing any that killed servers left behind."""
    parent = tempfile.gettempdir()
    if len(parent) > LONGEST_PARENT:
        parent = "/tmp"
    _remove_abandoned(Path(parent))

    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent) as name:
        folder = Path(name)
        # The marker gets its name only once it is locked, so that no other server takes the folder for abandoned.
        unnamed_marker = folder / "new"
        with unnamed_marker.open("w") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            unnamed_marker.rename(folder / MARKER)
            yield folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError), (folder / MARKER).open() as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It raises if the folder's server is alive.
            shutil.rmtree(folder)
