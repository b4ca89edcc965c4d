"""Requests to the text half of a multimodal checkpoint, and the adapters that are particular to a family, on ranks."""

import base64
import re
import subprocess

import pytest
import torch

from lorakeet.protos import inference_pb2 as pb
from scripts.server import LORAKEET, Server
from tests.support import families, tiny, training
from tests.support.calls import SCORED, ask, ask_together, assert_matches, refused
from tests.support.gateway import Gateway
from tests.support.training import train

PER_LAYER = "embed_tokens_per_layer"
ADDED = [300, 301]
PROMPT = [*tiny.prompt(12), 41, 5, 299, 6, 11]
IMAGE = b"never decoded"


def assert_all_match(server, oracles):
    prompts = {name: [*PROMPT, *ADDED, 7] if name.startswith("added") else PROMPT for name in oracles}
    requests = [(prompt, SCORED | {"adapter": name, "max_tokens": 1}) for name, prompt in prompts.items()]
    for name, answer in zip(oracles, ask_together(server, requests), strict=True):
        assert_matches(answer, prompts[name], oracles[name])


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return families.save("gemma4", tmp_path_factory.mktemp("gemma4"))


@pytest.fixture(scope="module")
def adapter_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def text_half(gemma4, adapter_dir):
    with Server(gemma4, "--adapter-dir", adapter_dir, "--tensor-parallel", 2) as server:
        yield server


def test_the_per_layer_table_on_two_ranks(gemma4, adapter_dir, text_half):
    decoder = {"target_modules": r".*language_model.*\.up_proj"}
    forms = {
        "dora": {"target_modules": [PER_LAYER], "use_dora": True},
        "saved": decoder | {"modules_to_save": [PER_LAYER], "trainable_token_indices": [41, 299]},
        "rows": decoder | {"trainable_token_indices": {PER_LAYER: [299, 5]}},
        "added_rows": decoder | {"trainable_token_indices": {"embed_tokens": ADDED, PER_LAYER: [41, ADDED[1]]}},
        "added_lora": {"target_modules": [PER_LAYER], "trainable_token_indices": ADDED},
    }
    oracles = {}
    for name, options in forms.items():
        model = tiny.load_model(gemma4, len(ADDED) if name.startswith("added") else 0)
        oracles[name] = train(model, adapter_dir / name, **options)
    assert_all_match(text_half, oracles)


@pytest.mark.parametrize("prompt", ["What is <image>?", [5, 6], [{"role": "user", "content": "What is this?"}]])
def test_an_image_is_refused_by_the_models_name(gemma4, text_half, prompt):
    with refused("INVALID_ARGUMENT", f"only the text half of {gemma4} is served", "images or audio"):
        ask(text_half, prompt, images=[IMAGE])


def test_the_gateway_passes_that_refusal_on(gemma4, text_half):
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"}}
    with Gateway(text_half.address) as gateway:
        answer = gateway.ask(
            "/v1/chat/completions", {"model": str(gemma4), "messages": [{"role": "user", "content": [part]}]}
        )
    assert answer.status == 400
    assert f"only the text half of {gemma4} is served" in answer.error["message"]


def test_a_model_with_per_layer_inputs_takes_no_embeddings(text_half):
    prompt = pb.Prompt(embeddings=pb.Tensor(shape=[2, 104], data=bytes(2 * 104 * 4)))
    with refused("INVALID_ARGUMENT", "takes no prompt as embeddings", "token's id"):
        ask(text_half, prompt)


def test_qwen3_5s_own_modules_on_two_ranks(tmp_path):
    base = families.save("qwen3_5", tmp_path / "base")
    root = tmp_path / "adapters"
    ranges = {"target_modules": ["in_proj_q", "in_proj_v", "q_proj"], "rank_pattern": {"in_proj_v": 3}}
    oracles = {
        "blocks": train(
            tiny.load_model(base), root / "blocks", modules_to_save=["linear_attn", "q_proj"], bias="lora_only"
        ),
        "ranges": train(training.qwen3_5_as_tinker_has_it(base), root / "ranges", use_dora=True, **ranges),
    }
    with Server(base, "--adapter-dir", root, "--tensor-parallel", 2) as server:
        assert_all_match(server, oracles)


@pytest.mark.parametrize("family", ["granite", "gemma2"])
def test_given_embeddings_are_scaled_as_transformers_scales_them(family, tmp_path):
    base = families.save(family, tmp_path)
    values = torch.randn(6, 104, generator=torch.Generator().manual_seed(0)) / 4
    with torch.no_grad():
        expected = tiny.load_model(base)(inputs_embeds=values[None]).logits[0, -1].log_softmax(-1)
    prompt = pb.Prompt(embeddings=pb.Tensor(shape=values.shape, data=values.numpy().tobytes()))
    with Server(base) as server:
        (entry,) = ask(server, prompt, max_tokens=1, logprobs=5, temperature=0, ignore_eos=True).logprobs
    assert [one.logprob for one in entry.top] == pytest.approx(expected.topk(5).values.tolist(), abs=2e-3)


def test_check_compares_a_wrapper_with_peft(gemma4, tmp_path):
    options = {"target_modules": "all-linear", "trainable_token_indices": ADDED}
    train(tiny.load_model(gemma4, len(ADDED)), tmp_path, **options)
    command = [*LORAKEET, "adapters", "check", tmp_path, "--model", gemma4, "--against-peft"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "model.layers.*.per_layer_input_gate: rank 4, scale 2 (6 of 6 layers)" in done.stdout, done.stderr
    assert "never run" in done.stdout
    difference_from_peft = float(re.search(r"largest (\S+),", done.stdout)[1])
    effect_of_adapter = float(re.search(r"up to (\S+)\)", done.stdout)[1])
    assert difference_from_peft < 2e-3 < effect_of_adapter
