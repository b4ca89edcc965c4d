"""A real scheduler with two ranks on another host, which the test plays, and which copy adapters in the background."""

import os
import queue
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorakeet.common.config import ExecutorConfig
from lorakeet.executor.process.link import Link
from lorakeet.link import wire
from lorakeet.link.plan import Result
from lorakeet.link.shared_memory import SharedMemoryReader
from lorakeet.loading.identity import identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import executor_pb2 as pb
from scripts.server import Process
from tests.scheduler.policy.simulation import capacity
from tests.support.calls import GREEDY, ask, refused

PATIENCE = 60  # seconds
STEP_TIMEOUT = 8
TOKEN = 7
CAPACITY = capacity(adapter_pages=64, adapter_page_bytes=1 << 16, background_copies=True)


class Rank:
    """Answers every plan at once, and ends a copy only when it is told to."""

    def __init__(self, address, spec):
        self.link = Link(ExecutorConfig(scheduler=address))
        self.copies = queue.SimpleQueue()
        self.slots_used = set()
        self.late_compiles = 0  # for the next result
        self.dismissed = threading.Event()
        settings = self.link.wait_for_settings()
        self.shared_memory = SharedMemoryReader.open(settings.shared_memory, settings.run)
        join = pb.Join(run=settings.run, identity=identify(spec, settings.dtype), host="elsewhere", pid=os.getpid())
        self.link.attach(join, on_serving=lambda: None, on_close=lambda _: self.dismissed.set())
        threading.Thread(target=self._answer_plans, daemon=True).start()

    def next_copy(self):
        return self.copies.get(timeout=PATIENCE)

    def end_copy(self, copy, failure=""):
        self.link.send(pb.AttachRequest(copied=pb.Copied(slot=copy.slot, failure=failure)))

    def _answer_plans(self):
        self.link.receive_assignment()
        self.link.send(pb.AttachRequest(capacity=wire.encode_capacity(CAPACITY, device="cuda:0", kernels="no")))
        while True:
            plan, tensors, _ = self.link.receive_plan()
            assert not tensors, "a plan waited behind an adapter"
            for copy in plan.copies:
                self.copies.put(copy)
            self.slots_used.update(chunk.slot for chunk in plan.chunks)
            tokens = [[TOKEN] * chunk.samples for chunk in plan.chunks]
            result = Result(plan.epoch, plan.step, tokens, scores={}, late_compiles=self.late_compiles)
            self.late_compiles = 0
            self.link.send(pb.AttachRequest(result=wire.encode_result(result)))


@pytest.fixture(scope="module")
def scheduler(tied, plain_adapters, tmp_path_factory):
    link = f"unix:{tmp_path_factory.mktemp('link')}/link"
    flags = "--model", tied, "--adapter-dir", plain_adapters, "--tensor-parallel", 2, "--step-timeout", STEP_TIMEOUT
    addresses = "--listen", "127.0.0.1:0", "--executor-listen", link, "--metrics-listen", "127.0.0.1:0"
    with Process("scheduler", *flags, *addresses) as process:
        process.start_ranks = lambda: [Rank(link, ModelSpec.from_pretrained(tied)) for _ in range(2)]
        process.ranks = process.start_ranks()
        process.address = process.wait_for(r"Serving .* on (\S+)\.\n")[1]
        yield process
        assert "Traceback" not in process.log


@pytest.fixture
def ask_aside(scheduler):
    with ThreadPoolExecutor(1) as thread:
        yield lambda adapter: thread.submit(ask, scheduler, [5], adapter=adapter, max_tokens=1, **GREEDY)


def run_some_steps(scheduler):
    assert ask(scheduler, [5], max_tokens=5, **GREEDY).token_ids == [TOKEN] * 5


def test_a_row_runs_only_when_every_rank_has_its_shard(scheduler, ask_aside):
    cold = ask_aside("r17")
    for rank in scheduler.ranks:
        copy = rank.next_copy()
        handles = copy.handles[0].tensors
        received = rank.link.copy_tensors.take(handles)
        for handle in handles:
            assert received.read(handle).equal(rank.shared_memory.read(handle))
        run_some_steps(scheduler)
        assert copy.slot not in rank.slots_used
        rank.end_copy(copy)
    assert cold.result().token_ids == [TOKEN]
    assert all(copy.slot in rank.slots_used for rank in scheduler.ranks)


def test_a_failure_on_one_rank_fails_the_request_and_nothing_else(scheduler, ask_aside):
    first, second = scheduler.ranks
    unlucky = ask_aside("qv")
    first.end_copy(first.next_copy(), failure="the read failed")
    run_some_steps(scheduler)
    second.end_copy(second.next_copy())
    with refused("INTERNAL", "could not copy the request's adapter: the read failed"):
        unlucky.result()

    again = ask_aside("qv")
    for rank in scheduler.ranks:
        rank.end_copy(rank.next_copy())
    assert again.result().token_ids == [TOKEN]


def test_late_compiles_of_all_ranks_are_counted(scheduler):
    scheduler.ranks[0].late_compiles = 2
    scheduler.ranks[1].late_compiles = 3
    run_some_steps(scheduler)
    address = scheduler.wait_for(r"Metrics are at (\S+)\.\n")[1]
    with urllib.request.urlopen(address) as response:
        assert "lorakeet_late_compiles_total 5.0" in response.read().decode()


def test_a_copy_that_hangs_ends_its_replica_and_is_made_again_on_the_next(scheduler, ask_aside):
    cold = ask_aside("r4")
    first, _ = scheduler.ranks
    first.end_copy(first.next_copy())
    assert first.dismissed.wait(PATIENCE)
    assert "has copied one adapter past --step-timeout" in scheduler.log

    scheduler.ranks = scheduler.start_ranks()
    for rank in scheduler.ranks:
        rank.end_copy(rank.next_copy())
    assert cold.result().token_ids == [TOKEN]
