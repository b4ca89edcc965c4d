"""Bursts, messages of very many entries and stray signals, on one server with two tenants."""

import asyncio
import re
import signal
import time
from collections import Counter

import grpc
import psutil
import pytest

from lorakeet.clients import AsyncClient, Client, ServerError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub
from scripts.server import Process
from tests.support import tiny
from tests.support.calls import GREEDY, eventually, join, refused

FLOOD = "flood-key-0123456789abcdef"
QUIET = "quiet-key-0123456789abcdef"
KEYS = f'[[keys]]\nkey = "{FLOOD}"\ntenant = "flood"\n[[keys]]\nkey = "{QUIET}"\ntenant = "quiet"\n'
TENANT_QUEUE = 2048
WAIT = 250  # seconds


def hang_up_until_serving(server):
    """Sends SIGHUP to the scheduler and its executor again and again, from the moment that the executor exists."""
    scheduler = psutil.Process(server.process.pid)
    eventually(scheduler.children, WAIT)
    processes = [scheduler, *scheduler.children()]

    def is_serving():
        for process in processes:
            process.send_signal(signal.SIGHUP)
        time.sleep(0.1)
        return "Serving" in server.log or server.process.poll() is not None

    eventually(is_serving, WAIT)


@pytest.fixture(scope="module")
def shared(tied, tmp_path_factory):
    keys = tmp_path_factory.mktemp("bursts") / "keys.toml"
    keys.write_text(KEYS)
    flags = "--listen", "127.0.0.1:0", "--api-keys", keys, "--executor-timeout", WAIT
    with Process("serve", "--model", tied, *flags) as server:
        hang_up_until_serving(server)
        server.address = server.wait_for(r"Serving .* on (\S+)\.\n")[1]
        yield server
        assert "Traceback" not in server.log


async def status_of(client, **options):
    try:
        async for _ in client.generate([5], **options):
            pass
    except ServerError as error:
        return error.code.name
    return "OK"


def test_sighup_harms_no_process_while_it_starts_or_serves(shared):
    with Client(shared.address, api_key=QUIET, timeout=WAIT) as client:
        stream = client.generate([5], max_tokens=500, **GREEDY)
        first = next(stream)
        hang_up_until_serving(shared)
        assert len(join([first, *stream]).token_ids) == 500
        assert client.server_info().executor_restarts == 0


def test_sighup_is_harmless_without_keys(server):
    server.process.send_signal(signal.SIGHUP)
    server.wait_for("no API keys to read again")
    with Client(server.address, timeout=WAIT) as client:
        assert join(client.generate([5], max_tokens=1)).token_ids


def test_sighup_is_harmless_to_an_executor_on_its_own(tmp_path):
    with Process("executor", "--scheduler", f"unix:{tmp_path}/absent.sock") as executor:
        executor.wait_for("Dialling")
        executor.process.send_signal(signal.SIGHUP)
        executor.process.terminate()
        assert executor.process.wait(WAIT) == 0


def test_a_call_passes_the_burst_that_was_sent_before_it(shared):
    calls = 1500
    scheduler = psutil.Process(shared.process.pid)

    async def send():
        # The two clients share a connection, so the quiet call is surely behind the whole burst.
        async with (
            AsyncClient(shared.address, api_key=FLOOD, timeout=WAIT) as flood,
            AsyncClient(shared.address, api_key=QUIET, timeout=WAIT) as quiet,
        ):
            await flood.server_info()
            await quiet.server_info()
            scheduler.suspend()
            try:
                burst = asyncio.gather(*(status_of(flood, max_tokens=2, request_id="race") for _ in range(calls)))
                await asyncio.sleep(0.5)
                last = asyncio.create_task(status_of(quiet, max_tokens=1, request_id="race"))
                await asyncio.sleep(0.1)
            finally:
                scheduler.resume()
            return {await last, *await burst}

    def tenants_in_order():
        return re.findall(r"Request 'race' \(tenant '(\w+)'", shared.log)

    assert asyncio.run(send()) == {"OK"}
    eventually(lambda: len(tenants_in_order()) == calls + 1)
    assert tenants_in_order().index("quiet") < 0.8 * calls


def test_each_call_of_a_burst_is_served_or_told_of_the_queue(shared):
    calls = TENANT_QUEUE + 500

    async def send():
        async with AsyncClient(shared.address, api_key=FLOOD, timeout=WAIT) as flood:
            executor = psutil.Process((await flood.server_info()).executors[0].pid)
            executor.suspend()  # So that the queue surely fills.
            try:
                tasks = [asyncio.create_task(status_of(flood, max_tokens=1)) for _ in range(calls)]
                ended = asyncio.as_completed(tasks)
                for _ in range(calls - TENANT_QUEUE):
                    await next(ended)
                with refused("RESOURCE_EXHAUSTED", "--max-tenant-queue"):
                    await flood.tokenize("a")
                with refused("RESOURCE_EXHAUSTED", "--max-tenant-queue"):
                    await flood.detokenize([5])
            finally:
                executor.resume()
            return Counter(await asyncio.gather(*tasks))

    assert asyncio.run(send()) == {"OK": TENANT_QUEUE, "RESOURCE_EXHAUSTED": calls - TENANT_QUEUE}


def delimited(number, payload):
    """Writes a field by hand, since building millions of entries as messages would take long."""
    length = len(payload)
    header = bytearray([number << 3 | 2])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(header) + bytes([length]) + payload


def in_chat(payload):
    return delimited(1, delimited(3, payload))


@pytest.mark.parametrize(
    ("method", "write", "causes"),
    [
        ("Generate", lambda: delimited(3, b"") * 5_000_000, ("blend", "16")),
        ("Generate", lambda: in_chat(delimited(1, b"") * 2_000_000), ("prompt.chat.messages", "32768")),
        ("Tokenize", lambda: in_chat(delimited(1, delimited(2, b"") * 3_000_000)), ("messages.parts", "65536")),
        ("Embed", lambda: in_chat(delimited(1, b"") * 1000) * 2000, ("inputs.chat.messages", "32768")),
        ("Embed", lambda: delimited(1, b"") * 2049, ("inputs", "2048")),
        ("Generate", lambda: delimited(5, delimited(4, b"\5" * 20_000_000)), ("stop_token_ids", "300000")),
        ("Generate", lambda: delimited(4, delimited(9, b"") * 1_000_000), ("logit_bias", "300000")),
        ("Detokenize", lambda: delimited(1, b"\5" * 5_000_000), ("token_ids", "--max-prompt")),
    ],
)
def test_very_many_entries_are_refused_by_name_but_only_after_the_key(shared, method, write, causes):
    data = write()
    with grpc.insecure_channel(shared.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream(f"/lorakeet.v1.InferenceService/{method}")
        with pytest.raises(grpc.RpcError) as without_key:
            list(call(data, timeout=WAIT))
        with pytest.raises(grpc.RpcError) as with_key:
            list(call(data, timeout=WAIT, metadata=[("authorization", f"Bearer {FLOOD}")]))
    assert without_key.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert with_key.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    for cause in causes:
        assert cause in with_key.value.details()


def test_large_honest_calls_are_served(shared):
    with Client(shared.address, api_key=QUIET, timeout=WAIT) as client:
        assert len(client.embed(["the fox"] * 2048)) == 2048
        chat = [{"role": "user", "content": "the fox"}] * 10_000
        token_ids = client.tokenize(chat)
        assert client.detokenize(token_ids).count("the fox") == 10_000

    banned = dict.fromkeys(set(range(tiny.VOCAB)) - {7}, float("-inf"))
    request = pb.GenerateRequest(
        prompt={"text": "a"}, sampling={"logit_bias": banned}, stopping={"stop_token_ids": [7] * 262_144}
    )
    with grpc.insecure_channel(shared.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = InferenceServiceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {QUIET}")])
        assert join(stream).token_ids == [7]
