import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from transformers import AutoTokenizer

from lorakeet.clients import Client
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches, eventually, join, refused

PROMPT = tiny.prompt(21)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo 🦜"}]
ADAPTERS = ["", "r4", "r17", "qv", "r4b"]


@pytest.fixture(scope="module")
def oracles(tied, plain_adapters):
    return {name: tiny.load_peft(tied, name and plain_adapters / name) for name in ADAPTERS}


@pytest.fixture(scope="module")
def tokenizer(tied):
    return AutoTokenizer.from_pretrained(tied)


def mixed_requests(count, **options):
    return [(tiny.prompt(1 + 13 * i % 90, seed=i % 7), {"adapter": ADAPTERS[i % 5], **options}) for i in range(count)]


def test_a_mixed_batch_matches_peft(server, oracles):
    requests = mixed_requests(15, max_tokens=12, **SCORED)
    for (prompt, options), answer in zip(requests, ask_together(server, requests), strict=True):
        assert_matches(answer, prompt, oracles[options["adapter"]])
        assert [entry.top[0].token_id for entry in answer.logprobs] == answer.token_ids
        assert (answer.usage.prompt_tokens, answer.usage.generated_tokens) == (len(prompt), 12)
        assert answer.finish_reason == pb.FINISH_REASON_LENGTH
        assert len(answer.adapter_digests) == bool(options["adapter"])


@pytest.mark.parametrize("flags", [("--plans-in-flight", 1, "--kv-memory", "256KiB"), ("--kv-memory", "3MiB")])
def test_preemption_eviction_and_depth_change_no_token(server, tied, plain_adapters, oracles, flags):
    sampled = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.1, "ignore_eos": True}
    requests = mixed_requests(40, max_tokens=110, logprobs=1, **sampled)
    expected = ask_together(server, requests)
    with Server(tied, "--adapter-dir", plain_adapters, "--adapter-memory", "310KiB", *flags) as small:
        for _ in range(2):  # The second time, some prefixes are still cached.
            answers = ask_together(small, requests)
            assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    for (prompt, options), answer in zip(requests[:10], answers, strict=False):
        assert_matches(answer, prompt, oracles[options["adapter"]])


def test_the_prefix_cache_is_kept_apart_by_adapter(server, oracles):
    prompt = tiny.prompt(50, seed=99)
    for name, cached in (("r4", 0), ("r4", 48), ("r4b", 0), ("", 0), ("", 48)):
        answer = ask(server, prompt, adapter=name, max_tokens=3, logprobs=2, **GREEDY)
        assert answer.usage.cached_prompt_tokens == cached
        assert_matches(answer, prompt, oracles[name])
    scored = ask(server, prompt, max_tokens=0, prompt_logprobs=True)
    assert (len(scored.prompt_logprobs), len(scored.token_ids), scored.finish_reason) == (
        49,
        0,
        pb.FINISH_REASON_LENGTH,
    )
    assert_matches(scored, prompt, oracles[""])


def test_prompts_are_tokenized_as_transformers_does(server, tokenizer):
    with Client(server.address) as client:
        assert client.tokenize("the fox é") == tokenizer.encode("the fox é")
        assert client.tokenize("fox " * 3000) == tokenizer.encode("fox " * 3000)
        ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        assert client.tokenize(CHAT) == ids
        assert ids.count(tokenizer.bos_token_id) == 1
        assert client.detokenize(ids) == tokenizer.decode(ids)
    answer = ask(server, CHAT, max_tokens=40, logprobs=0, **GREEDY)
    assert answer.token_ids == ask(server, ids, max_tokens=40, **GREEDY).token_ids
    assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert b"".join(entry.token for entry in answer.logprobs).decode(errors="replace") == tokenizer.decode(
        answer.token_ids
    )


def test_penalties_and_bias_match_their_definitions(server, oracles):
    penalties = {"repetition_penalty": 1.7, "presence_penalty": -0.8, "frequency_penalty": 0.3}
    answer = ask(server, PROMPT, max_tokens=40, logit_bias={9: 2.5, 10: -math.inf}, logprobs=1, **penalties, **GREEDY)
    assert_matches(answer, PROMPT, oracles[""])
    tokens = [*PROMPT, *answer.token_ids]
    all_logits = oracles[""](torch.tensor([tokens])).logits[0].detach()
    for at in range(len(PROMPT), len(tokens)):
        logits, seen = all_logits[at - 1], torch.tensor(tokens[:at]).unique()
        logits[9], logits[10] = logits[9] + 2.5, -math.inf
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.7, logits[seen] * 1.7)
        counts = torch.tensor(tokens[len(PROMPT) : at], dtype=torch.int64).bincount(minlength=tiny.VOCAB)
        assert tokens[at] == (logits + 0.8 * (counts > 0) - 0.3 * counts).argmax()


@pytest.mark.parametrize("narrow", [{"temperature": 1e-38}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_the_narrowest_sampling_is_greedy(server, narrow):
    expected = ask(server, PROMPT, max_tokens=20, **GREEDY).token_ids
    assert ask(server, PROMPT, max_tokens=20, ignore_eos=True, **narrow).token_ids == expected


def test_extreme_settings_still_sample(server):
    for extreme in (
        {"temperature": 3e38},
        {"repetition_penalty": 1e-44},
        {"frequency_penalty": -3e38},
        {"top_k": 2**32 - 1},
    ):
        assert len(ask(server, PROMPT, max_tokens=5, ignore_eos=True, **extreme).token_ids) == 5


def test_seeds(server):
    draws = [
        ask(server, PROMPT, max_tokens=20, ignore_eos=True, seed=seed).token_ids
        for seed in (0, 0, 2**64 - 1, None, None)
    ]
    assert draws[0] == draws[1]
    assert len({tuple(draw) for draw in draws}) == 4


def test_stopping(server, tokenizer):
    ends = {"logit_bias": {tiny.EOS: 100}, "max_tokens": 6, "temperature": 0}
    stopped = ask(server, PROMPT, **ends)
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([tiny.EOS], "", pb.FINISH_REASON_STOP)
    assert ask(server, PROMPT, keep_special_tokens=True, **ends).text == "</s>"
    assert ask(server, PROMPT, ignore_eos=True, **ends).token_ids == [tiny.EOS] * 6
    assert list(ask(server, PROMPT, min_tokens=3, **ends).token_ids).index(tiny.EOS) == 3

    letters = {
        "logit_bias": dict.fromkeys(tokenizer.convert_tokens_to_ids(list("abcdefgh")), 50),
        "seed": 1,
        "max_tokens": 40,
    }
    whole = ask(server, PROMPT, **letters)
    stop, token = whole.text[11:14], whole.token_ids[5]
    cut = ask(server, PROMPT, stop=["never", stop], **letters)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], pb.FINISH_REASON_STOP)
    assert cut.usage.generated_tokens == len(cut.token_ids) == whole.text.index(stop) + 3
    assert ask(server, PROMPT, stop=[whole.text[-2:] + "!"], **letters).text == whole.text
    assert len(ask(server, PROMPT, stop=list("abcdefgh"), min_tokens=7, **letters).token_ids) == 7
    assert (
        ask(server, PROMPT, stop_token_ids=[token], **letters).token_ids
        == whole.token_ids[: list(whole.token_ids).index(token) + 1]
    )


def test_the_context_ends_a_request(server, oracles):
    prompt = tiny.prompt(tiny.CONTEXT - 3)
    answer = ask(server, prompt, logprobs=1, **GREEDY)
    assert (len(answer.token_ids), answer.finish_reason) == (3, pb.FINISH_REASON_LENGTH)
    assert_matches(answer, prompt, oracles[""])


def request(**fields):
    return pb.GenerateRequest(**{"prompt": {"tokens": {"ids": [5]}}} | fields)


BAD_REQUESTS = [
    (pb.GenerateRequest(), "empty"),
    (request(prompt={"tokens": {}}), "empty"),
    (request(prompt={"text": ""}), "empty"),
    (request(prompt={"chat": {}}), "empty"),
    (request(prompt={"chat": {"messages": [{"parts": [{"text": "x"}]}]}}), "role"),
    (request(prompt={"tokens": {"ids": [5] * tiny.CONTEXT}}), "too long"),
    (request(prompt={"text": "x" * 5_000_000}), "too long"),
    (request(prompt={"tokens": {"ids": [tiny.VOCAB]}}), "vocabulary"),
    (request(prompt={"text": "x", "images": [b"x"]}), "image"),
    (request(prompt={"chat": {"messages": [{"role": "user", "parts": [{"image": b""}]}]}}), "image"),
    *((request(sampling={name: math.nan}), name) for name in ("temperature", "top_p", "min_p", "presence_penalty")),
    (request(sampling={"temperature": -1}), "temperature"),
    (request(sampling={"top_p": 1.5}), "top_p"),
    (request(sampling={"repetition_penalty": 0}), "repetition_penalty"),
    (request(sampling={"logit_bias": {1: math.nan}}), "logit_bias"),
    (request(sampling={"logit_bias": {9999: 1}}), "logit_bias"),
    (request(logprobs=1_000_000), "logprobs"),
    (request(stopping={"max_tokens": 0}), "max_tokens"),
    (request(stopping={"max_tokens": 2, "min_tokens": 3}), "min_tokens"),
    (request(stopping={"stop": [""]}), "stop"),
    (request(stopping={"stop_token_ids": [9999]}), "stop_token_ids"),
    (request(adapter="r4", blend=[{"name": "qv", "weight": 1}]), "not both"),
    (request(blend=[{"name": "qv", "weight": math.nan}]), "finite"),
]


def test_bad_requests_name_the_cause_and_leave_other_streams_alone(server):
    cases = [(message, "INVALID_ARGUMENT", cause) for message, cause in BAD_REQUESTS]
    cases += [(request(adapter=name), "NOT_FOUND", name[:9]) for name in ("missing", "../r4", "é" * 99_999)]
    cases.append((request(prompt={"embeddings": {}}), "INVALID_ARGUMENT", "embeddings"))
    options = {"adapter": "r4", "max_tokens": 1500, **GREEDY}
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor() as threads:
        bystander = threads.submit(ask, server, PROMPT, **options)
        for message, status, cause in cases:
            with pytest.raises(grpc.RpcError) as caught:
                list(InferenceServiceStub(channel).Generate(message))
            assert caught.value.code().name == status, cause
            assert cause in caught.value.details()
    assert bystander.result().token_ids == ask(server, PROMPT, **options).token_ids


def test_cancelling_and_deadlines_stop_the_work(server):
    with Client(server.address) as client, Client(server.address, timeout=0.15) as hurried:
        for _ in client.generate(PROMPT, adapter="r4", request_id="left", **GREEDY):
            break
        with refused("DEADLINE_EXCEEDED"):
            join(hurried.generate(PROMPT, request_id="late", **GREEDY))
        eventually(lambda: client.server_info().running_requests == 0)
    for name in ("left", "late"):
        assert int(server.wait_for(f"'{name}'.* ended CANCELLED.* (\\d+) generated")[1]) < tiny.CONTEXT - len(PROMPT)


def test_many_logprobs_fit_a_default_client(server):
    message = request(
        prompt={"tokens": {"ids": tiny.prompt(1500)}}, logprobs=256, prompt_logprobs=True, stopping={"max_tokens": 1}
    )
    with grpc.insecure_channel(server.address) as channel:
        answer = join(InferenceServiceStub(channel).Generate(message))
    assert answer.ByteSize() > 4 << 20
    assert {len(entry.top) for entry in answer.prompt_logprobs} == {256}


def test_health_reflection_and_server_info(server, tied):
    from grpc_health.v1 import health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

    with grpc.insecure_channel(server.address) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "lorakeet.v1.AdapterService" in database.get_services()
        assert database.FindFileContainingSymbol("lorakeet.v1.InferenceService").package == "lorakeet.v1"
        info = InferenceServiceStub(channel).GetServerInfo(pb.GetServerInfoRequest())
    assert (info.model, info.max_context_tokens) == (str(tied), tiny.CONTEXT)
    assert info.executors[0].pid != server.process.pid
    assert info.executors[0].kernels.startswith(("portable", "avx", "neon", "triton"))
