"""Starts a server, and for a set time gives it mixed load, cancellations, adapter swaps and executor kills.

It fails if an accepted request is lost or wrong, if a page or pin does not come back, or if memory or descriptors grow.

Example: python -m scripts.soak --minutes 10
"""

import asyncio
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import uvloop

from lorakeet.cli.demo import MODEL
from lorakeet.clients import AsyncClient
from lorakeet.common.sizes import format_size
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from scripts.bench.tenants import write_adapters
from scripts.server import Server

NAMES = [f"n{index}" for index in range(8)]
PINNED_NAME = NAMES[0]
VERSIONS = 12  # adapters on disk, any of which may be uploaded under any name
WORKERS = 12
# The budgets are small, so that requests are preempted and adapters evicted all the time.
FLAGS = ("--replicas", 2, "--kv-memory", "16MiB", "--adapter-memory", "6MiB", "--adapter-host-memory", "12MiB")

# Each of these is drawn from at random, so a repeated item is likelier.
PROMPT_LENGTHS = (1, 20, 90)
OUTPUT_LENGTHS = (4, 16, 48)
CANCEL_AFTER = (2, None, None, None)  # tokens
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)

SWAP_SECONDS = 2
SAMPLE_SECONDS = 1
SETTLE_SECONDS = 30
MEMORY_SLACK = 1.05
DESCRIPTOR_SLACK = 6


class Footprint(NamedTuple):
    """What the scheduler holds at one moment."""

    memory: int
    descriptors: int

    @classmethod
    def median(cls, samples: Sequence["Footprint"]) -> "Footprint":
        return cls(
            memory=statistics.median_low(sample.memory for sample in samples),
            descriptors=statistics.median_low(sample.descriptors for sample in samples),
        )


class Soak:
    """Runs several kinds of chore side by side, each over and over until the time is up."""

    def __init__(self, server: Server, client: AsyncClient, adapters: Path, seconds: float, kill_every: float) -> None:
        self._server = server
        self._client = client
        self._adapters = adapters
        self._kill_every = kill_every
        self._end = time.monotonic() + seconds
        self._rng = random.Random(0)
        self._first_answers: dict[tuple[object, ...], list[int]] = {}
        self.counts: Counter[str] = Counter()
        self.samples: list[Footprint] = []

    async def run(self) -> None:
        for name in NAMES:
            await self._upload_any_version(name)
        async with asyncio.TaskGroup() as group:
            for _ in range(WORKERS):
                group.create_task(self._repeat(self._ask))
            group.create_task(self._repeat(self._swap_an_adapter))
            group.create_task(self._repeat(self._kill_an_executor))
            group.create_task(self._repeat(self._sample_footprint))

    def _seconds_left(self) -> float:
        return max(0, self._end - time.monotonic())

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        while self._seconds_left() > 0:
            await chore()

    async def _ask(self) -> None:
        """Sends one request. Few of them differ, so most can be checked against an earlier answer."""
        rng = self._rng
        prompt = [100 + rng.randrange(3)] * rng.choice(PROMPT_LENGTHS)
        seed = rng.randrange(2)
        adapter = rng.choice(["", *NAMES])
        tenant = rng.choice("abc")
        wanted = rng.choice(OUTPUT_LENGTHS)
        cancel_after = rng.choice(CANCEL_AFTER)

        tokens: list[int] = []
        stream = self._client.generate(
            prompt, adapter=adapter, tenant=tenant, max_tokens=wanted, seed=seed, ignore_eos=True
        )
        async with aclosing(stream):
            async for response in stream:
                tokens.extend(response.token_ids)
                if cancel_after is not None and len(tokens) >= cancel_after:
                    self.counts["cancelled"] += 1
                    return

        # The digest stands for the adapter, because a name's version keeps changing.
        request_key = (tuple(response.adapter_digests), seed, tuple(prompt))
        first_answer = self._first_answers.setdefault(request_key, tokens)
        shared_length = min(len(first_answer), len(tokens))
        assert len(tokens) == wanted, "a request lost tokens"
        assert first_answer[:shared_length] == tokens[:shared_length], "two runs of one request differ"
        self.counts["finished"] += 1

    async def _upload_any_version(self, name: str) -> None:
        folder = self._adapters / f"a{self._rng.randrange(VERSIONS)}"
        await self._client.upload_adapter(name, folder, pinned=name == PINNED_NAME)
        self.counts["swaps"] += 1

    async def _swap_an_adapter(self) -> None:
        await asyncio.sleep(SWAP_SECONDS)
        await self._upload_any_version(self._rng.choice(NAMES))

    async def _kill_an_executor(self) -> None:
        await asyncio.sleep(min(self._kill_every, self._seconds_left()))
        children = psutil.Process(self._server.process.pid).children()
        child_pids = {child.pid for child in children}
        info = await self._client.server_info()
        pids = [executor.pid for executor in info.executors if executor.pid in child_pids]
        if pids and self._seconds_left() > 0:
            with suppress(ProcessLookupError):
                os.kill(self._rng.choice(pids), self._rng.choice(SIGNALS))
                self.counts["kills"] += 1

    async def _sample_footprint(self) -> None:
        await asyncio.sleep(SAMPLE_SECONDS)
        scheduler = psutil.Process(self._server.process.pid)
        memory = scheduler.memory_info().rss + self._server.shared_bytes()
        self.samples.append(Footprint(memory, scheduler.num_fds()))


def count_held(info: pb.GetServerInfoResponse) -> int:
    """Counts the pages, adapters and requests that a server holds. An idle server should hold none."""
    pages = sum(replica.kv_pages_in_use for replica in info.replicas)
    adapters = sum(replica.adapters_in_use for replica in info.replicas)
    return pages + adapters + info.running_requests + info.waiting_requests


async def wait_until_settled(client: AsyncClient) -> pb.GetServerInfoResponse:
    """Gives the last cancellations and the last kill some time, and returns the server's state after that."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        info = await client.server_info()
        if count_held(info) == 0 or time.monotonic() > deadline:
            return info
        await asyncio.sleep(0.1)


async def soak(server: Server, adapters: Path, seconds: float, kill_every: float) -> None:
    async with AsyncClient(server.address, timeout=300) as client:
        run = Soak(server, client, adapters, seconds=seconds, kill_every=kill_every)
        await run.run()
        info = await wait_until_settled(client)
    held = count_held(info)

    # The first quarter is left out, because the caches are still filling then.
    quarter = len(run.samples) // 4
    early = Footprint.median(run.samples[quarter : 2 * quarter])
    late = Footprint.median(run.samples[-quarter:])

    print(f"{dict(run.counts)}, {info.executor_restarts} restarts, {held} pages, pins or requests still held")
    print(
        f"Second quarter to last: {format_size(early.memory)} to {format_size(late.memory)}, "
        f"{early.descriptors} to {late.descriptors} descriptors"
    )
    assert not held
    assert late.memory <= MEMORY_SLACK * early.memory, "memory grew"
    assert late.descriptors <= early.descriptors + DESCRIPTOR_SLACK, "descriptors leaked"
    log = server.log
    assert "Traceback" not in log, log[log.index("Traceback") :][:3000]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=MODEL)
@click.option("--minutes", type=click.FloatRange(0.1, 24 * 60), default=10)
@click.option("--kill-every", default=25.0, help="Seconds.")
def main(model: str, minutes: float, kill_every: float) -> None:
    with tempfile.TemporaryDirectory() as folder, Server(model, *FLAGS) as server:
        spec = ModelSpec.from_pretrained(model)
        adapters = write_adapters(spec, Path(folder), VERSIONS, ranks=(4, 8, 16), targets=("q_proj", "v_proj"))
        uvloop.run(soak(server, adapters, seconds=60 * minutes, kill_every=kill_every))


if __name__ == "__main__":
    main()
