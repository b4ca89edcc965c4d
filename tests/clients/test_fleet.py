"""How both clients spread calls over stand-ins for servers, and what they do when one fails."""

import asyncio
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

from lorakeet.clients import AsyncClient, Client
from lorakeet.clients.fleet import addresses, attempts
from lorakeet.clients.fleet.addresses import Addresses, is_dns_name
from lorakeet.clients.fleet.router import Router
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos import inference_pb2_grpc as services
from scripts.backing import free_ports
from tests.support.calls import eventually, refused
from tests.support.commands import certificate
from tests.support.gateway import Gateway

NAMES = [f"adapter-{number}" for number in range(60)]


class Member(services.InferenceServiceServicer, services.AdapterServiceServicer):
    """Answers with its own address. A call in `failing` ends with UNAVAILABLE, which for a stream is midway."""

    def __init__(self, address="127.0.0.1:0", credentials=None):
        self.calls = Counter()
        self.failing = set()
        self.seed = 1  # None, as an older release
        self.was_cancelled = threading.Event()
        self.health = health.HealthServicer()
        self._server = grpc.server(ThreadPoolExecutor(4))
        services.add_InferenceServiceServicer_to_server(self, self._server)
        services.add_AdapterServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        bind = self._server.add_secure_port if credentials else self._server.add_insecure_port
        port = bind(address, credentials) if credentials else bind(address)
        self.address = f"{address.rpartition(':')[0]}:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.stop(None).wait()

    def _note(self, method, context):
        self.calls[method] += 1
        if method in self.failing:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"{method} fails")

    def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse(model=self.address)

    def Detokenize(self, request, context):
        self._note("Detokenize", context)
        if request.adapter == "missing":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such adapter")
        return pb.DetokenizeResponse(text=self.address)

    def Pause(self, request, context):
        self._note("Pause", context)
        return pb.PauseResponse()

    def RollBackAdapter(self, request, context):
        self._note("RollBackAdapter", context)
        return pb.RollBackAdapterResponse()

    def Generate(self, request, context):
        if request.HasField("resume"):
            self._note("resume", context)
        is_new = not request.HasField("resume") or self.seed is None
        yield pb.GenerateResponse(header=pb.ReplyHeader(seed=self.seed), text="a" if is_new else "")
        self._note("Generate", context)
        if request.adapter == "endless":
            context.add_callback(self.was_cancelled.set)
            self.was_cancelled.wait(30)
        yield pb.GenerateResponse(text="b", finish_reason=pb.FINISH_REASON_STOP)


class Blocking:
    """Gives AsyncClient the manners of Client."""

    def __init__(self, servers, **options):
        async def make():
            return AsyncClient(servers, **options)

        self._runner = asyncio.Runner()
        self._client = self._runner.run(make())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.run(self._client.close())
        self._runner.close()

    def __getattr__(self, method):
        return lambda *arguments, **options: self._runner.run(getattr(self._client, method)(*arguments, **options))

    def generate(self, prompt, **options):
        async def step(awaitable):
            return await awaitable

        responses = self._client.generate(prompt, **options)
        try:
            while response := self._runner.run(step(anext(responses, None))):
                yield response
        finally:
            self._runner.run(step(responses.aclose()))


@pytest.fixture
def members():
    with Member() as first, Member() as second, Member() as third:
        yield [first, second, third]


@pytest.fixture(params=[Client, Blocking], ids=["sync", "async"])
def client_class(request):
    return request.param


@pytest.fixture
def client(client_class, members):
    with client_class([member.address for member in members], timeout=30) as client:
        yield client


def homes(client):
    return {name: client.detokenize([], adapter=name) for name in NAMES}


def home_of(client, members, name):
    address = client.detokenize([], adapter=name)
    return next(member for member in members if member.address == address)


def total(members, method):
    return sum(member.calls[method] for member in members)


def test_an_adapter_keeps_its_server_and_a_death_moves_only_that_servers_adapters(client, members):
    before = homes(client)
    assert set(before.values()) == {member.address for member in members}
    assert {name: client.detokenize([], adapter=f"{name}@2") for name in NAMES} == before

    members[0].stop()
    moved = {name for name, home in homes(client).items() if home != before[name]}
    assert moved == {name for name, home in before.items() if home == members[0].address}


def test_a_busy_adapter_spills_to_as_many_servers_as_its_load_needs():
    router = Router(Addresses([f"127.0.0.1:{port}" for port in range(1, 9)]))
    loads = Counter()
    with ExitStack() as calls:
        for count, servers in ((8, 1), (16, 2), (400, 6)):
            while loads.total() < count:
                loads[calls.enter_context(router.choose("sql"))] += 1
            assert len(loads) == servers
    with ExitStack() as calls:
        assert len({calls.enter_context(router.choose("")) for _ in range(8)}) == 8


def test_only_unavailable_is_tried_elsewhere_and_once_on_each(client, members):
    with refused("NOT_FOUND"):
        client.detokenize([], adapter="missing")
    assert total(members, "Detokenize") == 1
    for member in members:
        member.failing.add("Detokenize")
    with refused("UNAVAILABLE", "Detokenize fails"):
        client.detokenize([])
    assert total(members, "Detokenize") == 4


def test_a_rollback_passes_dead_servers_and_is_never_sent_twice(client, members):
    for member in members:
        member.failing.add("RollBackAdapter")
    with refused("UNAVAILABLE"):
        client.roll_back_adapter("sql")
    assert total(members, "RollBackAdapter") == 1

    members[0].stop()
    members[1].stop()
    members[2].failing.clear()
    assert client.roll_back_adapter("sql") == []


def test_a_pause_reaches_every_server_and_reports_one_that_it_missed(client, members):
    members[0].stop()
    with refused("UNAVAILABLE"):
        client.pause()
    assert [member.calls["Pause"] for member in members] == [0, 1, 1]


def test_a_stream_has_one_header_however_many_servers_answer(client, members):
    home_of(client, members, "sql").failing.add("Generate")
    responses = list(client.generate([1], adapter="sql"))
    assert "".join(response.text for response in responses) == "ab"
    assert [response.HasField("header") for response in responses] == [True, False, False]


@pytest.mark.parametrize("first_is_old", [True, False])
def test_a_server_of_an_older_release_ends_a_stream_and_repeats_nothing(client, members, first_is_old, monkeypatch):
    monkeypatch.setattr(attempts, "PATIENCE_SECONDS", 0)
    home = home_of(client, members, "sql")
    home.failing |= {"Generate", "resume"}
    for member in members:
        if (member is home) == first_is_old:
            member.seed = None
    texts = []
    with refused("UNAVAILABLE"):
        texts.extend(response.text for response in client.generate([1], adapter="sql"))
    assert texts == ["a"]


def test_a_stream_that_no_server_advances_gives_up(client, members, monkeypatch):
    monkeypatch.setattr(attempts, "PATIENCE_SECONDS", 2)
    for member in members:
        member.failing |= {"Generate", "resume"}
    with refused("UNAVAILABLE", "resume fails"):
        list(client.generate([1]))
    assert total(members, "resume") > len(members)


def test_leaving_a_stream_cancels_it(client, members):
    home = home_of(client, members, "endless")
    responses = client.generate([1], adapter="endless")
    next(responses)
    eventually(lambda: home.calls["Generate"])
    responses.close()
    assert home.was_cancelled.wait(30)


def test_a_dns_name_stands_for_its_addresses_as_they_change_and_is_the_name_in_their_certificate(
    client_class, monkeypatch, tmp_path
):
    listed = ["127.0.0.1", "127.0.0.2"]

    def resolve(host, *_, **__):
        assert host == "fleet.test"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, 0)) for ip in listed]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(addresses, "REFRESH_SECONDS", 0)
    cert, key = certificate(tmp_path, "fleet", dns_name="fleet.test")
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    (port,) = free_ports(1)
    with ExitStack() as stack:
        members = [stack.enter_context(Member(f"127.0.0.{host}:{port}", credentials)) for host in (1, 2, 3)]
        client = stack.enter_context(client_class(f"fleet.test:{port}", ca_cert=cert))
        assert set(homes(client).values()) == {members[0].address, members[1].address}
        listed[0] = "127.0.0.3"
        eventually(lambda: set(homes(client).values()) == {members[1].address, members[2].address})


def test_what_counts_as_a_dns_name():
    assert all(map(is_dns_name, ["fleet:50051", "dns:///fleet.example:1"]))
    assert not any(map(is_dns_name, ["localhost:1", "10.0.0.1:1", "[::1]:1", "unix:/run/a.sock", "unix:1", "fleet"]))
    with pytest.raises(ValueError, match="empty"):
        Client([])


def test_the_gateway_is_healthy_while_any_server_is(members):
    with Gateway(members[0].address, "--server", members[1].address, "--server", members[2].address) as gateway:
        members[0].stop()
        members[1].health.set("", "NOT_SERVING")
        assert {gateway.ask("/health", method="GET").status for _ in range(10)} == {200}
        members[2].stop()
        assert gateway.ask("/health", method="GET").status == 503
