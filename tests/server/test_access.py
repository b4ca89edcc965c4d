"""TLS, API keys, limits, metrics and logs, on one guarded server."""

import asyncio
import hashlib
import signal
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lorakeet.clients import AsyncClient, Client
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import GREEDY, eventually, join, refused
from tests.support.commands import certificate, failure, run

ADMIN, ACME, GUEST = (f"{name}-key-0123456789abcdef" for name in ("admin", "acme", "guest"))
KEYS = f"""
[[keys]]
key = "{ADMIN}"
tenant = "ops"
manage = true

[[keys]]
sha256 = "{hashlib.sha256(ACME.encode()).hexdigest()}"
tenant = "acme"
weight = 3
adapters = ["r4*", "acme-*"]
manage = true

[[keys]]
key = "{GUEST}"
tenant = "guest"
adapters = ["qv"]
"""
LIMITS = "--max-queue", 5, "--max-tenant-queue", 3, "--max-prompt", 100, "--max-stops", 1, "--max-message", "1MiB"


@pytest.fixture(scope="module")
def guarded(tied, plain_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    keys = folder / "keys.toml"
    keys.write_text(KEYS)
    cert, key = certificate(folder, "server")
    client_cert, client_key = certificate(folder, "client")
    flags = "--api-keys", keys, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", client_cert
    with Server(tied, "--adapter-dir", plain_adapters, "--metrics-listen", "127.0.0.1:0", *flags, *LIMITS) as server:
        server.files = {"ca_cert": cert, "client_cert": client_cert, "client_key": client_key}
        server.keys = keys
        server.client = lambda api_key: Client(server.address, api_key=api_key, timeout=60, **server.files)
        yield server
        assert not any(secret in server.log for secret in (ADMIN, ACME, GUEST, "Traceback"))


def test_a_call_needs_a_certificate_and_a_key(guarded):
    for options in ({}, {"ca_cert": guarded.files["ca_cert"]}):
        with Client(guarded.address, api_key=ADMIN, **options) as client, refused("UNAVAILABLE"):
            client.server_info()
    calls = [
        lambda client: client.server_info(),
        lambda client: client.list_adapters(),
        lambda client: join(client.generate([5])),
        lambda client: client.embed([[5]]),
        lambda client: client.tokenize("a"),
        lambda client: client.detokenize([5]),
        lambda client: client.pin_adapter("r4"),
        lambda client: client.unload_adapter("r4"),
        lambda client: client.load_adapter("x", "r4"),
    ]
    for key in (None, "wrong"):
        client = guarded.client(key)
        for call in calls:
            with refused("UNAUTHENTICATED", "API key"):
                call(client)


def test_a_key_sees_uses_and_manages_only_its_adapters(guarded, plain_adapters):
    acme = guarded.client(ACME)
    guest = guarded.client(GUEST)
    assert [adapter.name for adapter in acme.list_adapters()] == ["r4", "r4b"]
    assert join(guest.generate([5], adapter="qv", max_tokens=1)).token_ids
    assert acme.load_adapter("acme-copy", "r4").digest == acme.upload_adapter("acme-sent", plain_adapters / "r4").digest
    for denied in (
        lambda: join(guest.generate([5], adapter="r4")),
        lambda: join(guest.generate([5], adapter="no-such-adapter")),
        lambda: join(guest.generate([5], blend={"qv": 1, "r4": 1})),
        lambda: guest.tokenize("a", adapter="r4"),
        lambda: guest.embed([[5]], adapter="r4"),
        lambda: guest.unload_adapter("qv"),
        lambda: guest.upload_adapter("qv", plain_adapters / "r4"),
        lambda: acme.pin_adapter("qv"),
        lambda: acme.load_adapter("acme-stolen", "r17"),
        lambda: acme.load_adapter("acme-stolen", "r4/../r17"),
    ):
        with refused("PERMISSION_DENIED", "API key"):
            denied()


def test_tenants_share_no_prefixes_and_cannot_pose_as_each_other(guarded):
    answers = [
        join(guarded.client(key).generate(tiny.prompt(40), tenant="acme", max_tokens=1)) for key in (ACME, GUEST, ACME)
    ]
    assert [answer.usage.cached_prompt_tokens for answer in answers] == [0, 0, 32]


def test_limits(guarded):
    acme = guarded.client(ACME)
    guest = guarded.client(GUEST)
    with refused("RESOURCE_EXHAUSTED", "--max-tenant-queue"):
        acme.embed([[5]] * 4)
    with refused("INVALID_ARGUMENT", "--max-prompt"):
        acme.tokenize("a" * 101)
    with refused("INVALID_ARGUMENT", "--max-stops"):
        join(acme.generate([5], stop=["a", "b"]))
    with refused("RESOURCE_EXHAUSTED"):
        acme.tokenize("a" * 2**20)
    streams = [acme.generate([5], logprobs=256, **GREEDY) for _ in range(3)]
    for stream in streams:
        next(stream)
    with refused("RESOURCE_EXHAUSTED", "--max-queue"):
        guest.embed([[5]] * 3)
    assert len(guest.embed([[5]] * 2)) == 2
    acme.close()  # It ends the streams, for which the server would otherwise wait when it stops.


def test_metrics_status_and_logs(guarded):
    request_id = "line\nbreak\x1b[31m"
    join(
        guarded.client(ADMIN).generate("a secret prompt", max_tokens=7, adapter="r17", request_id=request_id, **GREEDY)
    )
    guarded.wait_for(r"Request 'line\\nbreak\\x1b\[31m' \(tenant 'ops', adapter 'r17'\) ended OK")
    assert "secret prompt" not in guarded.log
    address = guarded.wait_for(r"Metrics are at (\S+)\.\n")[1]
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    samples = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            samples[sample.name, *sample.labels.values()] = sample.value
    assert samples["lorakeet_generated_tokens_total", "ops"] == 7
    assert min(samples["lorakeet_adapter_loads_total",], samples["lorakeet_time_to_first_token_seconds_count",]) >= 1
    assert samples["lorakeet_replicas",] == 1
    files = [f"--{name.replace('_', '-')}={file}" for name, file in guarded.files.items()]
    done = run("status", "--server", guarded.address, *files, env={"LORAKEET_API_KEY": ADMIN})
    assert "Restarts: 0" in done.output


def test_sighup_reads_the_keys_again(guarded):
    guarded.keys.write_text(KEYS.replace(GUEST, GUEST[::-1]))
    guarded.process.send_signal(signal.SIGHUP)
    guarded.wait_for("read again")
    with refused("UNAUTHENTICATED"):
        guarded.client(GUEST).server_info()
    assert guarded.client(GUEST[::-1]).server_info().model


def test_listening_beyond_loopback_needs_a_choice(tied):
    assert "--allow-unauthenticated" in failure("serve", "--model", tied, "--listen", "0.0.0.0:0")


def test_a_thousand_open_streams_complete(server):
    async def all_of_them():
        async with AsyncClient(server.address, timeout=200) as client:

            async def one(index):
                return join([response async for response in client.generate([5 + index % 200], max_tokens=8, **GREEDY)])

            return await asyncio.gather(*map(one, range(1000)))

    answers = asyncio.run(all_of_them())
    assert all(
        len(answer.token_ids) == 8 and answer.token_ids == answers[at % 200].token_ids
        for at, answer in enumerate(answers)
    )
    with Client(server.address) as client:
        eventually(lambda: not client.server_info().replicas[0].kv_pages_in_use)
