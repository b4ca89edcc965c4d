"""Tables that were cut to the tokenizer, saved poolings and other trainers' files, through a real server."""

import shutil

import pytest
import torch

from lorakeet.clients import Client
from scripts.server import Server
from tests.support import local, tiny, trainers
from tests.support.calls import SCORED, ask, ask_together, assert_matches, refused

PADDING = 20
TABLES = ["embed_tokens", "lm_head"]
WITH_TABLES = {"target_modules": ["q_proj", *TABLES]}
CUT = {
    "bare": {},
    "saved": {"modules_to_save": TABLES},
    "lora": WITH_TABLES,
    "lora_alone": WITH_TABLES | {"save_options": trainers.ONLY_UPDATES},
    "embedding_lora": {"target_modules": ["embed_tokens"], "save_options": trainers.ONLY_UPDATES},
    "dora": WITH_TABLES | {"use_dora": True},
    "head_bias": {"target_modules": ["lm_head"], "lora_bias": True},
    "rows": {"trainable_token_indices": [5, 299], "save_options": {"save_embedding_layers": True}},
}
PROMPT = [299, 5, *tiny.prompt(14)]


@pytest.fixture(scope="module", params=["tied", "untied on two ranks"])
def padded(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("padded")
    is_tied = request.param == "tied"
    base = tiny.save_model(root / "base", vocab_size=tiny.VOCAB + PADDING, tie_word_embeddings=is_tied)
    if not is_tied:
        trainers.add_pooling(base, "Normalize", pooling_mode_mean_tokens=True)
    for seed, (name, options) in enumerate(CUT.items()):
        tiny.save_adapter(base, root / "adapters" / name, seed, added_tokens=-PADDING, **options)
    with Server(base, "--adapter-dir", root / "adapters", "--tensor-parallel", 1 if is_tied else 2) as server:
        server.base = base
        server.adapters = root / "adapters"
        server.default_pooling = "last" if is_tied else "mean"
        yield server


def test_cut_tables_match_peft_on_the_resized_base(padded):
    answers = ask_together(padded, [(PROMPT, SCORED | {"adapter": name, "max_tokens": 5}) for name in CUT])
    for name, answer in zip(CUT, answers, strict=True):
        assert_matches(answer, PROMPT, tiny.load_peft(padded.base, padded.adapters / name, -PADDING))


def test_dropped_ids_are_never_read_or_sampled(padded):
    anything = {"temperature": 1e6, "max_tokens": 150, "ignore_eos": True, "seed": 1}
    choices = [{}, {"adapter": "bare"}, {"blend": {"bare": 0.5, "lora_alone": 0.5}}]
    base, *cut = ask_together(padded, [([5], anything | choice) for choice in choices])
    assert max(base.token_ids) >= tiny.VOCAB
    assert max(token for answer in cut for token in answer.token_ids) < tiny.VOCAB
    with refused("INVALID_ARGUMENT", "outside the vocabulary"):
        ask(padded, [tiny.VOCAB], adapter="bare")


@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_cut_tables_on_the_other_kernels(tmp_path, kernels):
    base = tiny.save_model(tmp_path / "base", vocab_size=tiny.VOCAB + PADDING)
    adapter = tiny.save_adapter(base, tmp_path / "adapter", added_tokens=-PADDING, **CUT["dora"])
    expected = local.expected(tiny.load_peft(base, adapter, -PADDING))
    assert (local.score(base, adapter, kernels=kernels) - expected).abs().max() < 2e-3


def test_other_formats_can_be_uploaded_and_loaded(padded, tmp_path):
    peft = tiny.save_adapter(padded.base, tmp_path / "peft")
    trainers.to_llama_cpp(peft, padded.adapters / "gguf", "llama")
    trainers.to_mistral_finetune(peft, padded.adapters / "consolidated")
    with Client(padded.address) as client:
        digest = client.upload_adapter("peft", peft).digest
        for name in ("gguf", "consolidated"):
            assert client.upload_adapter("copy", padded.adapters / name).digest == digest
            assert client.load_adapter("copy", name).digest == digest
            assert ask(padded, PROMPT, adapter=name, max_tokens=1).adapter_digests == [digest]
        torch.save({"base_model.model.model.norm.weight": torch.ones(104)}, peft / "non_lora_trainables.bin")
        assert client.upload_adapter("peft", peft).digest != digest


def test_pooling_is_the_requests_then_the_adapters_then_the_models(padded, tmp_path):
    plain = tiny.save_adapter(padded.base, tmp_path / "plain")
    oracle = tiny.load_peft(padded.base, plain)
    hidden = oracle(input_ids=torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1][0]
    expected = {"mean": hidden.mean(0), "last": hidden[-1]}

    with Client(padded.address) as client:

        def upload(name, *modules, **pooling):
            folder = trainers.add_pooling(shutil.copytree(plain, tmp_path / name), *modules, **pooling)
            return client.upload_adapter(name, folder)

        def pools_by(adapter, **options):
            vector = torch.tensor(client.embed([PROMPT], adapter=adapter, **options)[0])
            return [name for name in expected if (vector - expected[name]).abs().max() < 2e-3]

        client.upload_adapter("plain", plain)
        upload("flag", pooling_mode_mean_tokens=True, pooling_mode_max_tokens=False)
        upload("string", pooling_mode="lasttoken")
        assert "'max'" in upload("max", pooling_mode_max_tokens=True).warnings[-1]
        upload("two", pooling_mode=["mean", "cls"])
        upload("dense", "Dense", pooling_mode="mean")

        assert pools_by("plain") == [padded.default_pooling]
        assert pools_by("flag") == ["mean"]
        assert pools_by("string") == ["last"]
        assert pools_by("flag", pooling="last") == ["last"]
        assert pools_by("max", pooling="mean") == ["mean"]
        for adapter, cause in (("max", "'max'"), ("two", "mean+cls"), ("dense", "Dense")):
            with refused("UNIMPLEMENTED", cause):
                pools_by(adapter)
        with refused("UNIMPLEMENTED", "mean or lasttoken"):
            client.embed([PROMPT], blend={"flag": 0.5, "string": 0.5})
