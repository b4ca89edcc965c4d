"""Mixtures of experts through a real server, with every layout in flight at once, against transformers and PEFT."""

import functools
import os
import re
import signal
import subprocess
import urllib.request

import pytest
from click.testing import CliRunner

from lorakeet.cli import main
from lorakeet.clients import Client
from scripts.server import LORAKEET, Server
from tests.support import mixtures, tiny
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches, errors, join

PROMPT = tiny.prompt(21)
SERVERS = [
    ("mixtral", ()),
    ("qwen3_moe", ("--tensor-parallel", 4, "--expert-parallel", 2)),
    ("qwen3_5_moe", ("--expert-parallel", 2)),
    ("lfm2_moe", ("--tensor-parallel", 2, "--expert-parallel", "--pipeline-parallel", 2)),
    ("gpt_oss", ("--tensor-parallel", 2)),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        base = mixtures.save(family, tmp_path_factory.mktemp(family))
        root = tmp_path_factory.mktemp("adapters")
        return base, root, mixtures.save_adapters(base, root)

    return save


@pytest.mark.parametrize(("family", "flags"), SERVERS, ids=dict(SERVERS))
def test_every_layout_in_one_batch(saved, family, flags):
    base, root, oracles = saved(family)
    with Server(base, "--adapter-dir", root, "--max-batch-tokens", 100, *flags) as server:
        answers = ask_together(server, [(PROMPT, SCORED | {"adapter": name, "max_tokens": 4}) for name in oracles])
    for answer, (name, oracle) in zip(answers, oracles.items(), strict=True):
        assert errors(answer, PROMPT, oracle).max() < 2e-3, name
        assert not name or errors(answer, PROMPT, oracles[""]).max() > 0.1, name


def test_the_prefix_cache_preemption_and_a_crash_change_nothing(saved):
    base, root, oracles = saved("qwen3_moe")
    names = ["", "peft", "layout2", "layout10"]
    long = GREEDY | {"max_tokens": 300, "logprobs": 1}
    flags = ("--adapter-dir", root, "--kv-memory", "1MiB", "--max-batch-tokens", 32, "--metrics-listen", "127.0.0.1:0")
    with Server(base, *flags) as server, Client(server.address) as client:
        alone = [ask(server, PROMPT, adapter=name, **long) for name in names]
        for answer, name in zip(alone, names, strict=True):
            assert_matches(answer, PROMPT, oracles[name])
        ask(server, PROMPT, adapter="peft", max_tokens=1)
        cached = ask(server, PROMPT, adapter="peft", **long)
        assert (cached.usage.cached_prompt_tokens, cached.logprobs) == (16, alone[1].logprobs)

        crowded = ask_together(server, [(PROMPT, long | {"adapter": name}) for name in names])
        assert [answer.logprobs for answer in crowded] == [answer.logprobs for answer in alone]
        metrics = server.wait_for(r"Metrics are at (\S+)\.\n")[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics) as page:
            assert re.search(r"^lorakeet_preemptions_total [1-9]", page.read().decode(), re.M)

        executor = client.server_info().executors[0].pid
        stream = client.generate(PROMPT, adapter="peft", **long)
        first = next(stream)
        os.kill(executor, signal.SIGKILL)
        assert join([first, *stream]).logprobs == alone[1].logprobs
        assert client.server_info().executor_restarts == 1


def test_check_counts_experts_and_compares_with_peft(saved):
    base, root, _ = saved("mixtral")
    command = ["adapters", "check", str(root / "peft"), "--model", str(base), "--against-peft"]
    done = subprocess.run([*LORAKEET, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "model.layers.*.mlp.experts.*.up_proj: rank 17, scale 0.4706 (12 of 12 experts)" in done.stdout
    assert "PEFT" in done.stdout.splitlines()[-1]


def test_expert_parallel_needs_a_number_from_somewhere(tied):
    result = CliRunner().invoke(main, ["serve", "--expert-parallel", "--model", str(tied)])
    assert result.exit_code == 2
    assert "needs a number of executors" in result.output
