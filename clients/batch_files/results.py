"""A batch's output, which is also the only record of its progress."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lorakeet.clients.batch_files.backlog import Backlog
from lorakeet.clients.batch_files.lines import read_result

RESULT_START = b'{"id": "batch_req_'


@contextmanager
def open_results(file: Path, backlog: Backlog) -> Iterator[BinaryIO]:
    """Opens the output to add to it, and takes the lines that it answers out of the backlog."""
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} must be a regular file, since a batch resumes from it")
    with file.open("a+b") as results:
        try:
            fcntl.flock(results, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another batch is writing to {file}") from None
        results.seek(0)
        results.truncate(_take_in(results, backlog))
        yield results


def _take_in(results: BinaryIO, backlog: Backlog) -> int:
    """Returns the length of the whole lines. A kill may have cut the last one short."""
    length = 0
    for number, text in enumerate(results, start=1):
        is_cut_short = not text.endswith(b"\n") and RESULT_START.startswith(text[: len(RESULT_START)])
        if is_cut_short:
            break
        if text.strip() and not _remove_answered(text, backlog):
            raise ValueError(
                f"line {number} of {results.name} answers no line of this input, so the batch cannot resume there; "
                "choose another output"
            )
        length += len(text)
    return length


def _remove_answered(text: bytes, backlog: Backlog) -> bool:
    try:
        return backlog.remove(*read_result(text))
    except ValueError:
        return False
