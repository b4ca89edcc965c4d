"""Every adapter form against PEFT, all in flight at once, on each back end."""

import os

import pytest
import torch

from lorakeet.clients import Client
from scripts.server import Server
from tests.support import forms, interpreter, tiny
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches, refused


@pytest.fixture(scope="module", params=["tied", "untied"])
def saved(request, tmp_path_factory):
    base, root = request.getfixturevalue(request.param), tmp_path_factory.mktemp("forms")
    return base, root, forms.save_forms(base, root)


@pytest.fixture(scope="module")
def native(saved):
    with Server(saved[0], "--adapter-dir", saved[1], "--max-batch-tokens", 100) as server:
        yield server


def check_all(server, saved, max_tokens):
    base, _, all_forms = saved
    cases = {"": forms.Form(tiny.load_model(base)), **all_forms}
    requests = [(form.prompt, SCORED | {"adapter": name, "max_tokens": max_tokens}) for name, form in cases.items()]
    failures = []
    for (name, form), answer in zip(cases.items(), ask_together(server, requests), strict=True):
        try:
            assert_matches(answer, form.prompt, form.oracle)
        except AssertionError as error:
            failures.append(f"{name}: {str(error)[:80]}")
    assert not failures


def test_each_fixture_differs_from_the_base_model(saved):
    base, prompt = tiny.load_model(saved[0]), forms.Form(None).prompt
    for name, form in saved[2].items():
        change = tiny.logprobs(form.oracle, prompt)[:, : tiny.VOCAB] - tiny.logprobs(base, prompt)
        assert change.abs().max() > 0.1, name


def test_native(saved, native):
    check_all(native, saved, max_tokens=20)


def test_reference(saved):
    with Server(saved[0], "--adapter-dir", saved[1], "--kernels", "reference") as server:
        check_all(server, saved, max_tokens=2)


def test_sharded(saved):
    tied = saved[0].name.startswith("tied")
    flags = ("--tensor-parallel", 2, "--pipeline-parallel", 2) if tied else ("--tensor-parallel", 4)
    with Server(saved[0], "--adapter-dir", saved[1], "--max-batch-tokens", 100, *flags) as server:
        check_all(server, saved, max_tokens=4)


@pytest.mark.timeout(900)
def test_triton(saved, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(interpreter.SITE), prepend=os.pathsep)
    base, root, all_forms = saved
    if not torch.cuda.is_available():
        # The interpreter takes seconds for each form, so each base gets half of them.
        names = [name for name in all_forms if name != "rank512"]
        on_tied = {name for name in names[::2] if "bias" not in name} | {"tied_lora", "saved_tied"}
        all_forms = {name: all_forms[name] for name in names if (name in on_tied) == base.name.startswith("tied")}
    with Server(base, "--adapter-dir", root, "--kernels", "triton") as server:
        if torch.cuda.is_available():
            check_all(server, saved, max_tokens=8)
            return
        # A few at a time, so that no call outlasts its deadline.
        for first in range(0, len(all_forms), 6):
            check_all(server, (base, root, dict(list(all_forms.items())[first : first + 6])), max_tokens=1)


def test_added_tokens_exist_only_for_their_adapter(saved, native):
    anything = {"temperature": 1e6, "max_tokens": 600, "ignore_eos": True, "seed": 1, "logprobs": 0}
    own, base, other = ask_together(
        native, [([5], anything | {"adapter": name}) for name in ("added_saved", "", "dora")]
    )
    assert max(own.token_ids) >= tiny.VOCAB
    assert max(*base.token_ids, *other.token_ids) < tiny.VOCAB
    with refused("INVALID_ARGUMENT", "300", "outside the vocabulary"):
        ask(native, [300], adapter="dora")
    with Client(native.address) as client:
        assert client.tokenize("<new2><new0>", adapter="new_embeddings") == [1, 302, 300]
        assert client.detokenize([301], adapter="new_embeddings") == "<new1>"
        assert max(client.tokenize("<new2>")) < tiny.VOCAB


def test_alora_without_its_invocation_is_the_base_model(saved, native):
    prompt = tiny.prompt(20, seed=5)
    assert_matches(ask(native, prompt, adapter="alora", max_tokens=3, **SCORED), prompt, tiny.load_model(saved[0]))


def test_alora_shares_the_bases_prefix_up_to_its_invocation(saved, native):
    before = tiny.prompt(40, seed=6)
    prompt = [*before, *forms.INVOCATION, *tiny.prompt(30, seed=7)]
    ask(native, prompt, max_tokens=1)
    first, second = (ask(native, prompt, adapter="alora", max_tokens=4, logprobs=2, **GREEDY) for _ in range(2))
    assert (first.usage.cached_prompt_tokens, second.usage.cached_prompt_tokens) == (32, 64)
    for answer in (first, second):
        assert_matches(answer, prompt, saved[2]["alora"].oracle)
    # A later invocation makes the same tokens the base model's.
    longer = [*prompt, *forms.INVOCATION]
    assert_matches(
        ask(native, longer, adapter="alora", max_tokens=2, logprobs=2, **GREEDY), longer, saved[2]["alora"].oracle
    )


BLENDS = [
    {"rank1": 0.7, "rslora": -0.4, "patterns": 1.3},
    {"both_tables": 0.5, "head": -1.0},
    {"rank512": 0.25, "rank1": 0.0, "embedding": 2.0},
]


def test_blends_equal_pefts_concatenation(saved, native):
    base, root, _ = saved
    prompt = tiny.prompt(18)
    requests = [(prompt, SCORED | {"blend": blend, "max_tokens": 4}) for blend in BLENDS]
    *answers, _ = ask_together(native, [*requests, (prompt, {"adapter": "dora", "max_tokens": 8})])
    with Client(native.address) as client:
        digests = {adapter.name: adapter.digest for adapter in client.list_adapters()}
    for blend, answer in zip(BLENDS, answers, strict=True):
        oracle = tiny.load_peft(base, root / next(iter(blend)))
        for name in blend:
            oracle.load_adapter(root / name, name)
        oracle.add_weighted_adapter([*blend], [*blend.values()], "blend", combination_type="cat")
        oracle.set_adapter("blend")
        assert_matches(answer, prompt, oracle.eval())
        assert answer.adapter_digests == [digests[name] for name in blend]


def test_a_blend_scales_lora_bias_too(saved, native):
    prompt, oracle = tiny.prompt(12), tiny.load_peft(saved[0], saved[1] / "lora_bias")
    with torch.no_grad():
        for name, parameter in oracle.named_parameters():
            parameter *= -0.5 if "lora_B" in name else 1
    assert_matches(ask(native, prompt, blend={"lora_bias": -0.5}, max_tokens=2, **SCORED), prompt, oracle)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("dora", "DoRA"),
        ("alora", "aLoRA"),
        ("saved_norms", "modules_to_save"),
        ("added_bare", "added tokens"),
        ("token_rows", "trainable_token_indices"),
    ],
)
def test_forms_without_a_weighted_sum_are_refused(native, name, form):
    with refused("INVALID_ARGUMENT", name, form):
        ask(native, [5], blend={"rank1": 1, name: 1})
