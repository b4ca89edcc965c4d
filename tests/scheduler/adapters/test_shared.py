"""The shared registry's parts, on a real PostgreSQL, and on both a real S3 server and a folder."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from lorakeet.common.errors import AdapterError, ResourceExhaustedError, StartupError, UnavailableError
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.shared import stores
from lorakeet.scheduler.adapters.shared.cache import Cache
from lorakeet.scheduler.adapters.shared.database import Database
from lorakeet.scheduler.adapters.shared.opening import open_registry
from scripts.backing import PASSWORD, query
from tests.support.records import with_version
from tests.support.relay import Link

SIZE = 10


def files(number):
    return {"adapter_config.json": b"{}", "adapter_model.safetensors": b"%8d" % number, "empty": b""}


@pytest.fixture
def url(postgres):
    return postgres.new_registry()


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "RANGE_BYTES", 3)
    if request.param == "folder":
        return str(tmp_path / "store")
    s3 = request.getfixturevalue("s3")
    for name, value in s3.variables().items():
        monkeypatch.setenv(name, value)
    return s3.new_store()


@pytest.fixture
def registry(url, place):
    with closing(Database(url)) as database:
        yield open_registry(database, place)


@pytest.fixture
def new_cache(registry, tmp_path_factory):
    return lambda budget=100: Cache(tmp_path_factory.mktemp("cache"), budget, registry.copies)


def put(cache, number):
    with cache.incoming(SIZE) as folder:
        for name, data in files(number).items():
            (folder / name).write_bytes(data)
        return cache.put(folder)


def read(cache, key):
    with cache.open(key) as folder:
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def name(registry, key, adapter="sql"):
    assert registry.catalog.replace(with_version(Record(adapter), key), expected=None)


def folders(url):
    return [folder for (folder,) in query(url, "SELECT folder FROM lorakeet_copies")]


def test_one_servers_files_are_read_by_another(new_cache):
    assert read(new_cache(), put(new_cache(), 1)) == files(1)


@pytest.mark.parametrize("damage", [b"12345678", b"short"])
def test_damaged_files_are_refused_until_an_upload_mends_them(new_cache, registry, url, place, tmp_path, damage):
    key = put(new_cache(), 1)
    name(registry, key)
    (tmp_path / "damage").write_bytes(damage)
    stores.open_store(place).write(*folders(url), {"adapter_model.safetensors": tmp_path / "damage"})
    reader = new_cache()
    with pytest.raises(AdapterError, match="damaged"):
        read(reader, key)
    put(new_cache(), 1)
    assert registry.copies.collect(0) == 1
    assert read(reader, key) == files(1)


def test_only_what_has_had_no_name_for_long_enough_is_collected(new_cache, registry, url, place):
    cache = new_cache()
    shared, _, unloaded = (put(cache, number) for number in range(3))
    for adapter, key in [("one", shared), ("twin", shared), ("gone", unloaded)]:
        name(registry, key, adapter)
    registry.catalog.delete("one")
    registry.catalog.delete("gone")
    before = folders(url)
    assert registry.copies.collect(3600) == 0
    assert registry.copies.collect(0) == 2
    assert [folder for folder in before if stores.open_store(place).list(folder)] == folders(url)
    assert read(new_cache(), shared) == files(0)


def test_a_collection_before_the_commit_fails_the_upload(new_cache, registry):
    key = put(new_cache(), 1)
    registry.copies.collect(0)
    with pytest.raises(UnavailableError, match="--keep-unused-files"):
        name(registry, key)
    assert registry.catalog.records() == []


def test_a_collection_while_files_arrive_fails_the_upload_and_leaves_none(new_cache, registry, url, place, monkeypatch):
    store_class = type(stores.open_store(place))
    write = store_class.write
    written = []

    def write_late(store, folder, given_files):
        assert registry.copies.collect(0) == 1
        write(store, folder, given_files)
        written.append(folder)

    monkeypatch.setattr(store_class, "write", write_late)
    with pytest.raises(UnavailableError, match="--keep-unused-files"):
        put(new_cache(), 1)
    assert (folders(url), stores.open_store(place).list(*written)) == ([], {})


def test_no_name_loses_its_files_while_uploads_unloads_and_collections_race(url, place, tmp_path):
    def work(worker):
        choices = random.Random(worker)
        named = 0
        with closing(Database(url)) as database:
            registry = open_registry(database, place)  # All four also set the registry up at once.
            uploader = Cache(tmp_path / f"up-{worker}", 100, registry.copies)
            while named < 8:
                number = choices.randrange(2)
                with suppress(UnavailableError):  # A collection came first.
                    key = put(uploader, number)
                    name(registry, key, str(worker))
                    named += 1
                    registry.copies.collect(0)
                    reader = Cache(tmp_path / f"down-{worker}-{named}", 100, registry.copies)
                    assert read(reader, key) == files(number)
                registry.catalog.delete(str(worker))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_the_cache_keeps_to_its_budget_but_never_takes_files_from_a_reader(new_cache):
    keys = [put(new_cache(), number) for number in range(4)]
    cache = new_cache(budget=2 * SIZE)
    with cache.open(keys[0]) as held:
        for number in (1, 2, 3, 1):
            assert read(cache, keys[number]) == files(number)
            assert {path.name for path in held.parent.iterdir()} == {keys[0], keys[number]}
    with pytest.raises(ResourceExhaustedError, match="--adapter-disk"), cache.incoming(2 * SIZE + 1):
        pass


def test_a_restarted_cache_uses_sound_copies_and_fetches_damaged_ones_again(registry, url, place, tmp_path):
    cache = Cache(tmp_path / "cache", 100, registry.copies)
    sound = put(cache, 1)
    stores.open_store(place).remove(*folders(url))
    damaged = put(cache, 2)
    with cache.open(damaged) as folder:
        (folder / "adapter_config.json").write_bytes(b"[]")
    restarted = Cache(tmp_path / "cache", 100, registry.copies)
    assert [read(restarted, key) for key in (sound, damaged)] == [files(1), files(2)]


def test_another_store_and_a_newer_format_are_refused(registry, url, place):
    with pytest.raises(StartupError, match="not the store"):
        open_registry(registry.database, f"{place}-other")
    query(url, "UPDATE lorakeet_registry SET format = 99")
    with pytest.raises(StartupError, match="upgrade Lorakeet"):
        open_registry(registry.database, place)


@pytest.mark.parametrize("place", ["folder"], indirect=True)
def test_names_are_listed_in_pythons_order_and_a_damaged_one_hides_no_other(new_cache, registry, url):
    key = put(new_cache(), 1)
    names = ["a", "B", "a b", "ab", "é", "z", "🦜", "\uff21"]
    for adapter in names:
        name(registry, key, adapter)
    assert registry.catalog.names_after("", 100) == sorted(names)
    assert registry.catalog.names_after("a\0", 2) == ["a b", "ab"]
    query(url, "UPDATE lorakeet_names SET record = '{}' WHERE name = 'a'")
    assert registry.catalog.get_many(["a", "z", "none"]) == {"z": registry.catalog.get("z"), "none": None}


def test_a_frozen_database_is_given_up_and_comes_back(postgres):
    with Link(postgres.port) as link:
        url = postgres.url.replace(f":{postgres.port}/", f":{link.port}/")
        with closing(Database(url, deadline=1)) as database:
            with database.reading():
                link.is_frozen = True
            with pytest.raises(UnavailableError), database.reading() as connection:
                connection.execute("SELECT 1")
            link.mend()
            with database.reading() as connection:
                assert connection.execute("SELECT 1").fetchall() == [(1,)]


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://lorakeet:wrong{secret}@127.0.0.1:{port}/postgres",
        "postgresql://lorakeet:x@{secret}@127.0.0.1:{port}/postgres",
        "postgresql://lorakeet:{secret}/x@127.0.0.1:{port}/postgres",
        "postgresql://lorakeet:{secret}%zz@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:{port}/postgres?user=lorakeet&password=x&{secret}",
        "host=127.0.0.1 password={secret}",
    ],
)
def test_no_error_quotes_a_password(postgres, form):
    url = form.format(secret=PASSWORD, port=postgres.port)
    with pytest.raises((StartupError, UnavailableError)) as caught, Database(url).reading():
        pass
    assert PASSWORD not in str(caught.value)
