"""Two real servers that share a real PostgreSQL and a real S3 server."""

import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lorakeet.clients import Client, ServerError
from lorakeet.clients.fleet.addresses import Addresses
from lorakeet.clients.fleet.router import Router
from lorakeet.protos import inference_pb2 as pb
from scripts.backing import PASSWORD, S3_KEYS, query
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import GREEDY, ask, assert_matches, eventually, join, refused
from tests.support.commands import failure, run
from tests.support.relay import Link, assert_same_answer, resumed

PROMPT = tiny.prompt(20)


@pytest.fixture(scope="module")
def fleet(tied, plain_adapters, postgres, s3):
    with ExitStack() as stack:
        link = stack.enter_context(Link(s3.port))
        url = postgres.new_registry()
        variables = s3.variables(link.port) | {"LORAKEET_REGISTRY": url, "LORAKEET_ADAPTER_STORE": s3.new_store()}
        flags = "--adapter-dir", plain_adapters, "--metrics-listen", "127.0.0.1:0"

        def start(*more_flags):
            return stack.enter_context(Server(tied, *flags, *more_flags, env=os.environ | variables))

        servers = [start("--metrics-adapter-names"), start()]
        here, there = (stack.enter_context(Client(server.address, timeout=60)) for server in servers)
        yield SimpleNamespace(
            servers=servers, here=here, there=there, start=start, url=url, variables=variables, store_link=link
        )
        for server in servers:
            for secret in ("Traceback", PASSWORD, S3_KEYS["secret_access_key"]):
                assert secret not in server.log


def version_of(client, adapter, **options):
    """Returns the number that answers, or the status of a refusal."""
    try:
        return client.complete([5], adapter=adapter, max_tokens=1, **options).adapter_versions[0]
    except ServerError as error:
        return error.code.name


def pinned(client):
    return [adapter.name for adapter in client.list_adapters() if adapter.pinned]


def test_an_upload_is_found_at_once_by_a_server_that_has_not_heard_of_it(fleet, tied, plain_adapters):
    assert version_of(fleet.there, "new") == "NOT_FOUND"
    for number, source in enumerate(["r4", "r17"], 1):
        fleet.here.upload_adapter("new", plain_adapters / source)
        answer = fleet.there.complete(PROMPT, adapter=f"new@{number}", max_tokens=3, logprobs=2, **GREEDY)
        assert_matches(answer, PROMPT, tiny.load_peft(tied, plain_adapters / source))
    fleet.here.load_adapter("listed", "qv")
    assert "listed" in [adapter.name for adapter in fleet.there.list_adapters()]


def test_every_change_reaches_a_server_that_is_using_the_name(fleet):
    here, there = fleet.here, fleet.there
    assert version_of(there, "qv") == 0
    for change, expected in [
        (lambda: here.load_adapter("qv", "r4"), 1),
        (lambda: here.load_adapter("qv", "r4b"), 2),
        (lambda: here.roll_back_adapter("qv"), 1),
        (lambda: here.split_adapter("qv", {1: 0, 2: 1}), 2),
        (lambda: here.promote_version("qv", 1), 1),
        (lambda: here.unload_adapter("qv"), 0),
    ]:
        change()
        eventually(lambda expected=expected: version_of(there, "qv") == expected)


def test_a_pin_holds_on_every_server(fleet):
    fleet.here.load_adapter("pinned", "r4", pinned=True)
    eventually(lambda: pinned(fleet.there) == ["pinned"])
    fleet.there.pin_adapter("pinned", pinned=False)
    eventually(lambda: pinned(fleet.here) == [])


def test_uploads_at_once_each_make_a_version(fleet, plain_adapters):
    def upload(index):
        client = (fleet.here, fleet.there)[index % 2]
        return client.upload_adapter("raced", plain_adapters / "r4", hold=True, note=str(index)).version

    with ThreadPoolExecutor(12) as threads:
        numbers = list(threads.map(upload, range(12)))
    assert sorted(numbers) == list(range(1, 13))
    assert [numbers[int(version.note)] for version in fleet.here.list_versions("raced")] == sorted(numbers)


def test_without_the_database_servers_serve_what_they_hold_and_then_catch_up(fleet, postgres):
    here, there = fleet.here, fleet.there
    here.load_adapter("held", "r4")
    here.load_adapter("unheard", "r4")
    assert version_of(there, "held") == 1
    postgres.crash()
    try:
        assert [version_of(there, name) for name in ("held", "held@1", "r17", "unheard")] == [1, 1, 0, "UNAVAILABLE"]
        unheard_version = pb.ReplyHeader(seed=1, adapter_digests=["0" * 64], adapter_versions=[2])
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):  # The client then tries another server.
            resumed(fleet.servers[1], PROMPT, {"adapter": "held"}, unheard_version, [])
        assert "held" in [adapter.name for adapter in there.list_adapters()]
        for change in (
            lambda: here.load_adapter("held", "r4b"),
            lambda: there.unload_adapter("held"),
            lambda: there.promote_version("held", 2),  # Another server may have stored that version.
        ):
            with refused("UNAVAILABLE", "database"):
                change()
    finally:
        postgres.start()
    eventually(lambda: version_of(there, "unheard") == 1)
    assert here.load_adapter("held", "r4b").version == 2
    eventually(lambda: version_of(there, "held") == 2)


def test_without_the_store_only_files_that_a_server_lacks_are_unavailable(fleet, tied, tmp_path):
    here, there = fleet.here, fleet.there
    folder = tmp_path / "adapter"
    tiny.save_adapter(tied, folder, seed=77)
    here.upload_adapter("far", folder)
    fleet.store_link.cut()
    try:
        assert [version_of(client, "far") for client in (here, there)] == [1, "UNAVAILABLE"]
        with refused("UNAVAILABLE", "adapter store"):
            here.upload_adapter("far", folder)
    finally:
        fleet.store_link.mend()
    assert version_of(there, "far") == 1
    assert len(there.list_versions("far")) == 1


def test_streams_outlive_a_killed_server_on_the_version_that_they_began_with(fleet):
    victim = fleet.start()
    addresses = [victim.address, fleet.servers[1].address]
    options = {"max_tokens": 1500, "ignore_eos": True, "repetition_penalty": 1.2}

    def lives_on_victim(name):
        with Router(Addresses(addresses)).choose(name) as home:
            return home.target == victim.address

    names = list(filter(lives_on_victim, (f"stream-{number}" for number in range(100))))[:3]
    for name in names:
        fleet.here.load_adapter(name, "r4")

    with Client(addresses, timeout=200) as client, Client(victim.address) as direct:
        streams = [client.generate(PROMPT, adapter=name, **options) for name in names]
        with ThreadPoolExecutor(len(streams)) as threads:
            firsts = list(threads.map(next, streams))
        direct.pause()
        assert direct.server_info().running_requests
        for name in names:
            fleet.here.load_adapter(name, "r17")
        victim.process.kill()
        answers = [join([first, *stream]) for first, stream in zip(firsts, streams, strict=True)]

    def undisturbed(name, answer):
        return ask(fleet.servers[0], PROMPT, adapter=f"{name}@1", seed=answer.header.seed, **options)

    with ThreadPoolExecutor(len(names)) as threads:
        for answer, expected in zip(answers, threads.map(undisturbed, names, answers), strict=True):
            assert_same_answer(answer, expected)


def test_another_base_model_of_the_same_shape_is_refused(fleet, tmp_path, monkeypatch):
    other = tiny.save_model(tmp_path / "model", attention_bias=True)  # Its seed then gives other weights.
    for name, value in fleet.variables.items():
        monkeypatch.setenv(name, value)
    assert "differs in weights" in failure("scheduler", "--model", other, "--listen", "127.0.0.1:0")


def test_the_gauges_that_kubernetes_routes_by(fleet):
    def gauges(server):
        url = server.wait_for(r"Metrics are at (\S+)\.\n")[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        return {family.name: family.samples for family in families if family.name.startswith("vllm:")}

    fleet.here.load_adapter("with,comma", "r4")
    assert [version_of(fleet.here, name) for name in ("r4b", "with,comma")] == [0, 1]
    with_names, without_names = map(gauges, fleet.servers)
    (adapters,) = with_names.pop("vllm:lora_requests_info")
    resident = adapters.labels["running_lora_adapters"].split(",")
    assert "r4b" in resident
    assert "with" not in resident
    assert int(adapters.labels["max_lora"]) > len(resident)
    assert {name: sample.value for name, (sample,) in without_names.items()} == {
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:kv_cache_usage_perc": 0,
        "vllm:cache_config_info": 1,
    }


def test_a_backup_is_a_state_folder_and_restores_whole(fleet, postgres, tied, plain_adapters, tmp_path):
    def registry(*arguments, **variables):
        return run("registry", *arguments, env=fleet.variables | variables)

    fleet.here.load_adapter("saved", "r4", pinned=True)
    fleet.here.load_adapter("saved", "r17", hold=True, note="a canary")
    versions = fleet.here.split_adapter("saved", {1: 3, 2: 1})
    backup = tmp_path / "backup"
    assert registry("backup", backup).exit_code == 0
    assert "not empty" in registry("backup", backup).output

    new = {"LORAKEET_REGISTRY": postgres.new_registry(), "LORAKEET_ADAPTER_STORE": str(tmp_path / "store")}
    assert "holds no registry" in registry("backup", tmp_path / "other", **new).output
    assert registry("restore", backup, **new).exit_code == registry("import", backup, **new).exit_code == 0
    for rows in ("record FROM lorakeet_names WHERE record IS NOT NULL ORDER BY name", "base FROM lorakeet_registry"):
        assert query(new["LORAKEET_REGISTRY"], f"SELECT {rows}") == query(fleet.url, f"SELECT {rows}")

    oracle = tiny.load_peft(tied, plain_adapters / "r17")
    for flags, variables in [(("--state-dir", backup), {}), ((), new)]:
        with Server(tied, *flags, env=os.environ | variables) as server, Client(server.address) as client:
            assert (client.list_versions("saved"), pinned(client)) == (versions, ["saved"])
            assert_matches(client.complete(PROMPT, adapter="saved@2", max_tokens=2, logprobs=2), PROMPT, oracle)

    fleet.here.promote_version("saved", 2)
    assert "nothing was copied" in registry("restore", backup).output
    fleet.here.unload_adapter("saved")
