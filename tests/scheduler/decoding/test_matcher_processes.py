"""The life of the process that matches a request's output."""

import asyncio
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.scheduler.decoding import constraints
from lorakeet.scheduler.decoding.fork_servers import ForkServer
from lorakeet.scheduler.decoding.messages import Mask, Rule
from lorakeet.scheduler.text.vocabulary import Vocabulary
from lorakeet.scheduler.workers.turns import current_tenant
from tests.support import tiny

VOCABULARY = Vocabulary(tiny.make_tokenizer().backend_tokenizer)


def regex(text):
    return Rule("regex", [text], [tiny.EOS], drops_first_space=False)


def forks_of(server):
    pid = server._running._process.pid
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_closed_connection_ends_the_work():
    server = ForkServer(VOCABULARY, tiny.VOCAB)
    with server.start_matcher(regex("a?" * 100_000)) as connection:
        wait_until(lambda: forks_of(server))
        assert not connection.poll(0.1)
    wait_until(lambda: not forks_of(server))


def test_a_fork_server_that_dies_is_replaced():
    server = ForkServer(VOCABULARY, tiny.VOCAB)
    with server.start_matcher(regex("a+")) as first:
        expected = first.recv()
        os.kill(server._running._process.pid, signal.SIGKILL)
        wait_until(lambda: server._running.has_ended)
        first.send(VOCABULARY.encode("a", special=False))
        assert isinstance(first.recv(), Mask)
    with server.start_matcher(regex("a+")) as second:
        assert second.recv().bits == expected.bits


def test_a_tenants_large_constraints_share_a_budget(monkeypatch):
    monkeypatch.setattr(constraints, "ORDINARY_MEMORY", -(600 << 20))

    async def scenario(shared):
        async def open_as(tenant):
            current_tenant.set(tenant)
            return await shared.open(regex("a"), VOCABULARY, tiny.VOCAB)

        await open_as("greedy")
        with pytest.raises(ResourceExhaustedError, match="1024MiB for a tenant"):
            await asyncio.create_task(open_as("greedy"))
        assert await asyncio.create_task(open_as("other"))

    with closing(constraints.Constraints()) as shared:
        asyncio.run(scenario(shared))
        asyncio.run(scenario(shared))
