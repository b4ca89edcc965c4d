"""Keeps output within a JSON Schema, a regex or a list of choices.

A small grammar can make llguidance overflow its stack, fill the memory or run for minutes, both when it is compiled and
at any later token. So each request's grammar lives in a process of its own, under limits, and only masks come back.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from multiprocessing.connection import Connection

from lorakeet.common.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from lorakeet.scheduler.decoding.fork_servers import ForkServer
from lorakeet.scheduler.decoding.messages import COMPILE_SECONDS, MASK_SECONDS, MATCHER_MEMORY, Mask, Refusal, Rule
from lorakeet.scheduler.policy.request import End, Request, StepOutput
from lorakeet.scheduler.text.vocabulary import Vocabulary
from lorakeet.scheduler.workers.pool import Workers
from lorakeet.scheduler.workers.turns import Turns, current_tenant

CACHED_VOCABULARIES = 8
CAUGHT_UP_AT_ONCE = 256  # tokens, within one mask's time limit

PROCESSES = 512
PROCESSES_PER_TENANT = 128
COMPILING = 4
COMPILING_PER_TENANT = 2

# In bytes. What a process takes beyond an ordinary grammar's needs comes out of a budget.
ORDINARY_MEMORY = 8 << 20
MEMORY_BUDGET = 2 << 30
MEMORY_BUDGET_PER_TENANT = 1 << 30


class Constraint:
    """A decoding guide that masks every token which the grammar forbids."""

    def __init__(self, field: str, connection: Connection, memory_by_tenant: Counter[str]) -> None:
        self._field = field
        self._connection = connection
        self._tenant = current_tenant.get()
        self._memory_by_tenant = memory_by_tenant
        self._memory = 0  # this one's part of it
        self._first_mask = b""
        self._updating: asyncio.Task[None] | None = None

    async def compile(self) -> None:
        await _readable(self._connection)
        self._first_mask = self._receive_mask(COMPILE_SECONDS).bits

    async def catch_up(self, tokens: Sequence[int]) -> None:
        """Moves past the tokens that another server has generated."""
        for start in range(0, len(tokens), CAUGHT_UP_AT_ONCE):
            self._send_tokens(tokens[start : start + CAUGHT_UP_AT_ONCE])
            await _readable(self._connection)
            try:
                mask = self._receive_mask(MASK_SECONDS)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"resume.token_ids do not fit the {self._field}: {error}") from error
            if mask.is_final:
                raise InvalidArgumentError(f"resume.token_ids complete the {self._field}, so nothing is left to resume")
            self._first_mask = mask.bits

    def start(self, request: Request) -> None:
        request.guidance.is_masked = True
        request.guidance.mask = self._first_mask

    def update(self, request: Request, output: StepOutput, draft_budget: int) -> asyncio.Task[None] | None:
        if not output.tokens:
            return None
        self._send_tokens(output.tokens)
        self._updating = asyncio.create_task(self._apply_next_mask(request, output))
        return self._updating

    def close(self) -> None:
        """Ends the process, whatever it is doing."""
        self._set_memory(0)
        if self._updating and self._updating.cancel():  # The event loop must let go of the connection first.
            self._updating.add_done_callback(lambda _: self._connection.close())
        else:
            self._connection.close()

    async def _apply_next_mask(self, request: Request, output: StepOutput) -> None:
        await _readable(self._connection)
        mask = self._receive_mask(MASK_SECONDS)
        if mask.is_final:  # No end token is sampled.
            output.end = End.STOP
        else:
            request.guidance.mask = mask.bits

    def _send_tokens(self, tokens: Sequence[int]) -> None:
        try:
            self._connection.send(list(tokens))
        except OSError:
            raise UnavailableError(f"the process of the {self._field} has ended; retry the request") from None

    def _receive_mask(self, seconds: float) -> Mask:
        try:
            reply: Mask | Refusal = self._connection.recv()
        except (EOFError, OSError):  # A limit has ended the process.
            raise InvalidArgumentError(
                f"the {self._field} is too complex: it nests too deeply, or ran past the time limit of {seconds:g} s "
                f"or the memory limit of {MATCHER_MEMORY >> 20}MiB"
            ) from None
        if isinstance(reply, Refusal):
            raise InvalidArgumentError(reply.cause)
        self._charge_memory(reply.memory - ORDINARY_MEMORY)
        return reply

    def _charge_memory(self, size: int) -> None:
        if size <= self._memory:
            return
        self._set_memory(size)
        used = self._memory_by_tenant
        if used[self._tenant] > MEMORY_BUDGET_PER_TENANT or used.total() > MEMORY_BUDGET:
            raise ResourceExhaustedError(
                f"large constraints may take {MEMORY_BUDGET_PER_TENANT >> 20}MiB for a tenant and "
                f"{MEMORY_BUDGET >> 20}MiB in all; retry when fewer are running"
            )

    def _set_memory(self, size: int) -> None:
        self._memory_by_tenant[self._tenant] += size - self._memory
        self._memory = size
        if not self._memory_by_tenant[self._tenant]:
            del self._memory_by_tenant[self._tenant]


class Constraints:
    """Shares the processes, their memory and the compiling between tenants."""

    def __init__(self) -> None:
        self._fork_server_of = lru_cache(CACHED_VOCABULARIES)(ForkServer)
        self._processes = Turns(PROCESSES, PROCESSES_PER_TENANT)
        self._compiling = Turns(COMPILING, COMPILING_PER_TENANT)
        self._starters = Workers("grammar", COMPILING, COMPILING_PER_TENANT)
        self._memory_by_tenant: Counter[str] = Counter()

    async def open(
        self, rule: Rule, vocabulary: Vocabulary, vocab_size: int, marker_ids: frozenset[int] = frozenset()
    ) -> Constraint:
        """Compiles a rule in the current tenant's turn. Its process ends when the calling task does.

        The grammar takes `marker_ids` for special tokens, so it can name them and no text matches them.
        """
        _when_task_ends(await self._processes.acquire())
        async with self._compiling.take():
            fork_server = self._fork_server_of(vocabulary, vocab_size, marker_ids)
            connection = await self._starters.run(lambda: fork_server.start_matcher(rule))
            constraint = Constraint(rule.field, connection, self._memory_by_tenant)
            _when_task_ends(constraint.close)
            await constraint.compile()
        return constraint

    def close(self) -> None:
        self._starters.close()
        self._fork_server_of.cache_clear()


def _when_task_ends(callback: Callable[[], None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: callback())


async def _readable(connection: Connection) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
        os.set_blocking(connection.fileno(), True)  # uvloop changes that for what it watches.
