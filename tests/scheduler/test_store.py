import sqlite3
from contextlib import closing

import pytest

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.store import Record, Store, files_key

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
    with closing(Store(tmp_path, None)) as store:
        assert store.records() == [Record("team/sql", FORMAT_1_KEY, True, Summary("abc", 8, 4096, ("a warning",)))]
        assert files_key({path.name: path for path in store.folder(FORMAT_1_KEY).iterdir()}) == FORMAT_1_KEY


def test_weights_without_a_registry_are_not_collected(tmp_path):
    (tmp_path / "weights/precious").mkdir(parents=True)
    with pytest.raises(StartupError, match="no registry"):
        Store(tmp_path, None)
    assert (tmp_path / "weights/precious").exists()
