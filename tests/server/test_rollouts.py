"""What a reinforcement-learning trainer needs of a server, and a short run of TRL's own."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lorakeet.clients import Client
from lorakeet.protos import inference_pb2 as pb
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import GREEDY, TOLERANCE, assert_matches, eventually, join, refused
from tests.support.commands import run
from tests.support.oracles import TRAINERS
from tests.support.tools import report_missing

ROOT = Path(__file__).parents[2]
PROMPT = tiny.prompt(40)
ADMIN, OWNER = (f"{name}-key-0123456789abcdef" for name in ("admin", "owner"))
KEYS = f"""
[[keys]]
key = "{ADMIN}"
tenant = "ops"
manage = true

[[keys]]
key = "{OWNER}"
tenant = "owner"
adapters = ["own-*"]
manage = true
"""
# A request's options, and transformers' processors that mean the same.
SAMPLINGS = [
    ({"temperature": 0.6}, [TemperatureLogitsWarper(0.6)]),
    ({"temperature": 1.5, "min_p": 0.3}, [TemperatureLogitsWarper(1.5), MinPLogitsWarper(0.3)]),
    (
        {"temperature": 0.8, "top_k": 30, "top_p": 0.7, "repetition_penalty": 1.3},
        [
            RepetitionPenaltyLogitsProcessor(1.3),
            TemperatureLogitsWarper(0.8),
            TopKLogitsWarper(30),
            TopPLogitsWarper(0.7),
        ],
    ),
    (
        {"temperature": 0, "top_k": 1, "logit_bias": dict.fromkeys(range(100), -float("inf"))},
        [SuppressTokensLogitsProcessor(list(range(100)))],
    ),
]


@pytest.fixture(scope="module")
def served(tied, plain_adapters, tmp_path_factory):
    keys = tmp_path_factory.mktemp("rollouts") / "keys.toml"
    keys.write_text(KEYS)
    flags = "--adapter-dir", plain_adapters, "--api-keys", keys, "--http", "127.0.0.1:0", "--max-batch-tokens", 48
    with Server(tied, *flags, "--adapter-memory", "200KiB") as server:  # The pool holds three adapters of rank 4.
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(served):
    with Client(served.address, api_key=ADMIN) as client:
        yield client


@pytest.fixture
def http(served):
    url = served.wait_for(r"OpenAI's API is at (\S+)/v1\.\n")[1]
    with openai.OpenAI(base_url=url, api_key=ADMIN, http_client=openai.DefaultHttpxClient(trust_env=False)) as http:
        yield http


def test_processed_logprobs_are_transformers_in_a_batch_with_raw_ones(client, tied, plain_adapters):
    common = {"adapter": "r4", "max_tokens": 12, "ignore_eos": True, "logprobs": 4, "seed": 3}
    requests = [common | options | {"processed_logprobs": mode} for options, _ in SAMPLINGS for mode in (True, False)]
    with ThreadPoolExecutor(len(requests)) as threads:
        answers = list(threads.map(lambda options: client.complete(PROMPT, **options), requests))

    oracle = tiny.load_peft(tied, plain_adapters / "r4")
    for (_, processors), processed, raw in zip(SAMPLINGS, answers[::2], answers[1::2], strict=True):
        assert_matches(raw, PROMPT, oracle)
        assert processed.token_ids == raw.token_ids
        for index, entry in enumerate(processed.logprobs):
            before = torch.tensor([PROMPT + processed.token_ids[:index]])
            with torch.no_grad():
                scores = oracle(input_ids=before).logits[:, -1]
            for processor in processors:
                scores = processor(before, scores)
            expected = scores[0].log_softmax(0)
            assert len(entry.top) == min(4, expected.isfinite().sum())
            for one in (entry, *entry.top):
                assert one.logprob == pytest.approx(expected[one.token_id].item(), abs=TOLERANCE)


def test_only_requests_with_one_salt_share_a_prefix(client, http):
    prompt = tiny.prompt(40, seed=1)
    cached = [client.complete(prompt, max_tokens=1, cache_salt=salt).usage.cached_prompt_tokens for salt in "aba"]
    assert cached == [0, 0, 32]
    assert client.complete(prompt, max_tokens=1).usage.cached_prompt_tokens == 0
    body = {"prompt": prompt, "max_tokens": 1, "cache_salt": "b"}
    assert (
        http.post("/v1/completions", body=body, cast_to=object)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    )


def test_the_samples_of_one_prompt_compute_its_full_pages_once(client):
    """They all come before the first step, and the prompt is longer than a step."""
    prompt = tiny.prompt(100, seed=2)
    client.pause()
    with ThreadPoolExecutor(8) as threads:
        samples = [threads.submit(client.complete, prompt, adapter="qv", max_tokens=2, seed=seed) for seed in range(8)]
        eventually(lambda: client.server_info().waiting_requests == 8)
        client.resume()
    assert sorted(sample.result().usage.cached_prompt_tokens for sample in samples) == [0, *[96] * 7]


def test_a_pause_freezes_requests_while_their_adapter_is_replaced(served, client, http):
    old = client.load_adapter("policy", "r4")
    expected = client.complete(PROMPT, adapter="policy", max_tokens=900, **GREEDY)
    running = client.generate(PROMPT, adapter="policy", max_tokens=900, **GREEDY)
    first = next(running)
    assert http.post("/pause?mode=keep&clear_cache=false", cast_to=object) == {"status": "paused"}

    body = {"lora_name": "policy", "lora_path": "r4b", "load_inplace": True}
    time.sleep(0.1)  # Tokens that wait for their stream's turn are counted by then.
    frozen_at = client.server_info().generated_tokens
    http.post("/v1/load_lora_adapter", body=body, cast_to=str)
    assert "Paused" in run("status", "--server", served.address, "--api-key", ADMIN).output
    assert http.get("/is_paused", cast_to=object) == {"is_paused": True}
    assert (client.server_info().running_requests, client.server_info().generated_tokens) == (1, frozen_at)

    assert run("resume", "--server", served.address, "--api-key", ADMIN).exit_code == 0
    answer = join([first, *running])
    assert (answer.token_ids, answer.adapter_digests) == (expected.token_ids, [old.digest])
    assert client.complete(PROMPT, adapter="policy", max_tokens=1).adapter_versions == [old.version + 1]


def test_who_may_pause_and_how(served, http):
    with Client(served.address, api_key=OWNER) as owner, refused("PERMISSION_DENIED", "manage all adapters"):
        owner.pause()
    with pytest.raises(openai.BadRequestError, match="mode must be keep"):
        http.post("/pause?mode=abort", cast_to=object)
    assert http.get("/is_paused", cast_to=object) == {"is_paused": False}


def test_a_paused_server_finishes_its_requests_when_it_is_stopped(tied):
    with Server(tied) as server, Client(server.address) as client, ThreadPoolExecutor(1) as thread:
        client.pause()
        waiting = thread.submit(client.complete, PROMPT, max_tokens=3, **GREEDY)
        eventually(lambda: client.server_info().waiting_requests == 1)
        server.process.send_signal(signal.SIGTERM)
        assert len(waiting.result().token_ids) == 3


@pytest.mark.parametrize("in_place", [True, False])
def test_a_trainers_versions_evict_no_other_adapter(client, tied, tmp_path, in_place):
    client.complete([5], adapter="r4", max_tokens=1)
    for step in range(6):
        name = "in place" if in_place else f"step {step}"
        client.upload_adapter(name, tiny.save_adapter(tied, tmp_path / str(step), seed=10 * (1 + in_place) + step))
        client.complete([5], adapter=name, max_tokens=1)
        if not in_place:
            client.unload_adapter(name)
    states = {adapter.name: adapter.state for adapter in client.list_adapters()}
    assert states["r4"] == pb.ADAPTER_STATE_ON_DEVICE


def test_trls_trainer_runs_against_a_server(tied):
    """Its ratio is of the trainer's probabilities to the server's, which are equal until the policy has changed."""
    if not (TRAINERS / "installed").exists():
        report_missing("TRL, which `make test` installs")
    command = [sys.executable, "-m", "scripts.rl.grpo", "--model", tied, "--steps", "5"]
    environment = os.environ | {"PYTHONPATH": str(TRAINERS), "OMP_NUM_THREADS": "1"}
    environment.pop("TRITON_INTERPRET", None)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    *steps, end = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"'))
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5]
    assert steps[0]["ratio"] == pytest.approx(1, abs=1e-3)
    assert end["stored_versions"] == 2  # One step of staleness is allowed.
