"""The state folder's format, its lock, and what opening it refuses."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from unittest import mock

import pytest

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.adapters import state_folder
from lorakeet.scheduler.adapters.blobs.interface import files_key
from lorakeet.scheduler.adapters.catalog import sqlite
from lorakeet.scheduler.adapters.catalog.record import Record, StoredVersion
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.state_folder import open_state_folder

# Format 1, as releases wrote it. Never edit this: a later format needs a migration that passes this test.
FORMAT_1_KEY = "c514cf2d0376f9e67821986576416dfb3c92e064237da215129ef806d3f174e7"
FORMAT_1 = f"""
CREATE TABLE adapters (
    name TEXT PRIMARY KEY, key TEXT NOT NULL, pinned INTEGER NOT NULL,
    digest TEXT NOT NULL, rank INTEGER NOT NULL, size INTEGER NOT NULL, warnings TEXT NOT NULL
);
INSERT INTO adapters VALUES ('team/sql', '{FORMAT_1_KEY}', 1, 'abc', 8, 4096, '["a warning"]');
PRAGMA user_version = 1;
"""
STORED_AT = 1_700_000_000
MIGRATED = Record("team/sql").with_new(
    StoredVersion(
        number=1, key=FORMAT_1_KEY, summary=Summary("abc", 8, 4096, ("a warning",)), created=STORED_AT, pinned=True
    )
)

# Format 2. Once it is released, never edit this either.
FORMAT_2 = """
CREATE TABLE names (name TEXT PRIMARY KEY, record TEXT NOT NULL);
INSERT INTO names VALUES ('sql', '{
    "name": "sql", "lineage": [1], "last_number": 4,
    "split": [{"number": 1, "fraction": 0.9}, {"number": 3, "fraction": 0.1}],
    "versions": [
        {"number": 1, "key": "k1", "created": 5, "note": "", "held": false, "pinned": true,
         "summary": {"digest": "abc", "rank": 8, "size": 4096, "warnings": []}},
        {"number": 3, "key": "k3", "created": 6, "note": "a canary", "held": true, "pinned": false,
         "summary": {"digest": "def", "rank": 4, "size": 2048, "warnings": ["a warning"]}}
    ]
}');
PRAGMA user_version = 2;
"""


def write_registry(folder, script):
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / "registry.sqlite")) as database:
        database.executescript(script)
    return folder


def write_format_1(folder):
    blob = folder / "weights" / FORMAT_1_KEY
    blob.mkdir(parents=True)
    (blob / "adapter_config.json").write_text("{}")
    os.utime(blob, (STORED_AT, STORED_AT))
    return write_registry(folder, FORMAT_1)


def assert_opens_whole(folder):
    with open_state_folder(folder, None) as state:
        assert state.catalog.records() == [MIGRATED]
        files = {path.name: path for path in state.blobs.open(FORMAT_1_KEY).iterdir()}
        assert files_key(files) == FORMAT_1_KEY


def layout(folder):
    with closing(sqlite3.connect(folder / "registry.sqlite")) as database:
        tables = database.execute("SELECT type, name, sql FROM sqlite_schema").fetchall()
        return tables, database.execute("PRAGMA user_version").fetchone()


def test_new_and_migrated_folders_have_format_2(tmp_path):
    migrated = write_format_1(tmp_path / "migrated")
    assert_opens_whole(migrated)
    assert_opens_whole(migrated)
    with open_state_folder(tmp_path / "new", None):
        assert layout(tmp_path / "new") == layout(migrated) == layout(write_registry(tmp_path / "frozen", FORMAT_2))


def test_a_folder_of_format_2_opens_whole(tmp_path):
    with open_state_folder(write_registry(tmp_path, FORMAT_2), None) as state:
        (record,) = state.catalog.records()
        assert state.catalog.replace(record.promoted(3), expected=record)
    assert (record.live, record.last_number, record.fraction_of(3)) == (1, 4, 0.1)
    assert record.version(1).pinned
    assert record.version(3) == StoredVersion(
        number=3, key="k3", summary=Summary("def", 4, 2048, ("a warning",)), created=6, note="a canary", held=True
    )


def migrate_until_killed(folder, statements):
    """Runs in a child, which dies before the next statement once it has begun so many."""
    begun = itertools.count()

    def connect(file):
        database = sqlite.connect(file)
        database.execute("PRAGMA cache_size = 1")  # So pages reach the file before the commit.
        database.set_trace_callback(lambda _: next(begun) == statements and os.kill(os.getpid(), signal.SIGKILL))
        return database

    with mock.patch.object(state_folder, "connect", connect), open_state_folder(folder, None):
        pass


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_at_any_statement_of_the_migration_loses_nothing(tmp_path):
    formats_left = set()
    for statements in itertools.count():
        folder = write_format_1(tmp_path / str(statements))
        child = multiprocessing.get_context("fork").Process(target=migrate_until_killed, args=(folder, statements))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        formats_left.add(layout(shutil.copytree(folder, tmp_path / f"copy {statements}"))[1])
        assert_opens_whole(folder)
    assert formats_left == {(1,), (2,)}


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        (FORMAT_1, "8, 4096", "-8, 4096"),
        (FORMAT_1, '["a warning"]', "[1]"),
        (FORMAT_2, '"lineage": [1]', '"lineage": [2]'),
        (FORMAT_2, '"last_number": 4', '"last_number": 2'),
        (FORMAT_2, '"held": true', '"hold": true'),
        (FORMAT_2, "0.9", "9.9"),
        (FORMAT_2, '"name": "sql"', '"name": "sq1"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_row_is_refused_and_left_as_it_is(tmp_path, script, old, new):
    file = write_registry(tmp_path, script.replace(old, new)) / "registry.sqlite"
    before = file.read_bytes()
    with pytest.raises(StartupError, match="is damaged"), open_state_folder(tmp_path, None):
        pass
    assert file.read_bytes() == before


def test_weights_without_a_registry_are_not_collected(tmp_path):
    (tmp_path / "weights/precious").mkdir(parents=True)
    with pytest.raises(StartupError, match="no registry"), open_state_folder(tmp_path, None):
        pass
    assert (tmp_path / "weights/precious").exists()


def test_the_lock_is_held_until_the_folder_is_closed(tmp_path):
    with (
        open_state_folder(tmp_path, None),
        pytest.raises(StartupError, match="another server"),
        open_state_folder(tmp_path, None),
    ):
        pass
    with open_state_folder(tmp_path, None):
        pass


def test_a_newer_format_is_left_untouched(tmp_path):
    file = tmp_path / "registry.sqlite"
    with closing(sqlite3.connect(file)) as database:
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA user_version = 99;")
    before = file.read_bytes()
    with pytest.raises(StartupError, match="format version 99"), open_state_folder(tmp_path, None):
        pass
    assert file.read_bytes() == before
