"""A request whose mask is late waits for it alone."""

import os
import re
import signal
from pathlib import Path

from lorakeet.clients import Client
from scripts.server import Server
from tests.support.calls import GREEDY, ask, ask_together, join


def children_of(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def matchers_of(server):
    children = children_of(server.process.pid)
    fork_servers = [pid for pid in children if b"matcher_process" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return [matcher for pid in fork_servers for matcher in children_of(pid)]


def test_others_are_served_while_a_mask_is_late(tied):
    with Server(tied, "--max-batch-tokens", 2) as server, Client(server.address) as client:
        options = {"regex": "[0-9]{600}", "seed": 1, "max_tokens": 700}
        responses = client.generate([5], **options)
        first = next(responses)
        (matcher,) = matchers_of(server)
        os.kill(matcher, signal.SIGSTOP)
        try:
            # Other tenants need its row, so it is also preempted and admitted again without its mask.
            others = [([5], GREEDY | {"max_tokens": 20, "tenant": f"t{index}"}) for index in range(6)]
            assert [len(answer.token_ids) for answer in ask_together(server, others)] == [20] * 6
        finally:
            os.kill(matcher, signal.SIGCONT)
        text = first.text + join(responses).text
        assert re.fullmatch(options["regex"], text)
        assert text == ask(server, [5], **options).text
        assert "Traceback" not in server.log
