"""The contract of Catalog, which holds in SQLite and in PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import pytest

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.catalog.sqlite import SqliteCatalog, connect
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.shared import schema
from lorakeet.scheduler.adapters.shared.catalog import PostgresCatalog
from lorakeet.scheduler.adapters.shared.database import Database
from tests.support.records import with_version

LARGE = Summary("digest-2", 16, 5 << 30, ("a warning", 'a "naïve" one'))
FIRST = with_version(Record("team/sql"), "key-1")
SECOND = with_version(FIRST, "key-2", LARGE, pinned=True, note="it's 🦜").with_split({1: 2, 2: 1})


@contextmanager
def open_sqlite(folder):
    file = folder / "catalog.sqlite"
    is_new = not file.exists()
    with closing(connect(file)) as database:
        catalog = SqliteCatalog(database)
        if is_new:
            catalog.set_up(format_version=2)
        yield catalog


@contextmanager
def open_postgres(url):
    with closing(Database(url)) as database:
        yield PostgresCatalog(database)


def new_postgres_catalog(postgres):
    """It takes only keys whose files are in the store, so it is told of those that these tests use."""
    url = postgres.new_registry()
    with closing(Database(url)) as database:
        schema.set_up(database)
        with database.changing() as connection:
            for key in ("key-1", "key-2", *(f"rival-{number}" for number in range(4))):
                connection.execute("INSERT INTO lorakeet_copies VALUES (%s, %s, 0, 'spare')", [key, key])
    return url


@pytest.fixture(params=["sqlite", "postgres"])
def open_catalog(request, tmp_path):
    """Opens a new connection to the test's one catalog."""
    if request.param == "sqlite":
        return partial(open_sqlite, tmp_path)
    return partial(open_postgres, new_postgres_catalog(request.getfixturevalue("postgres")))


@pytest.fixture
def catalog(open_catalog):
    with open_catalog() as catalog:
        yield catalog


def test_a_new_catalog_is_empty(catalog):
    assert catalog.records() == []
    assert catalog.blob_keys() == set()
    assert catalog.get(FIRST.name) is None


def test_a_change_is_stored_once_it_returns(catalog, open_catalog):
    assert catalog.replace(FIRST, expected=None)
    assert catalog.replace(SECOND, expected=FIRST)
    with open_catalog() as other_connection:
        assert other_connection.get(SECOND.name) == SECOND
        assert other_connection.records() == [SECOND]


def test_names_are_kept_exactly(catalog):
    names = ["sql", "SQL", "1", "01", "%", "it's", "../up", "🦜"]
    for name in names:
        assert catalog.replace(replace(FIRST, name=name), expected=None)
    assert sorted(record.name for record in catalog.records()) == sorted(names)
    assert [catalog.get(name).name for name in names] == names


@pytest.mark.parametrize(
    "stale", [None, with_version(Record(FIRST.name), "older"), FIRST.with_pin(1, True)], ids=["absent", "key", "pin"]
)
def test_a_name_that_has_changed_is_not_replaced(catalog, stale):
    catalog.replace(FIRST, expected=None)
    assert not catalog.replace(SECOND, expected=stale)
    assert catalog.records() == [FIRST]


def test_a_deleted_name_is_not_brought_back(catalog):
    catalog.replace(FIRST, expected=None)
    catalog.delete(FIRST.name)
    assert not catalog.replace(SECOND, expected=FIRST)
    assert catalog.records() == []


def test_a_record_may_replace_itself(catalog):
    catalog.replace(FIRST, expected=None)
    assert catalog.replace(FIRST, expected=FIRST)


@pytest.mark.parametrize("expected", [None, FIRST], ids=["new", "existing"])
def test_one_of_several_racing_writers_wins(catalog, open_catalog, expected):
    if expected:
        catalog.replace(expected, expected=None)
    rivals = [with_version(FIRST, f"rival-{number}") for number in range(4)]

    def write(record):
        with open_catalog() as own_connection:
            return own_connection.replace(record, expected=expected)

    with ThreadPoolExecutor(len(rivals)) as threads:
        outcomes = list(threads.map(write, rivals))
    assert outcomes.count(True) == 1
    assert catalog.records() == [rivals[outcomes.index(True)]]


def test_a_key_is_referred_to_until_its_last_name_goes(catalog):
    twin = replace(FIRST, name="twin")
    catalog.replace(FIRST, expected=None)
    catalog.replace(twin, expected=None)
    catalog.replace(SECOND, expected=FIRST)
    catalog.delete(twin.name)
    assert catalog.blob_keys() == {"key-1", "key-2"}
    catalog.replace(twin, expected=None)
    catalog.replace(SECOND.promoted(2).without([1]), expected=SECOND)
    assert catalog.blob_keys() == {"key-1", "key-2"}
    catalog.delete(twin.name)
    catalog.delete("never registered")
    assert catalog.blob_keys() == {"key-2"}


def test_a_full_sqlite_file_refuses_growth_and_still_unloads(tmp_path):
    with closing(connect(tmp_path / "catalog.sqlite")) as database:
        catalog = SqliteCatalog(database)
        catalog.set_up(format_version=2)
        catalog.replace(FIRST, expected=None)
        database.execute("PRAGMA max_page_count = 1")  # SQLite raises this to the present size.
        large = with_version(FIRST, note="x" * 100_000)
        with pytest.raises(ResourceExhaustedError, match="disk is full"):
            catalog.replace(large, expected=FIRST)
        assert catalog.records() == [FIRST]
        catalog.delete(FIRST.name)
        assert catalog.records() == []
