"""The order of the registry's steps, where a failure or another writer comes between them. No engine runs here."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorakeet.common.errors import NotFoundError, ResourceExhaustedError, UnavailableError
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.blobs.local import DISK_MARGIN
from lorakeet.scheduler.adapters.ledger.interface import LoadOptions
from lorakeet.scheduler.adapters.names import BaseModel
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.references import Reference
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.state_folder import open_state_folder
from lorakeet.scheduler.text.tokenizer import Tokenizers


class RoomyResidency:
    """Has room for everything, and lists the digests that are pinned. A pin is just a digest."""

    def __init__(self):
        self.pins = []
        self.may_load = asyncio.Event()

    async def acquire(self, source, tenant):
        await self.may_load.wait()
        profile, _ = source.load()
        return SimpleNamespace(profile=profile)

    async def offer(self, loaded):
        pass

    def follow_names(self, named_digests):
        pass

    def set_retired(self, digest, is_retired):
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
def keep_versions():
    return 1


@pytest.fixture
def world(tied, reader, plain_adapters, keep_versions, tmp_path):
    with open_state_folder(tmp_path, None) as state:
        residency = RoomyResidency()
        adapter_dirs = AdapterDirs([plain_adapters], allow_hub=False)
        registry = Registry(reader, adapter_dirs, state, residency, BaseModel((), tied), keep_versions)

        async def load(name, source, pinned=False):
            return await registry.load(name, source, LoadOptions(pinned=pinned), may_read=lambda _: True)

        def stored_keys():
            return {path.name for path in (tmp_path / "weights").iterdir()}

        yield SimpleNamespace(
            registry=registry, catalog=state.catalog, residency=residency, load=load, stored_keys=stored_keys
        )


def test_a_pin_does_not_bring_back_a_version_that_was_replaced_elsewhere(world):
    async def run():
        await world.load("name", "r4")
        other = await world.load("other", "r4b")
        replacement = replace(world.catalog.get("other"), name="name")
        world.catalog.replace(replacement, expected=world.catalog.get("name"))

        with pytest.raises(UnavailableError, match="retry"):
            await world.registry.set_pinned(Reference("name"), True)
        assert world.catalog.get("name") == replacement
        assert world.residency.pins == []

        await world.registry.set_pinned(Reference("name"), True)
        assert world.catalog.get("name") == replacement.with_pin(1, True)
        assert world.residency.pins == [other.digest]

    asyncio.run(run())


def test_a_load_over_a_name_that_was_unloaded_elsewhere_succeeds_when_retried(world):
    async def run():
        old = await world.load("name", "r4", pinned=True)
        world.catalog.delete("name")

        with pytest.raises(UnavailableError, match="retry"):
            await world.load("name", "r4b", pinned=True)
        with pytest.raises(NotFoundError):
            world.registry.find(Reference("name"))
        assert world.residency.pins == []
        assert world.stored_keys() == {old.key}  # The catalog may have lost the name by damage.

        version = await world.load("name", "r4b")
        assert [record.versions for record in world.catalog.records()] == [(version.stored,)]

    asyncio.run(run())


def test_a_failed_commit_keeps_the_old_version_with_its_pin_and_drops_the_new_files(world, monkeypatch):
    def fail(record, expected):
        assert record.keys <= world.stored_keys()
        raise ResourceExhaustedError("the disk is full")

    async def run():
        old = await world.load("name", "r4", pinned=True)
        monkeypatch.setattr(world.catalog, "replace", fail)
        with pytest.raises(ResourceExhaustedError):
            await world.load("name", "r4b", pinned=True)
        assert world.registry.find(Reference("name")) is old
        assert world.residency.pins == [old.digest]
        assert world.stored_keys() == {old.key}

    asyncio.run(run())


def test_a_replaced_versions_files_stay_until_its_reader_is_done(world):
    async def run():
        old = await world.load("name", "r4")
        acquiring = asyncio.create_task(world.registry.acquire([Reference("name")], [], "tenant"))
        new = await world.load("name", "r4b")
        assert world.stored_keys() == {old.key, new.key}

        world.residency.may_load.set()
        lease, versions = await acquiring
        assert (lease.profile.digests, versions) == ((old.digest,), (old,))
        collections = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*collections)
        assert world.stored_keys() == {new.key}

    asyncio.run(run())


def test_a_catalog_that_loses_its_rows_while_serving_costs_no_files(world):
    async def run():
        kept = await world.load("kept", "r4")
        await world.load("twin", "r4")
        pinned = await world.load("pinned", "qv")
        for record in world.catalog.records():
            world.catalog.delete(record.name)

        await world.registry.unload(Reference("twin"))
        with pytest.raises(UnavailableError, match="retry"):
            await world.registry.set_pinned(Reference("pinned"), True)
        new = await world.load("new", "r4b")
        assert world.stored_keys() == {kept.key, pinned.key, new.key}

    asyncio.run(run())


@pytest.mark.parametrize("keep_versions", [5])
def test_old_versions_give_way_to_a_full_disk_only_if_that_is_enough(world, monkeypatch):
    async def run():
        for source in ("qv", "r4", "r4b"):
            await world.load("name", source)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=DISK_MARGIN))
        for size, kept in ((1 << 30, 3), (1, 2)):
            async with world.registry.upload_folder("other", size):
                assert len(world.stored_keys()) == len(world.catalog.get("name").versions) == kept

    asyncio.run(run())
