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
from functools import lru_cache
from pathlib import Path
from typing import Any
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
from lorakeet.scheduler.policy.request import Adapter, Progress, Request
from scripts.load_test import zipf_weights

ADAPTERS, POOL_ADAPTERS, PROMPT, OUTPUT = 10_000, 200, 64, 16
CAPACITY = Capacity(256, 4096, 4096, 20_000, 16, POOL_ADAPTERS, POOL_ADAPTERS, 1 << 20)
IMAGE = AdapterHandles(0, *[Handle(0, "bfloat16", (1,))] * 4)
# Assumed, in seconds: a step, each of its tokens, and each adapter that it loads.
STEP, TOKEN, LOAD = 8e-3, 3e-5, 3e-3


class Unstaged:
    """Stands in for host memory, and for a lease on it."""

    def hold(self, _: str) -> "Unstaged":
        return self

    def release(self) -> None:
        pass


class Finishing(Stream):
    def __init__(self, finished: deque[Request]) -> None:
        super().__init__(None, None)
        self._finished = finished

    def put(self, progress: Progress) -> None:
        if progress.end:
            self._finished.append(progress.request)


def answer(plan: Plan) -> Result:
    return Result(plan.epoch, plan.step, [[7] * chunk.samples for chunk in plan.chunks], {}, busy_seconds=1e-4)


def make_request(rng: random.Random, number: int, output: int = OUTPUT) -> Request:
    adapter = Adapter(f"a{number}", CAPACITY.adapter_page_bytes, [IMAGE])
    return Request(rng.choices(range(50_000), k=PROMPT), output, Sampling(), adapter, tenant=adapter.digest)


async def simulate(replicas: int, requests: int, concurrency: int, zipf: float) -> dict[str, float]:
    """A closed loop with `concurrency` requests for each replica. Loads count in its second half, with warm pools."""
    rng, stats, order = random.Random(0), Stats(), itertools.count()
    engine = Engine(Unstaged(), SchedulerConfig(model="", state_dir=Path()), stats)
    events: list[tuple[float, int, int, Plan]] = []
    now, free_at, finished = 0.0, [0.0] * replicas, deque[Request]()

    def sender(index: int) -> Any:
        def send(plan: Plan) -> None:
            wire.encode_plan(plan, 0)
            seconds = STEP + TOKEN * sum(chunk.count for chunk in plan.chunks) + LOAD * len(plan.installs)
            free_at[index] = max(now, free_at[index]) + seconds
            heapq.heappush(events, (free_at[index], next(order), index, plan))

        return send

    attached = [
        engine.attach([ExecutorInfo(device="cuda:0")], CAPACITY, sender(at), lambda: None) for at in range(replicas)
    ]
    numbers = rng.choices(range(ADAPTERS), zipf_weights(ADAPTERS, zipf), k=requests)
    pending = deque(make_request(rng, number) for number in numbers)
    started, vacancies, early_loads = time.process_time(), concurrency * replicas, 0
    while pending or events:
        for _ in range(min(vacancies + len(finished), len(pending))):
            engine.submit(pending.popleft(), Finishing(finished))
            if len(pending) == requests // 2:
                early_loads = stats.events["adapter_loads"]
        vacancies = 0
        finished.clear()
        await asyncio.sleep(0)
        now, _, index, plan = heapq.heappop(events)
        engine.receive(attached[index], answer(plan))
    assert stats.generated_tokens.total() == requests * OUTPUT
    tokens, work = requests * OUTPUT, time.process_time() - started
    loads, shared = stats.events["adapter_loads"] - early_loads, loads_of_one_pool(numbers, replicas * POOL_ADAPTERS)
    return {"loads": loads, "shared": shared, "rate": tokens / now, "scheduler rate": tokens / work}


def loads_of_one_pool(numbers: list[int], size: int) -> int:
    """What routing can hope for: every replica's room as one pool, in which no adapter is held twice."""
    pool, misses = lru_cache(size)(int), []
    for half in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]):
        list(map(pool, half))
        misses.append(pool.cache_info().misses)
    return misses[1] - misses[0]


def round_robin() -> Any:
    turns = itertools.count()
    return mock.patch.object(router, "choose", lambda planners, _: next(turns) % len(planners))


def planning_seconds(running: int = 256) -> tuple[float, float]:
    """The medians of making one plan, and of applying its result."""
    planner, rng, times = Planner(CAPACITY), random.Random(0), []
    for number in range(running):
        planner.add(make_request(rng, number % POOL_ADAPTERS, output=1000))
    flight = planner.plan()
    for _ in range(300):
        started = time.perf_counter()
        following = planner.plan()
        planned, result = time.perf_counter(), answer(flight.plan)
        answered = time.perf_counter()
        planner.apply(result)
        times.append((planned - started, time.perf_counter() - answered))
        flight = following
    assert len(flight.work) == running
    plan, apply = map(statistics.median, zip(*times, strict=True))
    return plan, apply


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--requests", default=60_000)
@click.option("--concurrency", default=32, help="For each replica.")
@click.option("--zipf", "exponents", default=[1.0, 1.2], multiple=True)
def main(requests: int, concurrency: int, exponents: list[float]) -> None:
    print("| Zipf | Replicas | Loads | ÷ round-robin's | One pool's ÷ round-robin's | Tokens a scheduler second |")
    print("|---" * 6 + "|")
    for zipf, replicas in itertools.product(exponents, (1, 8, 64)):
        routed = asyncio.run(simulate(replicas, requests, concurrency, zipf))
        with round_robin():
            blind = asyncio.run(simulate(replicas, requests, concurrency, zipf))["loads"]
        ratios = f"{routed['loads'] / blind:.2f} | {routed['shared'] / blind:.2f}"
        print(f"| {zipf} | {replicas} | {routed['loads']} | {ratios} | {routed['scheduler rate']:.0f} |", flush=True)
    plan, apply = planning_seconds()
    print(f"\n256 running requests: {1000 * plan:.2f} ms to plan a step, {1000 * apply:.2f} ms to apply its result.")


if __name__ == "__main__":
    main()
