"""Runs a backlog through the gateway's routes, in this process and with no HTTP in between."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, BinaryIO, NamedTuple

from starlette.datastructures import Headers
from starlette.types import Message

from lorakeet.clients.batch_files.backlog import Backlog
from lorakeet.clients.batch_files.lines import Job, answer_line, problem_line
from lorakeet.clients.connection import Connection
from lorakeet.clients.gateway.app import build_app
from lorakeet.clients.gateway.callers import Callers
from lorakeet.clients.gateway.channels import Channels
from lorakeet.clients.gateway.receipts import REQUEST_ID_HEADER

FIRST_PAUSE = 0.1  # seconds, before a request is tried again
LONGEST_PAUSE = 2
PATIENCE = 60  # seconds without any answer, after which a batch stops
RETRY_LATER = "retry later"  # ends the message of a queue that is full, as against something that can never fit

OnResult = Callable[[Job, str], None]
"""Is called once a job's result is written, with what went wrong, if anything did."""


class Answer(NamedTuple):
    status: int
    request_id: str
    body: Any

    @property
    def complaint(self) -> str:
        return "" if self.status == HTTPStatus.OK else str(self.body["error"]["message"])

    @property
    def is_passing(self) -> bool:
        """Tells whether the same request may well succeed later."""
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            return self.complaint.endswith(RETRY_LATER)
        return self.status == HTTPStatus.SERVICE_UNAVAILABLE


async def run_backlog(
    backlog: Backlog, results: BinaryIO, connection: Connection, concurrency: int, on_result: OnResult
) -> None:
    """Raises ConnectionError if the server stays away or refuses the key. The jobs without results can run later."""
    async with aclosing(Channels(connection)) as channels:
        runner = _Runner(connection, channels, results, on_result)
        jobs = iter(backlog)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(runner.work_through(jobs))
        except* OSError as failures:
            raise failures.exceptions[0] from None


class _Runner:
    def __init__(self, connection: Connection, channels: Channels, results: BinaryIO, on_result: OnResult) -> None:
        self._app = build_app(connection, allowed_origins=())
        self._state = {"channels": channels, "callers": Callers(channels)}
        self._headers = [(name.encode(), value.encode()) for name, value in connection.call_options["metadata"]]
        self._results = results
        self._on_result = on_result
        self._last_answer_at = time.monotonic()

    async def work_through(self, jobs: Iterator[Job]) -> None:
        for job in jobs:
            if job.problem:
                self._finish(job, problem_line(job), job.problem)
            else:
                answer = await self._ask_patiently(job)
                self._finish(job, answer_line(job, *answer), answer.complaint)

    def _finish(self, job: Job, line: bytes, complaint: str) -> None:
        self._results.write(line)
        self._results.flush()
        self._on_result(job, complaint)

    async def _ask_patiently(self, job: Job) -> Answer:
        pause = FIRST_PAUSE
        failing_since = None
        while True:
            answer = await self._ask(job)
            now = time.monotonic()
            if answer.status == HTTPStatus.UNAUTHORIZED:
                raise ConnectionError(answer.complaint)
            if not answer.is_passing:
                self._last_answer_at = now
                return answer
            failing_since = failing_since or now
            is_away = answer.status == HTTPStatus.SERVICE_UNAVAILABLE
            if is_away and now - max(failing_since, self._last_answer_at) > PATIENCE:
                raise ConnectionError(f"{answer.complaint}; run the same command again to resume")
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _ask(self, job: Job) -> Answer:
        scope = {
            "type": "http",
            "method": "POST",
            "path": job.url,
            "query_string": b"",
            "headers": self._headers,
            "state": dict(self._state),
        }
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": job.body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        await self._app(scope, incoming.get, send)
        start, *parts = sent
        body = json.loads(b"".join(part.get("body", b"") for part in parts))
        return Answer(start["status"], Headers(raw=start["headers"])[REQUEST_ID_HEADER], body)
