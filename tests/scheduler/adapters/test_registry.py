"""The order of the registry's steps, where a failure or another writer comes between them. No engine runs here."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorakeet.common.errors import NotFoundError, ResourceExhaustedError, UnavailableError
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.names import BaseModel
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.state_folder import open_state_folder
from lorakeet.scheduler.text.tokenizer import Tokenizers


class RoomyResidency:
    """Has room for everything, and lists the digests that are pinned. A lease is just a digest."""

    def __init__(self):
        self.pins = []
        self.may_load = asyncio.Event()

    async def acquire(self, source, tenant):
        await self.may_load.wait()
        profile, _ = source.load()
        return profile.summary.digest

    async def offer(self, loaded):
        pass

    def follow_names(self, named_digests):
        pass

    async def pin(self, source):
        self.pins.append(source.digest)
        return source.digest

    def unpin(self, pin):
        self.pins.remove(pin)

    def check_fit(self, digest, *, device_size, host_size):
        pass


@pytest.fixture(scope="module")
def reader(tied):
    spec = ModelSpec.from_pretrained(tied)
    return AdapterReader(spec, plan_shards(spec.architecture), "float32", Tokenizers(spec))


@pytest.fixture
def world(tied, reader, plain_adapters, tmp_path):
    with open_state_folder(tmp_path, None) as state:
        residency = RoomyResidency()
        adapter_dirs = AdapterDirs([plain_adapters], allow_hub=False)
        registry = Registry(reader, adapter_dirs, state.catalog, state.blobs, residency, BaseModel((), tied))

        async def load(name, source, pinned=False):
            return await registry.load(name, source, pinned, may_read=lambda _: True)

        def stored_keys():
            return {path.name for path in (tmp_path / "weights").iterdir()}

        yield SimpleNamespace(
            registry=registry, catalog=state.catalog, residency=residency, load=load, stored_keys=stored_keys
        )


def test_a_pin_does_not_bring_back_a_version_that_was_replaced_elsewhere(world):
    async def run():
        old = await world.load("name", "r4")
        other = await world.load("other", "r4b")
        replacement = replace(other.record, name="name")
        world.catalog.replace(replacement, expected=old.record)

        with pytest.raises(UnavailableError, match="retry"):
            await world.registry.set_pinned("name", True)
        assert world.catalog.get("name") == replacement
        assert world.residency.pins == []

        await world.registry.set_pinned("name", True)
        assert world.catalog.get("name") == replace(replacement, pinned=True)
        assert world.residency.pins == [other.digest]

    asyncio.run(run())


def test_a_load_over_a_name_that_was_unloaded_elsewhere_succeeds_when_retried(world):
    async def run():
        await world.load("name", "r4", pinned=True)
        world.catalog.delete("name")

        with pytest.raises(UnavailableError, match="retry"):
            await world.load("name", "r4b", pinned=True)
        with pytest.raises(NotFoundError):
            world.registry.find("name")
        assert world.residency.pins == []
        assert world.stored_keys() == set()

        version = await world.load("name", "r4b")
        assert world.catalog.records() == [version.record]

    asyncio.run(run())


def test_a_failed_commit_keeps_the_old_version_with_its_pin_and_drops_the_new_files(world, monkeypatch):
    def fail(record, expected):
        assert record.key in world.stored_keys()
        raise ResourceExhaustedError("the disk is full")

    async def run():
        old = await world.load("name", "r4", pinned=True)
        monkeypatch.setattr(world.catalog, "replace", fail)
        with pytest.raises(ResourceExhaustedError):
            await world.load("name", "r4b", pinned=True)
        assert world.registry.find("name") is old
        assert world.residency.pins == [old.digest]
        assert world.stored_keys() == {old.record.key}

    asyncio.run(run())


def test_a_replaced_versions_files_stay_until_its_reader_is_done(world):
    async def run():
        old = await world.load("name", "r4")
        acquiring = asyncio.create_task(world.registry.acquire(["name"], [], "tenant"))
        new = await world.load("name", "r4b")
        assert world.stored_keys() == {old.record.key, new.record.key}

        world.residency.may_load.set()
        assert await acquiring == old.digest
        collections = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*collections)
        assert world.stored_keys() == {new.record.key}

    asyncio.run(run())


def test_a_catalog_that_loses_its_rows_while_serving_costs_no_files(world):
    async def run():
        kept = await world.load("kept", "r4")
        await world.load("twin", "r4")
        pinned = await world.load("pinned", "qv")
        for record in world.catalog.records():
            world.catalog.delete(record.name)

        await world.registry.unload("twin")
        with pytest.raises(UnavailableError, match="retry"):
            await world.registry.set_pinned("pinned", True)
        new = await world.load("new", "r4b")
        assert world.stored_keys() == {kept.record.key, pinned.record.key, new.record.key}

    asyncio.run(run())
