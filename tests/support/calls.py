"""Whole answers from a real server, and their distance from an oracle."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from lorakeet.clients import Client, ServerError
from lorakeet.protos import inference_pb2 as pb
from tests.support import tiny

TOLERANCE = 2e-3
GREEDY = {"temperature": 0, "ignore_eos": True}
SCORED = GREEDY | {"logprobs": 3, "prompt_logprobs": True}


def join(responses):
    whole, text, reasoning = pb.GenerateResponse(), "", ""
    for response in responses:
        assert not whole.finish_reason, "a message came after the finish reason"
        whole.MergeFrom(response)
        text += response.text
        reasoning += response.reasoning
    whole.text = text
    whole.reasoning = reasoning
    assert whole.finish_reason
    return whole


def ask(server, prompt, **options):
    with Client(server.address, timeout=200) as client:
        return join(client.generate(prompt, **options))


def ask_together(server, requests):
    """Each request is (prompt, options)."""
    with Client(server.address, timeout=280) as client, ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(lambda request: join(client.generate(request[0], **request[1])), requests))


def errors(answer, prompt, oracle):
    """How far each log-probability in the answer is from the oracle's for the same tokens."""
    tokens = [*prompt, *answer.token_ids]
    entries = [*answer.prompt_logprobs, *answer.logprobs]
    first = len(tokens) - len(entries)
    assert first in (1, len(prompt))
    assert [entry.token_id for entry in entries] == tokens[first:]
    expected = tiny.logprobs(oracle, tokens)[first - 1 :]
    pairs = [(at, one) for at, entry in enumerate(entries) for one in (entry, *entry.top)]
    return torch.tensor([one.logprob - expected[at, one.token_id].item() for at, one in pairs]).abs()


def assert_matches(answer, prompt, oracle):
    assert errors(answer, prompt, oracle).max() < TOLERANCE


@contextmanager
def refused(status, *causes):
    with pytest.raises(ServerError) as caught:
        yield
    assert caught.value.code.name == status, caught.value
    for cause in causes:
        assert cause in caught.value.message


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
