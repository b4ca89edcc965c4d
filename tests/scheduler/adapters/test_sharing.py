"""How tenants share host memory and the threads that read adapters. The registry and the staging are real."""

import asyncio
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from lorakeet.link.shared_memory import SharedMemory, footprint
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.ledger.interface import LoadOptions
from lorakeet.scheduler.adapters.names import BaseModel
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.references import Reference
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.server import ServerResidency
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.adapters.state_folder import open_state_folder
from lorakeet.scheduler.text.tokenizer import Tokenizers
from lorakeet.scheduler.workers.turns import current_tenant
from tests.support import tiny

SOURCES = [f"v{number}" for number in range(6)]
PATIENCE = 60  # seconds


@pytest.fixture(scope="module")
def sources(tied, tmp_path_factory):
    """Different adapters of one size."""
    root = tmp_path_factory.mktemp("sources")
    for seed, name in enumerate(SOURCES):
        tiny.save_adapter(tied, root / name, seed=seed, r=4)
    return root


@pytest.fixture
def world(tied, sources, tmp_path):
    """Host memory has room for three adapters."""
    spec = ModelSpec.from_pretrained(tied)
    reader = AdapterReader(spec, plan_shards(spec.architecture), "float32", Tokenizers(spec))
    _, packed = reader.pack(reader.parse(find_files(sources / "v0")))
    reader.pack = mock.Mock(wraps=reader.pack)
    staging = Staging(SharedMemory(), 3 * footprint(packed.tensors))

    with open_state_folder(tmp_path, None) as state:
        residency = ServerResidency(staging, pools=mock.Mock())
        adapter_dirs = AdapterDirs([sources], allow_hub=False)
        registry = Registry(reader, adapter_dirs, state, residency, BaseModel((), tied))

        async def load(name, source, tenant=""):
            current_tenant.set(tenant)
            return await registry.load(name, source, LoadOptions(), may_read=lambda _: True)

        async def use(*names, weights=(), tenant=""):
            current_tenant.set(tenant)
            lease, _ = await registry.acquire([*map(Reference, names)], weights, tenant)
            lease.release()
            return lease.adapter.digest

        yield SimpleNamespace(registry=registry, reader=reader, staging=staging, load=load, use=use)


def test_replaced_versions_leave_before_a_named_adapter_and_each_is_packed_once(world):
    async def run():
        await world.load("neighbour", "v0")
        neighbour = await world.use("neighbour")
        for source in SOURCES[1:]:
            await world.load("changing", source)
            await world.use("changing")
            assert neighbour in world.staging
        assert world.reader.pack.call_count == len(SOURCES)

    asyncio.run(run())


def test_an_unloaded_adapter_and_its_blends_leave_first(world):
    async def run():
        oldest = await world.use("v0")
        await world.load("gone", "v1")
        blend = await world.use("gone", weights=[0.5])
        gone = await world.use("gone")
        await world.registry.unload(Reference("gone"))
        await world.use("v2")
        await world.use("v3")
        assert [digest in world.staging for digest in (oldest, blend, gone)] == [True, False, False]

    asyncio.run(run())


def test_a_version_stays_while_it_has_a_request_or_another_name(world):
    async def run():
        idle = await world.use("v0")
        await world.load("running", "v1")
        lease, _ = await world.registry.acquire([Reference("running")], [], "")
        await world.load("twin", "v2")
        await world.load("other twin", "v2")
        twin = await world.use("twin")
        for name in ("running", "twin"):
            await world.registry.unload(Reference(name))
        await world.use("v3")
        assert [digest in world.staging for digest in (idle, lease.adapter.digest, twin)] == [False, True, True]

    asyncio.run(run())


def test_adapters_that_are_only_loaded_cost_no_used_one_its_room(world):
    async def run():
        used = await world.use("v0")
        for source in SOURCES[1:5]:
            await world.load(f"copy of {source}", source)
        await world.use("v5")
        assert used in world.staging
        assert world.staging.tier.used == world.staging.tier.capacity

    asyncio.run(run())


@pytest.mark.parametrize("gives_up", [False, True])
@pytest.mark.parametrize("action", ["load", "use"])
def test_one_tenants_slow_adapters_hold_up_nobody_else(world, sources, action, gives_up):
    parse = world.reader.parse
    quick_weights = (sources / "v0/adapter_model.safetensors").read_bytes()
    has_begun = threading.Event()
    may_end = threading.Event()

    def parse_slowly(files, **options):
        if files["adapter_model.safetensors"].read_bytes() != quick_weights:
            has_begun.set()
            may_end.wait()
        return parse(files, **options)

    def start(source, tenant):
        if action == "load":
            return asyncio.create_task(world.load(f"copy of {source}", source, tenant))
        return asyncio.create_task(world.use(source, tenant=tenant))

    async def run():
        backlog = []
        try:
            for source in SOURCES[1:]:
                backlog.append(start(source, "busy"))
                assert await asyncio.to_thread(has_begun.wait, PATIENCE)
                await asyncio.sleep(0.02)
                if gives_up:
                    backlog[-1].cancel()
            assert await asyncio.wait_for(start("v0", "other"), PATIENCE)
        finally:
            may_end.set()
        await asyncio.wait(backlog)
        assert all(task.cancelled() if gives_up else task.result() for task in backlog)

    world.reader.parse = parse_slowly
    asyncio.run(run())
