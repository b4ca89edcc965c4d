"""Drafts change nothing but the speed."""

import json
import os
import re
import shutil
import signal
import urllib.request
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.clients import Client
from lorakeet.common.errors import StartupError
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from scripts.server import Server
from tests.support import local, tiny, vision
from tests.support.calls import GREEDY, ask, assert_matches, join
from tests.support.eagle import draft_logits, save_eagle

METRICS = "--metrics-listen", "127.0.0.1:0"
# With so few likely tokens, text repeats itself often, and not always.
FEW = {"logit_bias": {40: 9, 41: 9, 42: 9}, "ignore_eos": True}
PROMPT = [40, 41, 42, 41, 40] * 7


def drafted_and_accepted(server):
    address = server.wait_for(r"Metrics are at (\S+)\.\n")[1]
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    return [
        float(re.search(rf"^lorakeet_{name}_tokens_total (\S+)", text, re.M)[1])
        for name in ("drafted", "accepted_draft")
    ]


@pytest.fixture(scope="module")
def ngram(tied, plain_adapters):
    with Server(tied, "--adapter-dir", plain_adapters, "--speculate", "ngram", *METRICS) as running:
        yield running


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0, "temperature": 0, "frequency_penalty": 0.05},
        {"seed": 0, "temperature": 0, "adapter": "r17", "logprobs": 2, "frequency_penalty": 0.05},
        {"seed": 1, "temperature": 0.6, "adapter": "r4", "repetition_penalty": 1.1, "frequency_penalty": 0.02},
        {"seed": 2, "min_tokens": 30, "stop": "FFG"},
    ],
)
def test_ngram_output_is_the_same_token_for_token(ngram, server, options):
    options = options | FEW | {"max_tokens": 150, "request_id": "same"}
    for _ in range(2):  # The second hits the prefix cache.
        with_drafts, without = (ask(one, PROMPT, **options) for one in (ngram, server))
        for answer in (with_drafts, without):
            answer.ClearField("timing")
        assert with_drafts == without
    drafted, accepted = drafted_and_accepted(ngram)
    assert 0 < accepted < drafted


def test_sampling_keeps_the_models_distribution(ngram, tied):
    """The second token is always the one that a draft is checked against."""
    ids, count, oracle, before = [40, 41, 42], 900, tiny.load_model(tied), drafted_and_accepted(ngram)
    prompt = [token for a in ids for b in ids for c in ids for token in (a, b, c)]

    def chances(tokens):
        return tiny.logprobs(oracle, tokens)[-1, ids].softmax(0).tolist()

    expected = {
        (a, b, c): p * q * r
        for a, p in zip(ids, chances(prompt), strict=True)
        for b, q in zip(ids, chances([*prompt, a]), strict=True)
        for c, r in zip(ids, chances([*prompt, a, b]), strict=True)
    }
    with Client(ngram.address) as client:
        options = {"max_tokens": 5, "logit_bias": dict.fromkeys(ids, 50)}
        seen = Counter(
            tuple(join(client.generate(prompt, seed=seed, **options)).token_ids[:3]) for seed in range(count)
        )
    assert all(abs(seen[tokens] - count * p) <= 4 * (count * p) ** 0.5 + 1 for tokens, p in expected.items())
    drafted, accepted = (after - earlier for after, earlier in zip(drafted_and_accepted(ngram), before, strict=True))
    assert count / 10 < accepted < drafted - count / 10


def test_ngram_on_convolutions_across_a_crash(tmp_path):
    base = vision.save_lfm2(tmp_path)
    with Server(base, "--speculate", "ngram", *METRICS) as server, Client(server.address) as client:
        first = next(stream := client.generate(PROMPT, max_tokens=900, seed=1, logprobs=1, temperature=0.5, **FEW))
        os.kill(client.server_info().executors[0].pid, signal.SIGKILL)
        assert_matches(join([first, *stream]), PROMPT, tiny.load_model(base))
        drafted, accepted = drafted_and_accepted(server)
    assert 0 < accepted < drafted


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)


def to_authors_layout(folder, target):
    config = json.loads((folder / "config.json").read_text())
    target.mkdir()
    ids = {"eagle_aux_hidden_state_layer_ids": config["eagle_aux_hidden_state_layer_ids"]}
    more = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": config["draft_vocab_size"]}
    tiny.edit_json(target / "config.json", **config["transformer_layer_config"] | more, eagle_config=ids)
    tensors = {key.replace("layers.0", "midlayer"): t for key, t in load_file(folder / "model.safetensors").items()}
    torch.save({key: tensor for key, tensor in tensors.items() if "embed" not in key}, target / "pytorch_model.bin")
    return target


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eagle_aux_hidden_state_layer_ids": [0, 6]},
        {"norm_before_residual": True, "norm_before_fc": True},
        {"fc_norm": True, "norm_output": True},
    ],
)
def test_the_draft_models_logits_match_speculators(deep, tmp_path, options):
    kept = list(range(7, 290, 3))
    draft, folder = save_eagle(deep, tmp_path / "draft", kept, **options), tmp_path / "draft"
    if not any("norm" in option for option in options):
        folder = to_authors_layout(folder, tmp_path / "authors")
    drafting = replace(local.SMALL, draft_model=str(folder), draft_tokens=8)
    runner = LocalExecutor(ModelSpec.from_pretrained(deep), "auto", "cpu", "float32", drafting).runner
    seen, logits = [], runner.model.eagle.logits
    runner.model.eagle.logits = lambda *arguments: seen.append(logits(*arguments).clone()) or seen[-1]

    tokens, target = tiny.prompt(20), tiny.load_model(deep)
    pages = [(0, page, page) for page in range(4)]
    runner.execute(Plan(0, 0, [], [Admission(0, tokens, 20, Sampling())], pages, [Chunk(0, 0, 0, 9, 0, 0)]))
    plan = Plan(0, 0, chunks=[Chunk(0, 0, 9, 11, 0, 1)], proposals={0: 3})
    for accepted in (0, 1):  # The second step has one right guess, and a wrong one.
        result = runner.execute(plan).result()
        tokens, guesses = tokens + result.tokens[0][: accepted + 1], result.proposals[0]
        expected = draft_logits(
            draft, target, tokens, options.get("eagle_aux_hidden_state_layer_ids", (2, 3, 4)), guesses
        )
        assert (torch.cat(seen[-3:]).cpu() - expected).abs().max() < 2e-3
        assert guesses == [kept[index] for index in expected.argmax(1)]
        right, last = int(tiny.logprobs(target, tokens)[-1].argmax()), len(tokens) - 1
        writes = [(0, last + 1, right), (0, last + 2, 0)]
        plan = Plan(0, 0, chunks=[Chunk(0, 0, last, 3, 0, 3)], token_writes=writes, proposals={0: 3})


@pytest.mark.parametrize("flags", [(), ("--tensor-parallel", 2, "--pipeline-parallel", 2)], ids=["whole", "sharded"])
def test_eagle_output_is_the_models_own(deep, tmp_path, flags):
    save_eagle(deep, tmp_path / "draft", [40, 41])
    adapter = tiny.save_adapter(deep, tmp_path / "adapter")
    flags += "--adapter", f"a={adapter}", "--speculate", to_authors_layout(tmp_path / "draft", tmp_path / "authors")
    with Server(deep, "--max-batch-tokens", 16, *flags, *METRICS) as server:
        answer = ask(
            server,
            PROMPT,
            adapter="a",
            max_tokens=120,
            logprobs=1,
            logit_bias={40: 50, 41: 50},
            frequency_penalty=0.2,
            **GREEDY,
        )
        drafted, accepted = drafted_and_accepted(server)
    assert 0 < accepted < drafted
    assert_matches(answer, PROMPT, oracle := tiny.load_peft(deep, adapter))
    scores = tiny.logprobs(oracle, [*PROMPT, *answer.token_ids])[len(PROMPT) - 1 : -1, 40:42]
    chosen = torch.nn.functional.one_hot(torch.tensor(answer.token_ids) - 40, 2)
    assert (scores - 0.2 * (chosen.cumsum(0) - chosen)).argmax(1).equal(chosen.argmax(1))


def test_a_draft_for_another_model_stops_start_up(deep, tied, tmp_path):
    save_eagle(deep, tmp_path / "draft", [40, 41])
    with pytest.raises(StartupError, match="reads the layers"):
        read_draft(str(tmp_path / "draft"), ModelSpec.from_pretrained(tied))
    with pytest.raises(StartupError, match="one Llama layer"):
        read_draft(str(shutil.copytree(deep, tmp_path / "plain")), ModelSpec.from_pretrained(deep))
