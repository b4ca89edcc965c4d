"""The jobs that a batch has yet to run. They wait on the disk, so a long file takes no more memory than a short one."""

import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from lorakeet.clients.batch_files.lines import Job

SET_UP = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE jobs (line INTEGER PRIMARY KEY, custom_id TEXT, model TEXT, url TEXT, body BLOB, problem TEXT);
CREATE INDEX by_custom_id ON jobs (custom_id);
CREATE INDEX by_model ON jobs (model);
"""


class Backlog:
    def __init__(self, file: Path) -> None:
        self._database = sqlite3.connect(file)
        self._database.executescript(SET_UP)

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        count: int = self._database.execute("SELECT count(*) FROM jobs").fetchone()[0]
        return count

    def __iter__(self) -> Iterator[Job]:
        """The lines that have problems come first, and then each adapter's lines together."""
        return map(Job._make, self._database.execute("SELECT * FROM jobs ORDER BY model, line"))

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            earlier = self._database.execute("SELECT min(line) FROM jobs WHERE custom_id = ?", (job.custom_id,))
            (first_line,) = earlier.fetchone()
            if first_line is not None:
                job = Job(job.line, job.custom_id, problem=f"its custom_id is already that of line {first_line}")
            self._database.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?)", job)

    def remove(self, line: int, custom_id: str | None) -> bool:
        """Returns whether there was such a job."""
        deleting = self._database.execute("DELETE FROM jobs WHERE line = ? AND custom_id IS ?", (line, custom_id))
        return deleting.rowcount == 1
