"""What only a GPU brings out in an executor's process: a hidden device, a long wait, and Triton's driver."""

import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from lorakeet.common.config import ExecutorConfig
from lorakeet.common.errors import StartupError
from lorakeet.executor.process.device import open_kernels
from lorakeet.executor.process.link import Link
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos import executor_pb2_grpc as services

PATIENCE = 60  # seconds
PINS_AND_RESTARTS = """
import os
from lorakeet.executor.process.lifecycle import RESTARTS_VARIABLE, Lifecycle

lifecycle = Lifecycle(supervised=False, grace_period=1)
print(os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
os.environ["CUDA_VISIBLE_DEVICES"] = "5"
if RESTARTS_VARIABLE not in os.environ:
    lifecycle.end()
"""


@pytest.mark.parametrize("visible", [None, "4,5"])
def test_a_restart_sees_the_gpus_that_the_first_start_saw(visible):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    if visible:
        environment["CUDA_VISIBLE_DEVICES"] = visible
    printed = subprocess.check_output([sys.executable, "-c", PINS_AND_RESTARTS], env=environment, text=True)
    assert printed.split() == [str(visible)] * 2


class Listener(services.ExecutorServiceServicer):
    def __init__(self):
        self.kinds = queue.SimpleQueue()

    def Attach(self, requests, context):
        for request in requests:
            self.kinds.put(request.WhichOneof("message"))
        yield from ()

    def next_but_heartbeats(self):
        while (kind := self.kinds.get(timeout=PATIENCE)) == "heartbeat":
            pass
        return kind


def test_heartbeats_and_other_messages_go_on_while_a_result_waits_for_the_device(tmp_path):
    listener = Listener()
    address = f"unix:{tmp_path}/link"
    server = grpc.server(ThreadPoolExecutor(1))
    services.add_ExecutorServiceServicer_to_server(listener, server)
    server.add_insecure_port(address)
    server.start()
    step_done = threading.Event()

    def make_result():
        step_done.wait()
        return pb.AttachRequest(result={})

    try:
        link = Link(ExecutorConfig(scheduler=address))
        link.attach(pb.Join(), on_serving=lambda: None, on_close=lambda refusal: None)
        link.send_when_ready(make_result)
        link.send(pb.AttachRequest(copied={}))
        assert [listener.next_but_heartbeats() for _ in range(2)] == ["join", "copied"]
        assert [listener.kinds.get(timeout=PATIENCE) for _ in range(2)] == ["heartbeat"] * 2
        step_done.set()
        assert listener.next_but_heartbeats() == "result"
    finally:
        step_done.set()
        server.stop(grace=None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's driver may have been built already")
@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_gpu_host_that_cannot_compile_stops_the_start(monkeypatch, tmp_path, compiler):
    from triton.runtime import build

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(build, "_find_compiler", lambda language: compiler)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(StartupError, match=f"C compiler and Python's headers.*{compiler}"):
        open_kernels("auto", "cuda:0", torch.bfloat16)
