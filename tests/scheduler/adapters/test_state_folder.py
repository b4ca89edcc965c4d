"""The state folder's format, its lock, and what opening it refuses."""

import sqlite3
from contextlib import closing

import pytest

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.adapters.blobs.interface import files_key
from lorakeet.scheduler.adapters.catalog.interface import Record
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


def test_a_folder_of_format_1_opens_whole(tmp_path):
    (tmp_path / "weights" / FORMAT_1_KEY).mkdir(parents=True)
    (tmp_path / "weights" / FORMAT_1_KEY / "adapter_config.json").write_text("{}")
    with closing(sqlite3.connect(tmp_path / "registry.sqlite")) as database:
        database.executescript(FORMAT_1)
    with open_state_folder(tmp_path, None) as state:
        summary = Summary("abc", 8, 4096, ("a warning",))
        assert state.catalog.records() == [Record("team/sql", FORMAT_1_KEY, True, summary)]
        files = {path.name: path for path in state.blobs.open(FORMAT_1_KEY).iterdir()}
        assert files_key(files) == FORMAT_1_KEY


def layout(file):
    with closing(sqlite3.connect(file)) as database:
        tables = database.execute("SELECT type, name, sql FROM sqlite_schema").fetchall()
        return tables, database.execute("PRAGMA user_version").fetchone()


def test_a_new_folder_has_format_1(tmp_path):
    with closing(sqlite3.connect(tmp_path / "released.sqlite")) as database:
        database.executescript(FORMAT_1)
    with open_state_folder(tmp_path / "state", None):
        assert layout(tmp_path / "state/registry.sqlite") == layout(tmp_path / "released.sqlite")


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
