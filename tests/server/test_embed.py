"""Embed, and prompts given as embeddings."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel

from lorakeet.clients import Client
from lorakeet.protos import inference_pb2 as pb
from scripts.server import Server
from tests.support import families, tiny
from tests.support.calls import GREEDY, ask, join, refused
from tests.support.commands import try_suggested_command
from tests.support.tools import need

PROMPTS = [tiny.prompt(length) for length in (1, 17, 130, 130)]


@torch.no_grad()
def hidden_states(model, tokens):
    return model(input_ids=torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0]


def as_prompt(values, shape=None):
    return pb.Prompt(embeddings=pb.Tensor(shape=shape or values.shape, data=values.detach().numpy().tobytes()))


@pytest.mark.parametrize("adapter", ["", "r17"])
def test_a_causal_model_beside_generation(server, tied, plain_adapters, adapter):
    states = [hidden_states(tiny.load_peft(tied, adapter and plain_adapters / adapter), p) for p in PROMPTS]
    with Client(server.address) as client, ThreadPoolExecutor() as threads:
        beside = threads.submit(ask, server, [5], max_tokens=200, **GREEDY)
        last = client.embed(PROMPTS, adapter=adapter)
        mean = client.embed(PROMPTS, adapter=adapter, pooling="mean", normalize=True)
    assert (torch.tensor(last) - torch.stack([rows[-1] for rows in states])).abs().max() < 2e-3
    assert (
        torch.tensor(mean) - torch.stack([rows.mean(0) / rows.mean(0).norm() for rows in states])
    ).abs().max() < 2e-4
    assert beside.result().token_ids == ask(server, [5], max_tokens=200, **GREEDY).token_ids


@pytest.mark.parametrize(
    ("name", "changes"), [("qwen3_5_text", {}), ("gemma3_text", {"use_bidirectional_attention": True})]
)
def test_recurrent_and_sliding_layers(tmp_path, name, changes):
    base = families.save(name, tmp_path, **changes)
    with Server(base, "--max-batch-tokens", 50) as server, Client(server.address) as client:
        served = torch.tensor(client.embed(PROMPTS, pooling="mean"))
    oracle = tiny.load_model(base)
    assert (served - torch.stack([hidden_states(oracle, prompt).mean(0) for prompt in PROMPTS])).abs().max() < 2e-3


def test_bad_inputs(server):
    with Client(server.address) as client:
        for inputs, cause in (
            ([], "0 prompts"),
            (["a", [5] * 3000], "inputs[1]: the prompt is too long"),
            ([""], "empty"),
        ):
            with refused("INVALID_ARGUMENT", cause):
                client.embed(inputs)
        with refused("NOT_FOUND"):
            client.embed(["a"], adapter="missing")


def test_start_up_suggests_embedding_if_the_model_cannot_generate(tied, tmp_path):
    need("curl")
    base = shutil.copytree(tied, tmp_path / "base")
    tiny.edit_json(base / "config.json", is_causal=False)
    with Server(base, "--http", "127.0.0.1:0") as server:
        assert json.loads(try_suggested_command(server))["data"][0]["embedding"]


def test_a_bidirectional_model_without_a_head(tmp_path):
    causal = tiny.save_model(
        tmp_path / "causal", "Ministral", sliding_window=9, layer_types=["sliding_attention", "full_attention"]
    )
    tiny.edit_json(causal / "config.json", is_causal=False)
    adapter = tiny.save_adapter(causal, tmp_path / "adapter")
    AutoModel.from_pretrained(causal).save_pretrained(shutil.copytree(causal, tmp_path / "bare"))
    prompts = [*PROMPTS, PROMPTS[-1][:70]]
    with Server(tmp_path / "bare", "--adapter", f"a={adapter}", "--max-batch-tokens", 20) as server:
        with Client(server.address) as client:
            vectors = {
                folder: torch.tensor(client.embed(prompts, adapter=name))
                for name, folder in (("", None), ("a", adapter))
            }
        with refused("INVALID_ARGUMENT", "Embed"):
            ask(server, [5])
    for folder, served in vectors.items():
        oracle = tiny.load_peft(causal, folder)
        assert (served - torch.stack([hidden_states(oracle, prompt).mean(0) for prompt in prompts])).abs().max() < 2e-3
    assert (hidden_states(oracle, prompts[-1])[0] - hidden_states(oracle, prompts[-2])[0]).abs().max() > 0.1


def test_prompts_given_as_embeddings(server, tied, plain_adapters):
    oracle, torch_options = tiny.load_peft(tied, plain_adapters / "r4"), {"do_sample": False, "min_new_tokens": 8}
    for seed in (0, 1, 1):  # The second must not hit the first's pages, and the third hits the second's.
        values = torch.randn(70, 104, generator=torch.Generator().manual_seed(seed)) / 5
        answer = ask(
            server, as_prompt(values), adapter="r4", max_tokens=8, min_tokens=8, temperature=0, repetition_penalty=2
        )
        expected = oracle.generate(
            inputs_embeds=values[None], max_new_tokens=8, repetition_penalty=2.0, **torch_options
        )
        assert answer.token_ids == expected[0].tolist()
    assert answer.usage.cached_prompt_tokens == 64
    with Client(server.address) as client:
        assert client.embed([as_prompt(oracle.get_input_embeddings().weight[[5, 6]])]) == client.embed([[5, 6]])
        for prompt, cause in (
            (as_prompt(values[:, :100]), "[tokens, 104]"),
            (as_prompt(values[:0]), "[tokens, 104]"),
            (as_prompt(values, [71, 104]), "bytes"),
            (as_prompt(values.log()), "NaN"),
            (as_prompt(torch.zeros(2049, 104)), "too long"),
        ):
            with refused("INVALID_ARGUMENT", cause):
                join(client.generate(prompt))
