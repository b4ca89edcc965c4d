"""The real engine, router and planners on a simulated clock, with executors that only take a GPU's time.

Example: python -m scripts.bench.simulation
"""

import asyncio
import heapq
import itertools
import random
import statistics
import time
from collections import deque
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click

from lorakeet.common.config import SchedulerConfig
from lorakeet.link import wire
from lorakeet.link.plan import AdapterHandles, Capacity, Handle, Plan, Result, Sampling
from lorakeet.protos.inference_pb2 import ExecutorInfo
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy import router
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Adapter, Request
from scripts.load.jobs import zipf_weights

ADAPTERS = 10_000
POOL_ADAPTERS = 200  # that one replica holds
VOCAB_SIZE = 50_000
PROMPT_TOKENS = 64
OUTPUT_TOKENS = 16
CAPACITY = Capacity(
    rows=256,
    max_context=4096,
    max_batch_tokens=4096,
    kv_pages=20_000,
    kv_page_tokens=16,
    adapter_slots=POOL_ADAPTERS,
    adapter_pages=POOL_ADAPTERS,
    adapter_page_bytes=1 << 20,
)
HANDLE = Handle(offset=0, dtype="bfloat16", shape=(1,))
HANDLES = AdapterHandles(added_tokens=0, weights=HANDLE, directory=HANDLE, embedding_rows=HANDLE, head_rows=HANDLE)

# The assumed times of a GPU.
STEP_SECONDS = 8e-3
TOKEN_SECONDS = 3e-5
ADAPTER_LOAD_SECONDS = 3e-3


class Outcome(NamedTuple):
    """The figures of one run. Loads are counted in its second half, when the pools are warm."""

    loads: int
    ideal_loads: int  # if all replicas' room were one pool
    tokens_per_second: float  # on the simulated clock
    tokens_per_scheduler_second: float  # of this process's CPU time


class PlanningTimes(NamedTuple):
    plan_seconds: float
    apply_seconds: float


class FakeStaging:
    """Stands in for host memory, and for a lease on it."""

    def hold(self, digest: str) -> "FakeStaging":
        return self

    def release(self) -> None:
        pass


class Step(NamedTuple):
    """A plan that a replica is running. Steps sort by when they end."""

    ends_at: float
    order: int  # breaks ties
    replica: int
    plan: Plan


class Cluster:
    """An engine whose replicas each run one plan at a time, on a simulated clock."""

    def __init__(self, replicas: int) -> None:
        self.now = 0.0
        self.stats = Stats()
        self.engine = Engine(FakeStaging(), SchedulerConfig(model="", state_dir=Path()), self.stats)
        self.open_requests = 0
        self.steps: list[Step] = []  # a heap
        self._order = itertools.count()
        self._free_at = [0.0] * replicas
        self._replicas = []
        for index in range(replicas):
            infos = [ExecutorInfo(device="cuda:0")]
            replica = self.engine.attach(infos, CAPACITY, send=partial(self._start_step, index), dismiss=lambda: None)
            self._replicas.append(replica)

    def submit(self, request: Request) -> None:
        self.open_requests += 1
        self.engine.submit(request, UnreadStream(self))

    def finish_next_step(self) -> None:
        step = heapq.heappop(self.steps)
        self.now = step.ends_at
        self.engine.receive(self._replicas[step.replica], answer(step.plan))

    def _start_step(self, replica: int, plan: Plan) -> None:
        wire.encode_plan(plan, 0)  # Encoding is part of the scheduler's work.
        tokens = sum(chunk.count for chunk in plan.chunks)
        seconds = STEP_SECONDS + TOKEN_SECONDS * tokens + ADAPTER_LOAD_SECONDS * len(plan.installs)
        ends_at = max(self.now, self._free_at[replica]) + seconds
        self._free_at[replica] = ends_at
        heapq.heappush(self.steps, Step(ends_at, next(self._order), replica, plan))


class UnreadStream(Stream):
    """Drops a request's outputs, and tells the cluster when the request ends."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(lease=None, attachment=None)
        self._cluster = cluster

    def flush(self) -> None:
        if self.held[-1].end:
            self._cluster.open_requests -= 1
        self.held.clear()


def answer(plan: Plan) -> Result:
    tokens = [[7] * chunk.samples for chunk in plan.chunks]
    return Result(plan.epoch, plan.step, tokens, scores={}, busy_seconds=1e-4)


def make_request(rng: random.Random, adapter_number: int, max_tokens: int = OUTPUT_TOKENS) -> Request:
    adapter = Adapter(digest=f"a{adapter_number}", size=CAPACITY.adapter_page_bytes, handles=[HANDLES])
    prompt = rng.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
    return Request(prompt, max_tokens, Sampling(), adapter, tenant=adapter.digest)


async def simulate(replicas: int, requests: int, concurrency: int, zipf: float) -> Outcome:
    """Runs a closed loop, with `concurrency` open requests for each replica."""
    rng = random.Random(0)
    cluster = Cluster(replicas)
    adapter_numbers = rng.choices(range(ADAPTERS), zipf_weights(ADAPTERS, zipf), k=requests)
    unsent = deque(make_request(rng, number) for number in adapter_numbers)

    started = time.process_time()
    first_half_loads = 0
    while unsent or cluster.steps:
        while unsent and cluster.open_requests < concurrency * replicas:
            cluster.submit(unsent.popleft())
            if len(unsent) == requests // 2:
                first_half_loads = cluster.stats.events["adapter_loads"]
        await asyncio.sleep(0)  # The engine plans in the event loop's next turn.
        cluster.finish_next_step()
    scheduler_seconds = time.process_time() - started

    tokens = requests * OUTPUT_TOKENS
    assert cluster.stats.generated_tokens.total() == tokens
    return Outcome(
        loads=cluster.stats.events["adapter_loads"] - first_half_loads,
        ideal_loads=loads_of_one_pool(adapter_numbers, size=replicas * POOL_ADAPTERS),
        tokens_per_second=tokens / cluster.now,
        tokens_per_scheduler_second=tokens / scheduler_seconds,
    )


def loads_of_one_pool(adapter_numbers: list[int], size: int) -> int:
    """Counts the second half's loads into one pool that holds no adapter twice, which is what routing can hope for."""

    @lru_cache(maxsize=size)
    def load(number: int) -> None:
        pass

    half = len(adapter_numbers) // 2
    for number in adapter_numbers[:half]:
        load(number)
    first_half_loads = load.cache_info().misses
    for number in adapter_numbers[half:]:
        load(number)
    return load.cache_info().misses - first_half_loads


def round_robin() -> AbstractContextManager[object]:
    """Replaces the router with one that takes the replicas in turn."""
    turns = itertools.count()
    return mock.patch.object(router, "choose", lambda planners, _: next(turns) % len(planners))


def time_planning(running: int, steps: int = 300) -> PlanningTimes:
    """Returns the median times of making one plan and of applying its result, with one plan always pending."""
    rng = random.Random(0)
    planner = Planner(CAPACITY)
    for index in range(running):
        planner.add(make_request(rng, index % POOL_ADAPTERS, max_tokens=1000))
    planner.plan()

    plan_seconds = []
    apply_seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        planner.plan()
        plan_seconds.append(time.perf_counter() - started)

        result = answer(planner.pending_plans[0].plan)
        started = time.perf_counter()
        planner.apply(result)
        apply_seconds.append(time.perf_counter() - started)
    assert len(planner.pending_requests()) == running
    return PlanningTimes(statistics.median(plan_seconds), statistics.median(apply_seconds))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--requests", default=60_000)
@click.option("--concurrency", default=32, help="For each replica.")
@click.option("--zipf", "exponents", default=[1.0, 1.2], multiple=True)
def main(requests: int, concurrency: int, exponents: list[float]) -> None:
    print("| Zipf | Replicas | Loads | ÷ round-robin's | One pool's ÷ round-robin's | Tokens a scheduler second |")
    print("|---|---|---|---|---|---|")
    for zipf, replicas in itertools.product(exponents, (1, 8, 64)):
        routed = asyncio.run(simulate(replicas, requests, concurrency, zipf))
        with round_robin():
            blind = asyncio.run(simulate(replicas, requests, concurrency, zipf))
        ratio = routed.loads / blind.loads
        ideal_ratio = routed.ideal_loads / blind.loads
        rate = routed.tokens_per_scheduler_second
        print(f"| {zipf} | {replicas} | {routed.loads} | {ratio:.2f} | {ideal_ratio:.2f} | {rate:.0f} |", flush=True)

    running = CAPACITY.rows
    times = time_planning(running)
    print(
        f"\n{running} running requests: {1000 * times.plan_seconds:.2f} ms to plan a step, "
        f"{1000 * times.apply_seconds:.2f} ms to apply its result."
    )


if __name__ == "__main__":
    main()
