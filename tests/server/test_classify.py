"""Classifiers and reward models on the generating base, against PEFT."""

import asyncio
import json
import shutil

import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lorakeet.clients import AsyncClient, Client
from scripts.server import Server
from tests.support import families, tiny
from tests.support.calls import GREEDY, SCORED, TOLERANCE, assert_matches, join, refused
from tests.support.commands import run, try_suggested_command
from tests.support.tools import need

PAD = 9
MOODS = {0: "sad", 1: "calm", 2: "glad 🦜"}
HEAD = "base_model.model.score.weight"
# By name: the head's settings, and PEFT's options.
CLASSIFIERS = {
    "mood": ({"id2label": MOODS}, {}),
    "reward": ({"num_labels": 1}, {"target_modules": "all-linear", "use_dora": True}),
    "topics": ({"num_labels": 5, "problem_type": "multi_label_classification", "pad_token_id": 7}, {"r": 17}),
}
PROMPTS = [tiny.prompt(70), [5], [5, 6, PAD, PAD], [5, PAD, 6, 7], [PAD, PAD]]


def save_classifier(base, folder, settings, options):
    """Returns PEFT's model of it, as it loads again."""
    torch.manual_seed(len(folder.name))
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], "task_type": "SEQ_CLS"} | options)
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(base, **settings), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.06 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if settings.keys() != {"num_labels"}:
        model.config.save_pretrained(folder)
    return PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(base, **settings), folder)


@torch.no_grad()
def assert_logits_match(results, prompts, oracle):
    for result, tokens in zip(results, prompts, strict=True):
        expected = oracle(input_ids=torch.tensor([tokens])).logits[0]
        assert list(result.logits) == pytest.approx(expected.tolist(), abs=TOLERANCE)


@pytest.fixture(scope="module")
def base(tied, tmp_path_factory):
    return tiny.rewritten(tied, tmp_path_factory.mktemp("padded") / "base", pad_token_id=PAD)


@pytest.fixture(scope="module")
def served(base, plain_adapters, tmp_path_factory):
    root = shutil.copytree(plain_adapters, tmp_path_factory.mktemp("classifiers") / "root")
    oracles = {name: save_classifier(base, root / name, *given) for name, given in CLASSIFIERS.items()}
    flags = "--adapter-dir", root, "--max-batch-tokens", 48, "--http", "127.0.0.1:0"
    with Server(base, *flags) as server, Client(server.address) as server.client:
        server.root = root
        server.oracles = oracles
        yield server
        assert "Traceback" not in server.log


def test_classifiers_share_batches_with_generation_and_match_peft(served, base):
    async def scenario():
        async with AsyncClient(served.address) as client:
            return await asyncio.gather(*(client.classify(PROMPTS, adapter=name) for name in CLASSIFIERS))

    running = served.client.generate(PROMPTS[0], adapter="r4", max_tokens=300, **SCORED)
    first = next(running)
    mood, reward, topics = responses = asyncio.run(scenario())
    assert_matches(join([first, *running]), PROMPTS[0], tiny.load_peft(base, served.root / "r4"))
    for name, response in zip(CLASSIFIERS, responses, strict=True):
        assert_logits_match(response.results, PROMPTS, served.oracles[name])

    assert (mood.labels, reward.labels) == (list(MOODS.values()), ["LABEL_0"])
    for response, activation in [(mood, torch.nn.Softmax(0)), (reward, torch.sigmoid), (topics, torch.sigmoid)]:
        for result in response.results:
            logits = torch.tensor(result.logits)
            assert list(result.probabilities) == pytest.approx(activation(logits).tolist())
            assert result.label == response.labels[logits.argmax()]


def test_a_family_with_a_softcap_and_a_pad_of_zero(tmp_path):
    base = families.save("gemma3_text", tmp_path / "base", final_logit_softcapping=2.0)
    oracle = save_classifier(base, tmp_path / "reward", {"num_labels": 1}, {})
    prompts = [tiny.prompt(30), [5, 6, 0]]
    with Server(base, "--adapter", f"reward={tmp_path / 'reward'}") as server, Client(server.address) as client:
        assert_logits_match(client.classify(prompts, adapter="reward").results, prompts, oracle)
        assert len(json.loads(try_suggested_command(server))["logits"]) == 1


def test_start_up_suggests_classifying_if_the_first_adapter_is_a_classifier(served):
    need("curl")
    (result,) = json.loads(try_suggested_command(served))["data"]
    assert result["label"] in MOODS.values()


def test_the_route_the_client_and_the_command_agree(served, base):
    chat = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "jumps"}]
    tokens = AutoTokenizer.from_pretrained(base).apply_chat_template(chat)["input_ids"]
    (of_chat,) = served.client.classify([chat], adapter="reward").results
    assert_logits_match([of_chat], [tokens], served.oracles["reward"])
    of_texts = served.client.classify(["the fox", "jumps"], adapter="mood").results

    url = served.wait_for(r"OpenAI's API is at (\S+)/v1\.\n")[1]
    with openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)) as http:
        moods = http.post("/classify", body={"model": "mood", "input": ["the fox", "jumps"]}, cast_to=object)
        body = {"model": "reward", "messages": chat, "use_activation": False}
        rewards = http.post("/classify", body=body, cast_to=object)
    assert moods["data"] == [
        {"index": index, "label": result.label, "probs": pytest.approx(result.probabilities[:]), "num_classes": 3}
        for index, result in enumerate(of_texts)
    ]
    assert rewards["data"][0]["probs"] == pytest.approx(of_chat.logits[:])

    printed = run("classify", "the fox", "jumps", "--adapter", "mood", "--server", served.address).output
    assert [json.loads(line)["label"] for line in printed.splitlines()] == [result.label for result in of_texts]


def test_each_kind_of_adapter_refuses_the_others_work_by_cause(served):
    client = served.client
    with refused("INVALID_ARGUMENT", "'mood' has a classification head, so it cannot generate"):
        join(client.generate([5], adapter="mood", **GREEDY))
    with refused("INVALID_ARGUMENT", "cannot be blended", "classification head"):
        join(client.generate([5], blend={"mood": 1, "r4": 1}))
    for name, subject in [("r4", "adapter 'r4'"), ("base", "the base model")]:
        with refused("INVALID_ARGUMENT", f"{subject} has no classification head"):
            client.classify([[5]], adapter=name)
    with refused("INVALID_ARGUMENT", "inputs has 0"):
        client.classify([], adapter="mood")


def change_head(change):
    def edit(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        save_file(tensors | {HEAD: change(tensors[HEAD])}, folder / "adapter_model.safetensors")

    return edit


def change_settings(**fields):
    return lambda folder: tiny.edit_json(folder / "config.json", **fields)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (change_head(lambda head: head[:, 1:].clone()), "score.weight has the shape"),
        (change_head(lambda head: head * torch.nan), "NaN"),
        (change_settings(id2label={0: "a", 1: "b"}), "has 3 labels, but id2label"),
        (change_settings(id2label=["a"]), "id2label in config.json is wrong"),
        (change_settings(problem_type="ranking"), "problem_type in config.json is wrong"),
    ],
)
def test_a_broken_head_is_refused(served, tmp_path, edit, cause):
    folder = shutil.copytree(served.root / "mood", tmp_path / "broken")
    edit(folder)
    with refused("INVALID_ARGUMENT", cause):
        served.client.upload_adapter("broken", folder)


def test_a_digest_covers_the_head_and_its_labels_but_no_other_adapters_config(served, base, tmp_path):
    folder = shutil.copytree(served.root / "mood", tmp_path / "changed")
    digests = {
        served.client.load_adapter("changed", "mood").digest,
        served.client.upload_adapter("changed", folder).digest,
    }
    assert len(digests) == 1
    for edit in (change_head(lambda head: 2 * head), change_settings(id2label=MOODS | {0: "blue"})):
        edit(folder)
        digests.add(served.client.upload_adapter("changed", folder).digest)
    assert len(digests) == 3

    linked = shutil.copytree(served.root / "qv", served.root / "linked")
    (linked / "config.json").symlink_to(base / "config.json")
    assert served.client.load_adapter("a", "linked").digest == served.client.load_adapter("b", "qv").digest
