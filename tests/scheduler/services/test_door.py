"""The door, in front of a service that does as each test says."""

import asyncio
import random
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import grpc
import pytest

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.services import lobby, rush
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.door import Door
from lorakeet.scheduler.services.listening import PublicServer
from lorakeet.scheduler.services.lobby import Lobby
from lorakeet.scheduler.services.rush import Rush
from lorakeet.scheduler.workers.turns import current_tenant

KEY = "acme-key-0123456789abcdef"
MAX_MESSAGE = 1000  # bytes
WAIT = 60  # seconds
METHODS = {method.name: method for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods}


@pytest.fixture
def keys(tmp_path):
    file = tmp_path / "keys.toml"
    file.write_text(f'[[keys]]\nkey = "{KEY}"\ntenant = "acme"\n')
    return file


class Holds:
    def __init__(self):
        self.count = 0
        self.is_on = False

    @contextmanager
    def __call__(self):
        self.count += 1
        self.is_on = True
        yield
        self.is_on = False


@asynccontextmanager
async def serving(answer, keys=None):
    """Every method runs `answer`. Yields a function that makes a call, and returns its status and details."""
    config = SchedulerConfig(model="", state_dir=None, listen="127.0.0.1:0", max_message=MAX_MESSAGE)
    public = PublicServer(config)
    door = Door(Access(keys), config, Lobby(Rush(Holds(), public.round_trip)), Stats())
    service = SimpleNamespace(**dict.fromkeys(METHODS, answer))
    descriptors = pb.DESCRIPTOR.services_by_name.values()
    public.server.add_generic_rpc_handlers([door.handler_for(service, descriptor) for descriptor in descriptors])
    await public.start()

    async def call(name, messages=(b"",), key=KEY):
        method = channel.stream_stream(f"/{METHODS[name].containing_service.full_name}/{name}")
        made = method(iter(messages), metadata=[("authorization", f"Bearer {key}")], timeout=WAIT)
        try:
            async for _ in made:
                pass
        except grpc.aio.AioRpcError as error:
            return error.code().name, error.details()
        return "OK", ""

    async with grpc.aio.insecure_channel(public.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield call
    await public.server.stop(None)


async def read_and_answer(request, _):
    if hasattr(request, "__aiter__"):
        await anext(request)
    return pb.UnloadAdapterResponse()


def test_the_key_is_checked_before_a_message_is_parsed_or_even_sent(keys):
    async def scenario():
        async with serving(read_and_answer, keys) as call:
            for name in METHODS:
                assert (await call(name, [], key="wrong"))[0] == "UNAUTHENTICATED"
                status, details = await call(name, [b"\xff"])
                assert status == "INVALID_ARGUMENT"
                assert f"not a valid {name}Request" in details
            assert await call("Tokenize", []) == ("INVALID_ARGUMENT", "the call has no message")

    asyncio.run(scenario())


def test_a_message_past_the_size_limit_is_refused_quietly(caplog):
    async def scenario():
        async with serving(read_and_answer) as call:
            return [await call(name, [bytes(MAX_MESSAGE + 1)]) for name in ("Generate", "Tokenize") * 20]

    assert {status for status, _ in asyncio.run(scenario())} == {"RESOURCE_EXHAUSTED"}
    assert "Traceback" not in caplog.text


def test_every_method_runs_as_its_tenant(keys):
    tenants = []

    async def note_tenant(request, context):
        tenants.append(current_tenant.get())
        return await read_and_answer(request, context)

    async def scenario():
        async with serving(note_tenant, keys) as call:
            for name in METHODS:
                assert await call(name) == ("OK", "")
        async with serving(note_tenant) as call:
            await call("Generate", [pb.GenerateRequest(tenant="named", adapter="a").SerializeToString()])
            await call("Embed", [pb.EmbedRequest(blend=[{"name": "a"}, {"name": "b"}]).SerializeToString()])
            await call("Tokenize", [pb.TokenizeRequest(adapter="a").SerializeToString()])
            await call("ListAdapters")

    asyncio.run(scenario())
    assert tenants == ["acme"] * len(METHODS) + ["named", "a+b", "a", ""]


class PanicException(BaseException):
    """Like pyo3's, it is not an Exception."""


@pytest.mark.parametrize(
    "failure",
    [
        PanicException("index out of bounds"),
        BaseExceptionGroup("several", [PanicException()]),
        asyncio.CancelledError(),
        SystemExit(1),
        MemoryError(),
        KeyError("x" * 100_000),
    ],
    ids=lambda failure: type(failure).__name__,
)
def test_any_failure_ends_its_call_with_a_status(failure):
    async def fail(*_):
        raise failure

    async def scenario():
        async with serving(fail) as call:
            return [await call(name) for name in ("Generate", "Embed", "UploadAdapter")]

    for status, details in asyncio.run(scenario()):
        assert status == "INTERNAL"
        assert type(failure).__name__ in details


def test_a_tenant_that_fills_the_lobby_is_refused_and_another_is_not(monkeypatch):
    monkeypatch.setattr(lobby, "MAX_WAITING", 5)

    async def scenario():
        waiting_room = Lobby(Rush(Holds(), round_trip=None))

        async def enter(tenant):
            current_tenant.set(tenant)
            await waiting_room.wait_for_turn()

        tenants = ["flood"] * (lobby.CALLS_PER_ROUND + 6) + ["quiet"]
        return await asyncio.gather(*map(enter, tenants), return_exceptions=True)

    *served, refused, quiet = asyncio.run(scenario())
    assert set(served) == {None}
    assert isinstance(refused, ResourceExhaustedError)
    assert quiet is None


def test_work_is_held_until_no_more_calls_come(monkeypatch):
    monkeypatch.setattr(rush, "LONGEST_HOLD", WAIT)
    monkeypatch.setattr(rush, "MAX_CREDIT", 10 * WAIT)
    holds = Holds()
    held_at_arrival = []

    async def scenario():
        async def round_trip():
            if len(held_at_arrival) < rush.CALLS_IN_A_RUSH + 12:
                held_at_arrival.append(holds.is_on)
                watcher.note_arrival()

        watcher = Rush(holds, round_trip)
        for _ in range(rush.CALLS_BETWEEN_LOOKS):
            watcher.note_arrival()
        await watcher.wait_out_hold()

    asyncio.run(scenario())
    assert held_at_arrival == [False] * rush.CALLS_IN_A_RUSH + [True] * 12
    assert (holds.count, holds.is_on) == (1, False)


def test_calls_that_come_in_short_series_hold_no_work():
    holds = Holds()
    queued = []

    async def scenario():
        async def round_trip():
            if queued:
                queued.pop()
                watcher.note_arrival()

        watcher = Rush(holds, round_trip)
        for _ in range(20):
            queued.extend(["call"] * (rush.CALLS_IN_A_RUSH - 1))
            while queued:
                await round_trip()
                await watcher.wait_out_hold()

    asyncio.run(scenario())
    assert holds.count == 0


def test_calls_that_come_at_random_to_a_busy_loop_hold_no_work():
    """A loop that streams at its limit takes 10 ms for a round trip, so this is 40 calls a second for 20 seconds."""
    holds = Holds()
    generator = random.Random(0)
    arrivals = [generator.random() < 0.4 for _ in range(2000)]

    async def scenario():
        async def round_trip():
            if arrivals and arrivals.pop():
                watcher.note_arrival()

        watcher = Rush(holds, round_trip)
        while arrivals:
            await round_trip()
            await watcher.wait_out_hold()

    asyncio.run(scenario())
    assert holds.count == 0


def test_a_flood_without_an_end_cannot_hold_work_for_ever(monkeypatch):
    monkeypatch.setattr(rush, "MAX_CREDIT", 1.5 * rush.LONGEST_HOLD)
    monkeypatch.setattr(rush, "CREDIT_PER_SECOND", 0)
    holds = Holds()

    async def scenario():
        async def round_trip():
            watcher.note_arrival()

        watcher = Rush(holds, round_trip)
        for _ in range(10 * rush.CALLS_BETWEEN_LOOKS):
            watcher.note_arrival()
            await watcher.wait_out_hold()

    asyncio.run(scenario())
    assert (holds.count, holds.is_on) == (1, False)
