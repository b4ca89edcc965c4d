"""Streams across the loss of executors, and the ends of the processes."""

import os
import signal
import time
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lorakeet.clients import Client
from lorakeet.clients.messages import generate_request
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub
from scripts.server import Process, Server
from tests.support import tiny
from tests.support.calls import GREEDY, ask, eventually, join, refused
from tests.support.commands import is_gone

LONG = {"max_tokens": 1500, "ignore_eos": True, "adapter": "r4"}
KINDS = [
    LONG | {"temperature": 0},
    LONG | {"seed": 7, "frequency_penalty": 0.1, "logprobs": 1, "prompt_logprobs": True},
]
SMALL_WINDOW = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
# An executor in which one prompt is fatal, and another gives NaN.
SABOTAGE = """
import os, sys
if "lorakeet.executor" in sys.orig_argv:
    from lorakeet.executor.step.sampler import Sampler
    adjust = Sampler.adjust
    def sabotaged(sampler, logits, rows, positions):
        for index, (row, position) in enumerate(zip(rows, positions)):
            beginning = sampler._histories[row, :2].tolist()
            if beginning == [66, 6] and position > 4:
                os.abort()
            if beginning == [66, 7]:
                logits[index] = float("nan")
        adjust(sampler, logits, rows, positions)
    Sampler.adjust = sabotaged
"""


def is_serving(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    return status == health_pb2.HealthCheckResponse.SERVING


def started(client, prompt, **options):
    stream = client.generate(prompt, **options)
    first = next(stream)
    return lambda: join([first, *stream])


def essence(answer):
    return answer.token_ids, answer.text, answer.logprobs, answer.prompt_logprobs


def test_streams_cross_a_kill_a_freeze_and_a_poisoned_request(tied, plain_adapters, server, tmp_path):
    expected = [essence(ask(server, tiny.prompt(9), **kind)) for kind in KINDS]
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    flags, env = ("--adapter-dir", plain_adapters, "--executor-timeout", 3), os.environ | {"PYTHONPATH": str(tmp_path)}
    with Server(tied, *flags, env=env) as own, Client(own.address) as client:
        for harm in (signal.SIGKILL, signal.SIGSTOP):
            pid, streams = client.server_info().executors[0].pid, [started(client, tiny.prompt(9), **k) for k in KINDS]
            os.kill(pid, harm)
            assert [essence(finish()) for finish in streams] == expected
            assert is_gone(pid)
        assert client.server_info().executor_restarts == 2

        streams = [started(client, tiny.prompt(9), **kind) for kind in KINDS]
        with refused("INTERNAL", "NaN"):
            ask(own, [66, 7], max_tokens=5)
        with refused("INTERNAL", "crashing executors"):
            ask(own, [66, 6], max_tokens=9, **GREEDY)
        assert [essence(finish()) for finish in streams] == expected
        assert "Another starts in 2.00 s" in own.log

        eventually(lambda: client.server_info().executors, 60)
        children = psutil.Process(own.process.pid).children()
        children[0].suspend()
        own.process.kill()
        eventually(lambda: all(is_gone(child.pid) for child in children), seconds=5)
        assert not list(Path("/dev/shm").glob("*lorakeet*"))


def test_apart_an_executor_reconnects_and_calls_wait_only_so_long(tied, plain_adapters, server, tmp_path):
    link, expected = f"unix:{tmp_path}/link", ask(server, [5], **KINDS[0]).token_ids
    flags = "scheduler", "--model", tied, "--adapter-dir", plain_adapters, "--listen", "127.0.0.1:0"
    with Process("executor", "--scheduler", link) as executor:
        with Process(*flags, "--executor-listen", link) as first:
            first.wait_for("Serving ")
            first.process.kill()
        with Process(*flags, "--executor-listen", link, "--executor-wait", 1) as second:
            second.address = second.wait_for(r"Serving .* on (\S+)\.\n")[1]
            assert ask(second, [5], **KINDS[0]).token_ids == expected
            with Client(second.address) as client:
                finish = started(client, [5], **KINDS[0])
                executor.process.kill()
                with refused("UNAVAILABLE", "within 1 seconds"):
                    finish()
                assert not is_serving(second.address)
                with refused("UNAVAILABLE", "no executor"):
                    ask(second, [5])
            assert "Traceback" not in second.log


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_drains_and_a_second_signal_stops_at_once(tied, signals):
    with Server(tied) as own, Client(own.address) as client:
        executor = psutil.Process(client.server_info().executors[0].pid)
        finish = started(client, [5], max_tokens=2000, **GREEDY)
        executor.suspend()  # So that the request is surely still open.
        own.process.terminate()
        eventually(lambda: not is_serving(own.address))
        with refused("UNAVAILABLE", "stopping"):
            ask(own, [5])
        if signals == 1:
            executor.resume()
            assert len(finish().token_ids) == 2000
        else:
            own.process.terminate()
            with refused("UNAVAILABLE", "stopping"):
                finish()
        assert own.process.wait(10) == 0
        assert is_gone(executor.pid)
        assert "Traceback" not in own.log


def test_a_client_that_stops_reading_sits_out_and_loses_nothing(server):
    options = GREEDY | {"max_tokens": 2000, "logprobs": 256}
    with Client(server.address) as client, grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stream = InferenceServiceStub(channel).Generate(generate_request([5], options))
        first = next(stream)

        def sits_out():
            """Plans in flight still land after it leaves its row, and the socket's buffers take a while to fill."""
            before = client.server_info()
            time.sleep(0.3)
            after = client.server_info()
            is_idle = not after.running_requests and not after.replicas[0].kv_pages_in_use
            return is_idle and after.waiting_requests == 1 and after.generated_tokens == before.generated_tokens

        eventually(sits_out)
        assert join([first, *stream]).token_ids == ask(server, [5], max_tokens=2000, **GREEDY).token_ids


def test_a_client_that_leaves_during_a_blocked_write_is_no_error(server):
    request = generate_request([5], GREEDY | {"max_tokens": 2000, "logprobs": 256})
    with Client(server.address) as client:
        for _ in range(3):
            with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
                streams = [InferenceServiceStub(channel).Generate(request) for _ in range(4)]
                for stream in streams:
                    next(stream)
                eventually(lambda: client.server_info().waiting_requests == 4)
                for stream in streams[:2]:
                    stream.cancel()
            eventually(lambda: not client.server_info().waiting_requests)
    assert "Traceback" not in server.log
