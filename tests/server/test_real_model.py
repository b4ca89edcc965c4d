"""SmolLM2-135M-Instruct, with the bundled adapters and a random one of rank 16."""

import json

import pytest
import torch
from peft import PeftModel

from lorakeet.cli.demo import ADAPTERS, MODEL
from lorakeet.loading.spec import ModelSpec
from scripts.bench import to_gguf
from scripts.bench.tenants import write_adapters
from scripts.server import Server
from tests.support import exports, tiny
from tests.support.calls import SCORED, ask, ask_together, assert_matches, errors

TEXT = [504, 3365, 6354, 16438, 27003, 690, 260, 23790, 2767, 30, 1249, 359, 346, 1834, 47, 339, 744, 876, 30, 198]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return ADAPTERS | {
        "random": write_adapters(ModelSpec.from_pretrained(MODEL), tmp_path_factory.mktemp("real"), 1) / "a0"
    }


def serve(adapters, *flags):
    return Server(MODEL, *(f"--adapter={name}={folder}" for name, folder in adapters.items()), *flags)


def with_adapters(adapters, dtype):
    model = PeftModel.from_pretrained(tiny.load_model(MODEL, dtype=dtype), adapters["json"], "json")
    for name, folder in adapters.items():
        model.load_adapter(folder, name)
    return model.eval()


def only(model, name):
    return lambda input_ids: model(input_ids=input_ids, adapter_names=[name or "__base__"])


def mixed_batch(server, adapters):
    requests = [(TEXT[at:] * 2, SCORED | {"adapter": name, "max_tokens": 8}) for at, name in enumerate(["", *adapters])]
    return [
        (options["adapter"], prompt, answer)
        for (prompt, options), answer in zip(requests, ask_together(server, requests), strict=True)
    ]


@pytest.mark.parametrize("flags", [(), ("--max-batch-tokens", 7)])
def test_float32_matches_peft(adapters, flags):
    with serve(adapters, "--dtype", "float32", *flags) as server:
        answers = mixed_batch(server, adapters)
    oracle = with_adapters(adapters, torch.float32)
    for name, prompt, answer in answers:
        assert_matches(answer, prompt, only(oracle, name))


def test_the_default_dtype_is_as_exact_as_transformers_in_bfloat16(adapters):
    with serve(adapters) as server:
        answers = mixed_batch(server, adapters)
        reply = ask(
            server, [{"role": "user", "content": "What do owls eat?"}], adapter="json", temperature=0, max_tokens=90
        )
    assert set(json.loads(reply.text)) == {"topic", "facts"}
    exact, rounded = (with_adapters(adapters, dtype) for dtype in (torch.float32, torch.bfloat16))
    for name, prompt, answer in answers:
        tokens = [*prompt, *answer.token_ids]
        theirs = tiny.logprobs(only(rounded, name), tokens) - tiny.logprobs(only(exact, name), tokens)
        for entry in (*answer.prompt_logprobs, *answer.logprobs):
            del entry.top[:]
        assert (
            errors(answer, prompt, only(exact, name)).mean() <= theirs[range(len(tokens) - 1), tokens[1:]].abs().mean()
        )


def test_exports_to_other_formats_give_the_same_text(tmp_path):
    spec, question = ModelSpec.from_pretrained(MODEL), [{"role": "user", "content": "Name 12 kinds of owl."}]
    to_gguf.write_base(spec, tmp_path / "model.gguf")  # with the tokenizer inside
    answers = []
    for model in (MODEL, exports.to_mistral(spec.folder, tmp_path / "mistral"), tmp_path / "model.gguf"):
        with Server(model, "--adapter", f"pirate={ADAPTERS['pirate']}", "--dtype", "float32") as server:
            answers.append(ask(server, question, adapter="pirate", temperature=0, max_tokens=80))
    assert answers[0].text.startswith("Arr")
    assert len({(answer.text, answer.usage.prompt_tokens, answer.finish_reason) for answer in answers}) == 1
