"""Turns a failed write to the state folder into an error for the client."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet.common.errors import LorakeetError, ResourceExhaustedError

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if _is_out_of_space(error):
            raise ResourceExhaustedError(f"the state folder's disk is full, so nothing was changed: {error}") from error
        raise LorakeetError(f"the state folder cannot be written, so nothing was changed: {error}") from error


def _is_out_of_space(error: OSError | sqlite3.Error) -> bool:
    if isinstance(error, OSError):
        return error.errno in NO_SPACE_ERRNOS
    # Only the errors that come from SQLite itself have a code.
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
