"""A cold adapter's copy holds up no step, and no row runs before it has ended."""

import math
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lorakeet.clients import Client
from lorakeet.executor.process import copier
from lorakeet.executor.process.options import RunnerOptions
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Copied, Install, Plan, Sampling
from lorakeet.link.shared_memory import ReceivedMemory, SharedMemory, SharedMemoryReader, byte_size
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora import LoRAModel
from lorakeet.lora.packing import pack
from lorakeet.models.sharding import plan_shards
from lorakeet.protos import inference_pb2 as pb
from scripts.bench.steps import LocalExecutor
from scripts.server import Server
from tests.support import local, tiny
from tests.support.calls import SCORED, TOLERANCE, ask, assert_matches, eventually
from tests.support.pretend_gpu.install import pretend_gpu
from tests.support.pretend_gpu.remote import RemoteGPU

PATIENCE = 120  # seconds
PROMPT = [5, 9, 7]
OPTIONS = RunnerOptions(max_context=16, max_batch_tokens=2, kv_memory=1 << 20, adapter_memory=1 << 20)
SLOT = 1


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    tiny.save_adapter(base, root / "rows", seed=1, target_modules=["v_proj"], trainable_token_indices=[5, 9])
    for seed, name in enumerate(["a", "b", "c"], start=2):
        tiny.save_adapter(base, root / name, seed=seed, r=4, target_modules=["v_proj"])
    return root


class Bench:
    """A runner and its copier in this process, with one adapter in shared memory."""

    def __init__(self, base, folder):
        spec = ModelSpec.from_pretrained(base)
        model = LoRAModel.from_local_checkpoint(folder, spec)
        packed = pack(model, plan_shards(spec.architecture), Checkpoint(spec), torch.float32)
        self.shared = SharedMemory()
        _, handles = self.shared.write(packed.tensors)
        self.memory = SharedMemoryReader.open(self.shared.path, self.shared.run)

        self._executor = LocalExecutor(spec, "auto", "cuda:0", "float32", OPTIONS)
        self.runner = self._executor.runner
        page_count = math.ceil(packed.size / self.runner.capacity.adapter_page_bytes)
        pages = [page + page // 3 for page in range(page_count)]  # in runs of three
        self.install = Install(SLOT, pages, packed.handles_by_rank(handles))
        self.reports = queue.SimpleQueue()
        self.copier = copier.Copier(self.runner.adapters, lambda _: self.memory, self.reports.put)

    def error(self, slot, expected):
        self._executor.admit([Admission(0, PROMPT, len(PROMPT), Sampling())], len(PROMPT))
        chunk = Chunk(slot, row=0, start=0, count=2, scored=2, samples=0)
        scores = self.runner.execute(Plan(0, 0, chunks=[chunk])).result().scores[0]
        return max(abs(score.logprob - logprob) for score, logprob in zip(scores, expected, strict=True))


@pytest.fixture(scope="module")
def expected(base, adapters):
    """By slot."""
    return [local.expected(tiny.load_peft(base, folder), PROMPT).tolist() for folder in (None, adapters / "rows")]


@pytest.fixture
def bench(base, adapters, expected, monkeypatch):
    monkeypatch.setattr(copier, "BUFFER_BYTES", 1000)  # So each is used many times, and ends within a line.
    with pretend_gpu(counting=True) as gpu:
        bench = Bench(base, adapters / "rows")
        bench.gpu = gpu
        gpu.counting = False
        gpu.forget()
        yield bench


def test_steps_and_captures_go_on_while_the_weights_cannot_be_read(bench, expected):
    arrived = queue.SimpleQueue()
    slow_copier = copier.Copier(bench.runner.adapters, lambda _: arrived.get(timeout=PATIENCE), bench.reports.put)
    slow_copier.start(bench.install)
    assert bench.gpu.waits == []
    assert bench.error(0, expected[0]) < TOLERANCE
    assert bench.reports.empty()

    # The whole copy then happens in the middle of a capture, from tensors as they come to another host.
    handles = bench.install.handles[0].tensors
    received = {
        handle.offset: bytearray(bench.shared.read(handle.offset, byte_size(handle)))
        for handle in handles
        if byte_size(handle)
    }

    def forward():
        arrived.put(ReceivedMemory(received))
        assert bench.reports.get(timeout=PATIENCE) == Copied(SLOT)
        return torch.zeros(1, device="cuda")

    bench.runner.kernels.capture(forward)
    assert bench.error(SLOT, expected[SLOT]) < TOLERANCE


def test_a_copy_writes_no_page_until_the_steps_before_it_have_ended(bench):
    bench.gpu.side_streams_lag = False
    storage = bench.runner.adapters.pool.storage
    with bench.gpu.hold(torch.cuda.current_stream()):
        as_a_step_saw_it = storage.clone()
        bench.copier.start(bench.install)
        eventually(lambda: any(wait.thread.startswith("adapter-copier") for wait in bench.gpu.waits))
        assert bench.reports.empty()
    assert bench.reports.get(timeout=PATIENCE) == Copied(SLOT)
    assert not as_a_step_saw_it.any()
    assert storage.any()


def test_a_failed_read_is_reported_and_the_slot_can_be_filled_again(bench, expected):
    readable = bench.memory
    empty = SharedMemory()
    bench.memory = SharedMemoryReader.open(empty.path, empty.run)
    bench.copier.start(bench.install)
    assert bench.reports.get(timeout=PATIENCE) == Copied(SLOT, "a handle points past the end of shared memory")

    bench.runner.execute(Plan(0, 0, installs=[bench.install]), readable)
    assert bench.error(SLOT, expected[SLOT]) < TOLERANCE


@pytest.fixture(scope="module")
def served(base, adapters, tmp_path_factory):
    gpu = RemoteGPU(tmp_path_factory.mktemp("gpu"), counting=True)
    sizes = "--max-batch-tokens", 4, "--max-context", 16, "--kv-memory", "1MiB", "--adapter-memory", "4KiB"
    with Server(base, *sizes, "--adapter-dir", adapters, "--dtype", "float32", env=gpu.environment) as server:
        gpu.stop_counting()
        with Client(server.address) as client:
            yield gpu, server, client
            assert client.server_info().executor_restarts == 0
        assert "Traceback" not in server.log


def states(client):
    return {adapter.name: adapter.state for adapter in client.list_adapters()}


def test_a_server_answers_others_while_a_copy_is_held_back(served, base, adapters):
    gpu, server, client = served
    gpu.forget()
    with ThreadPoolExecutor(1) as thread:
        with gpu.hold():
            cold = thread.submit(ask, server, PROMPT, adapter="a", max_tokens=2, **SCORED)
            eventually(lambda: client.server_info().running_requests == 1)
            assert_matches(ask(server, PROMPT, max_tokens=2, **SCORED), PROMPT, tiny.load_peft(base))
            assert not cold.done()
            assert states(client)["a"] == pb.ADAPTER_STATE_IN_HOST_MEMORY
        # The server is idle by now, so only the end of the copy can start the request.
        assert_matches(cold.result(), PROMPT, tiny.load_peft(base, adapters / "a"))
    assert states(client)["a"] == pb.ADAPTER_STATE_ON_DEVICE
    assert [wait for wait in gpu.waits if wait.thread == "MainThread"] == []


def test_an_adapter_that_is_replaced_and_then_evicted_during_its_copy_still_answers(served, base, adapters):
    gpu, server, client = served
    client.load_adapter("changing", str(adapters / "b"))
    with ThreadPoolExecutor(2) as threads:
        with gpu.hold():
            old = threads.submit(ask, server, PROMPT, adapter="changing", max_tokens=1, **SCORED)
            eventually(lambda: client.server_info().running_requests == 1)
            client.load_adapter("changing", str(adapters / "c"))
            new = threads.submit(ask, server, PROMPT, adapter="changing", max_tokens=1, **SCORED)
            eventually(lambda: client.server_info().waiting_requests == 1)  # The pool holds only one of them.
        assert_matches(old.result(), PROMPT, tiny.load_peft(base, adapters / "b"))
        assert_matches(new.result(), PROMPT, tiny.load_peft(base, adapters / "c"))
