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
from contextlib import aclosing, suppress
from pathlib import Path

import click
import psutil
import uvloop

from lorakeet.cli.demo import MODEL
from lorakeet.clients import AsyncClient
from lorakeet.common.sizes import format_size
from lorakeet.loading.spec import ModelSpec
from scripts.bench.tenants import write_adapters
from scripts.server import Server

NAMES, VERSIONS, WORKERS = 8, 12, 12
FLAGS = "--replicas", 2, "--kv-memory", "16MiB", "--adapter-memory", "6MiB", "--adapter-host-memory", "12MiB"
MEMORY_SLACK, DESCRIPTOR_SLACK = 1.05, 6


class Soak:
    def __init__(self, server: Server, client: AsyncClient, adapters: Path, seconds: float, kill_every: float) -> None:
        self._server, self._client, self._adapters, self._kill_every = server, client, adapters, kill_every
        self._end, self._rng = time.monotonic() + seconds, random.Random(0)
        self._answers: dict[tuple[object, ...], list[int]] = {}
        self.counts: Counter[str] = Counter()
        self.samples: list[tuple[int, int]] = []  # the scheduler's memory and descriptors

    async def run(self) -> None:
        for name in range(NAMES):
            await self._swap(name)
        async with asyncio.TaskGroup() as group:
            for chore in (*[self._ask] * WORKERS, self._swap_one, self._kill, self._sample):
                group.create_task(self._repeat(chore))

    async def _repeat(self, chore) -> None:
        while time.monotonic() < self._end:
            await chore()

    async def _ask(self) -> None:
        """Few requests differ, so each is checked against earlier ones for the same version of its adapter."""
        rng = self._rng
        prompt, seed = [100 + rng.randrange(3)] * rng.choice([1, 20, 90]), rng.randrange(2)
        options = {"adapter": rng.choice(["", *(f"n{name}" for name in range(NAMES))]), "tenant": rng.choice("abc")}
        wanted, patience, tokens = rng.choice([4, 16, 48]), rng.choice([2, 99, 99, 99]), []
        async with aclosing(
            self._client.generate(prompt, max_tokens=wanted, seed=seed, ignore_eos=True, **options)
        ) as stream:
            async for response in stream:
                if len(tokens := tokens + list(response.token_ids)) >= patience:
                    self.counts["cancelled"] += 1
                    return
        known = self._answers.setdefault((*response.adapter_digests, seed, *prompt), tokens)
        assert len(tokens) == wanted, "a request lost tokens"
        assert known[:wanted] == tokens[: len(known)], "two runs of one request differ"
        self.counts["finished"] += 1

    async def _swap(self, name: int) -> None:
        folder = self._adapters / f"a{self._rng.randrange(VERSIONS)}"
        await self._client.upload_adapter(f"n{name}", folder, pinned=name == 0)
        self.counts["swaps"] += 1

    async def _swap_one(self) -> None:
        await asyncio.sleep(2)
        await self._swap(self._rng.randrange(NAMES))

    async def _kill(self) -> None:
        await asyncio.sleep(min(self._kill_every, max(0, self._end - time.monotonic())))
        own = {child.pid for child in psutil.Process(self._server.process.pid).children()}
        pids = [executor.pid for executor in (await self._client.server_info()).executors if executor.pid in own]
        if pids and time.monotonic() < self._end:
            with suppress(ProcessLookupError):
                os.kill(self._rng.choice(pids), self._rng.choice([signal.SIGKILL] * 3 + [signal.SIGSTOP]))
                self.counts["kills"] += 1

    async def _sample(self) -> None:
        await asyncio.sleep(1)
        scheduler = psutil.Process(self._server.process.pid)
        self.samples.append((scheduler.memory_info().rss + self._server.shared_bytes(), scheduler.num_fds()))


async def soak(server: Server, adapters: Path, seconds: float, kill_every: float) -> None:
    async with AsyncClient(server.address, timeout=300) as client:
        await (run := Soak(server, client, adapters, seconds, kill_every)).run()
        for _ in range(300):  # The last cancellations and the last kill take a moment.
            info = await client.server_info()
            held = sum(replica.kv_pages_in_use + replica.adapters_in_use for replica in info.replicas)
            if not (held := held + info.running_requests + info.waiting_requests):
                break
            await asyncio.sleep(0.1)
    quarter = len(run.samples) // 4
    (memory, files), (last_memory, last_files) = (
        map(statistics.median_low, zip(*part, strict=True))
        for part in (run.samples[quarter : 2 * quarter], run.samples[-quarter:])
    )
    print(f"{dict(run.counts)}, {info.executor_restarts} restarts, {held} pages, pins or requests still held")
    print(
        f"Second quarter to last: {format_size(memory)} to {format_size(last_memory)}, "
        f"{files} to {last_files} descriptors"
    )
    assert not held
    assert last_memory <= MEMORY_SLACK * memory, "memory grew"
    assert last_files <= files + DESCRIPTOR_SLACK, "descriptors leaked"
    assert "Traceback" not in server.log, server.log[server.log.index("Traceback") :][:3000]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=MODEL)
@click.option("--minutes", type=click.FloatRange(0.1, 24 * 60), default=10)
@click.option("--kill-every", default=25.0, help="Seconds.")
def main(model: str, minutes: float, kill_every: float) -> None:
    with tempfile.TemporaryDirectory() as folder, Server(model, *FLAGS) as server:
        adapters = write_adapters(
            ModelSpec.from_pretrained(model), Path(folder), VERSIONS, (4, 8, 16), ("q_proj", "v_proj")
        )
        uvloop.run(soak(server, adapters, 60 * minutes, kill_every))


if __name__ == "__main__":
    main()
