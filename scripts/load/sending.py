"""Sends jobs to a server, and times their tokens."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lorakeet.clients import AsyncClient, ServerError
from lorakeet.common.config import BASE_NAME
from scripts.load.jobs import Job


@dataclass
class Outcome:
    """How one job went. Times are in seconds."""

    adapter: str
    first_token: float | None = None  # from when the job was due
    gaps: list[float] = field(default_factory=list)  # one for each later token
    tokens: int = 0
    error: str | None = None  # the name of a gRPC status


class Run(NamedTuple):
    outcomes: list[Outcome]
    seconds: float


async def run_jobs(
    connection: Mapping[str, Any],
    jobs: Sequence[Job],
    concurrency: int,
    *,
    duration: float = math.inf,
    deadline: float | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> Run:
    """Sends each job at its time, or `concurrency` at once if they have no times. None is sent after `duration`."""
    async with AsyncClient(**connection, timeout=deadline) as client:
        await client.server_info()  # This connects, before the clock starts.
        sender = Sender(client, duration, on_done)
        if jobs[0].at is None:
            await sender.closed_loop(jobs, concurrency)
        else:
            await sender.open_loop(jobs)
        return Run(sender.outcomes, sender.elapsed())


class Sender:
    """One run of jobs, whose clock starts when it is made."""

    def __init__(self, client: AsyncClient, duration: float, on_done: Callable[[], object]) -> None:
        self.outcomes: list[Outcome] = []
        self._client = client
        self._duration = duration
        self._on_done = on_done
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    async def closed_loop(self, jobs: Sequence[Job], concurrency: int) -> None:
        """Sends the next job whenever one ends."""
        unsent = iter(jobs)
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(self._send_in_turn(unsent))

    async def open_loop(self, jobs: Sequence[Job]) -> None:
        """Sends each job at its own time, however many are still open."""
        async with asyncio.TaskGroup() as group:
            for job in sorted(jobs, key=lambda job: job.at):
                if job.at >= self._duration:
                    break
                await asyncio.sleep(job.at - self.elapsed())
                group.create_task(self._send(job, due=job.at))  # A late send counts against the latency.

    async def _send_in_turn(self, unsent: Iterator[Job]) -> None:
        for job in unsent:
            if self.elapsed() >= self._duration:
                return
            await self._send(job, due=self.elapsed())

    async def _send(self, job: Job, due: float) -> None:
        outcome = Outcome(job.adapter or BASE_NAME)
        self.outcomes.append(outcome)
        responses = self._client.generate(
            job.prompt, adapter=job.adapter, max_tokens=job.output_tokens, ignore_eos=True, temperature=0
        )
        previous = due
        try:
            async for response in responses:
                now = self.elapsed()
                count = len(response.token_ids)
                if outcome.first_token is None:
                    outcome.first_token = now - due
                elif count:
                    gap = (now - previous) / count  # The tokens of one message share its wait.
                    outcome.gaps += [gap] * count
                outcome.tokens += count
                previous = now
        except ServerError as error:
            outcome.error = error.code.name
        self._on_done()
