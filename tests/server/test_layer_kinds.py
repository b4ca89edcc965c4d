"""Windows and recurrent states through a real server, in so little memory that pages and states are always reused."""

import os
import re
import signal
import urllib.request
from dataclasses import dataclass

import pytest

from lorakeet.clients import Client
from scripts.server import Server
from tests.server.test_speculation import save_eagle
from tests.support import families, tiny
from tests.support.calls import GREEDY, ask, ask_together, assert_matches, eventually, join

FLAGS = "--metrics-listen", "127.0.0.1:0", "--device", "cpu"  # The sizes here are those of the native kernels.
SHARDED = "--tensor-parallel", 2, "--pipeline-parallel", 2
OPTIONS = GREEDY | {"logprobs": 2}
# With so few likely tokens, text repeats itself often, and not always.
REPETITIVE = {"logit_bias": {40: 9, 41: 9, 42: 9}, "ignore_eos": True, "temperature": 0.5, "seed": 1, "logprobs": 1}
REPETITIVE_PROMPT = [40, 41, 42, 41, 40] * 7
LAYER_PAGE_BYTES = 16 * 2 * 2 * 32 * 4  # of a seeded model: tokens, keys and values, heads, padded size, float32
SLIDING = families.SLIDING
FULL = families.FULL

BASES = {
    "mistral": lambda folder: tiny.save_model(folder, "Mistral", sliding_window=40),
    "gemma3": lambda folder: families.save("gemma3_text", folder, sliding_window=40),
    "qwen3_5": lambda folder: families.save("qwen3_5_text", folder),
}
# A pipeline's first stage has one layer: in Gemma 3 no full one, and in Qwen3.5 none with pages.
SERVERS = {
    "gemma3": ("gemma3", "--kv-memory", "360KiB"),
    "qwen3_5": ("qwen3_5", "--kv-memory", "800KiB"),
    "mistral": ("mistral", "--kv-memory", "144KiB"),
    "gemma3 sharded": ("gemma3", "--kv-memory", "150KiB", *SHARDED, "--pipeline-layers", "1,2"),
    "qwen3_5 sharded": ("qwen3_5", "--kv-memory", "320KiB", *SHARDED, "--pipeline-layers", "1,3"),
}


@dataclass
class Served:
    server: Server
    oracle: object

    def cached_tokens(self, prompt):
        """Checks an answer to the prompt, and returns how much of the prompt was cached."""
        answer = ask(self.server, prompt, max_tokens=6, **OPTIONS)
        assert_matches(answer, prompt, self.oracle)
        return answer.usage.cached_prompt_tokens


def metric(server, name):
    address = server.wait_for(r"Metrics are at (\S+)\.\n")[1]
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    return float(re.search(rf"^lorakeet_{name} (\S+)", text, re.M)[1])


@pytest.fixture(scope="module", params=SERVERS)
def served(request, tmp_path_factory):
    family, *flags = SERVERS[request.param]
    base = BASES[family](tmp_path_factory.mktemp(family))
    flags += ["--max-context", 400, "--max-batch-tokens", 56, "--speculate", "ngram", *FLAGS]
    with Server(base, *flags) as server:
        yield Served(server, tiny.load_model(base))
        assert "Traceback" not in server.log


def test_a_repeated_prompt_and_a_next_turn_hit_the_prefix_cache(served):
    prompt = tiny.prompt(300, seed=1)
    assert served.cached_tokens(prompt) == 0
    assert served.cached_tokens(prompt) == 288
    assert served.cached_tokens(prompt + tiny.prompt(40, seed=2)) == 288


def test_a_shared_system_prompt_hits(served):
    system = tiny.prompt(70, seed=3)
    cached = [served.cached_tokens(system + tiny.prompt(30, seed)) for seed in range(4, 7)]
    assert cached[0] == 0
    assert cached[2] == 64


@pytest.mark.parametrize("served", ["gemma3", "qwen3_5", "mistral"], indirect=True)
def test_preempted_requests_lose_nothing(served):
    prompts = [tiny.prompt(length, seed=length) for length in (3, 16, 49)]
    answers = ask_together(served.server, [(prompt, OPTIONS | {"max_tokens": 330}) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_matches(answer, prompt, served.oracle)
    assert metric(served.server, "preemptions_total") > 0
    eventually(lambda: metric(served.server, "kv_pages_in_use") == 0)


def test_drafts_that_are_partly_rejected(served):
    for _ in range(2):  # The second starts from the prefix cache.
        answer = ask(served.server, REPETITIVE_PROMPT, max_tokens=120, **REPETITIVE)
        assert_matches(answer, REPETITIVE_PROMPT, served.oracle)
    assert 0 < metric(served.server, "accepted_draft_tokens_total") < metric(served.server, "drafted_tokens_total")


@pytest.mark.parametrize("served", ["gemma3", "qwen3_5"], indirect=True)
def test_a_stream_crosses_a_killed_executor(served):
    with Client(served.server.address, timeout=280) as client:
        executor = client.server_info().executors[0]
        stream = client.generate(REPETITIVE_PROMPT, max_tokens=360, **REPETITIVE)
        first = next(stream)
        os.kill(executor.pid, signal.SIGKILL)
        assert_matches(join([first, *stream]), REPETITIVE_PROMPT, served.oracle)


def test_gemma_3_serves_8000_tokens_in_a_fraction_of_the_memory(tmp_path):
    pattern = {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL], "sliding_window": 512}
    base = families.save("gemma3_text", tmp_path, **pattern, max_position_embeddings=8192, attn_logit_softcapping=None)
    full_pages = 8000 // 16
    memory = 6 * full_pages * LAYER_PAGE_BYTES * 3 // 10
    prompt = tiny.prompt(8000)
    flags = "--kv-memory", memory, "--max-context", 8100, "--max-batch-tokens", 4096
    with Server(base, *flags, *FLAGS) as server:
        first = ask(server, prompt, max_tokens=4, **OPTIONS)
        again = ask(server, prompt, max_tokens=4, **OPTIONS)
        assert metric(server, "kv_pages") == full_pages * 3 // 10
    assert_matches(first, prompt, tiny.load_model(base))
    assert again.usage.cached_prompt_tokens == 7984
    assert again.logprobs == first.logprobs


def test_a_draft_model_keeps_full_pages_beside_a_model_that_has_only_windows(tmp_path):
    base = tiny.save_model(tmp_path / "base", "Mistral", sliding_window=20, num_hidden_layers=7)
    save_eagle(tiny.save_model(tmp_path / "twin", num_hidden_layers=7), tmp_path / "draft", [40, 41])
    options = OPTIONS | {"max_tokens": 200, "logit_bias": {40: 50, 41: 50}, "frequency_penalty": 0.2}
    flags = "--speculate", tmp_path / "draft", "--max-context", 400, "--kv-memory", 8 * 10 * LAYER_PAGE_BYTES
    with Server(base, *flags, *FLAGS) as server:
        answer = ask(server, REPETITIVE_PROMPT, **options)
        assert 0 < metric(server, "accepted_draft_tokens_total") < metric(server, "drafted_tokens_total")
    assert_matches(answer, REPETITIVE_PROMPT, tiny.load_model(base))
