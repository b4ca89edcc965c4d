"""A reply that goes on from what its client has received is the reply that was never broken."""

import asyncio
import json

import grpc
import pytest

from lorakeet.clients import AsyncClient, Client
from lorakeet.protos import inference_pb2 as pb
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import GREEDY, SCORED, ask, assert_matches
from tests.support.gateway import Gateway
from tests.support.relay import BrittleRelay, assert_same_answer, assert_survives_every_break, resumed
from tests.support.schemas import DIGIT, WORD, record

PROMPT = tiny.prompt(20)
SAMPLED = {"adapter": "r4", "max_tokens": 24, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "top_p": 0.9}


@pytest.mark.parametrize(
    "options",
    [
        SAMPLED,
        SAMPLED | PENALTIES | {"logprobs": 2, "prompt_logprobs": True},
        {"blend": {"r4": 0.5, "qv": 1}, "min_tokens": 12, "max_tokens": 40, "logit_bias": {tiny.EOS: 30}},
        {"json_schema": record(town=WORD, day=DIGIT), "max_tokens": 200},
        {"regex": "(fox|dog){6}é🦜", "adapter": "r17"},
    ],
    ids=["unseeded", "penalties and scores", "a blend with min_tokens", "a schema", "a regex"],
)
def test_a_stream_that_breaks_after_every_message_is_whole(server, options):
    assert_survives_every_break(server, PROMPT, **options)


def test_a_stop_string_may_span_a_break(server):
    options = {"regex": "a1b2c3d4e5", "max_tokens": 30}
    assert assert_survives_every_break(server, PROMPT, stop=["2c3d4", "1b2x"], **options).text == "a1b"


def test_a_stream_that_its_caller_has_resumed_survives_more_breaks(server):
    whole = ask(server, PROMPT, **SAMPLED)
    point = pb.ResumePoint(header=whole.header, token_ids=whole.token_ids[:5])
    with BrittleRelay(server) as relay, Client(relay.addresses, timeout=200) as client:
        rest = client.complete(PROMPT, resume=point, **SAMPLED)
    assert len(relay.requests) > 1
    assert rest.token_ids == whole.token_ids[5:]


def test_any_token_is_a_point_to_resume_from_and_the_rest_is_pefts(server, tied, plain_adapters):
    options = SAMPLED | {"logprobs": 2}
    whole = ask(server, PROMPT, **options)
    for count in range(len(whole.token_ids)):
        rest = resumed(server, PROMPT, options, whole.header, whole.token_ids[:count])
        assert (rest.token_ids, rest.header) == (whole.token_ids[count:], whole.header)
        assert whole.text.endswith(rest.text)
        assert rest.usage.generated_tokens == len(whole.token_ids)
    assert_matches(rest, [*PROMPT, *whole.token_ids[:-1]], tiny.load_peft(tied, plain_adapters / "r4"))


def test_a_prompts_scores_go_on_where_they_broke(server):
    options = SCORED | {"max_tokens": 0}
    whole = ask(server, PROMPT, **options)
    for count in (7, len(PROMPT) - 1):
        rest = resumed(server, PROMPT, options, whole.header, [], scores=count)
        expected = [entry.logprob for entry in whole.prompt_logprobs[count:]]
        assert [entry.logprob for entry in rest.prompt_logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_resumed_reply_is_speculated_too(tied):
    with Server(tied, "--speculate", "ngram") as server:
        assert_survives_every_break(server, PROMPT * 3, max_tokens=30, **GREEDY)


def test_the_async_client_and_the_gateway_resume(server):
    async def generate(addresses):
        async with AsyncClient(addresses) as client:
            return await client.complete(PROMPT, seed=5, **SAMPLED)

    expected = ask(server, PROMPT, seed=5, **SAMPLED)
    body = {"model": "r4", "prompt": PROMPT, "seed": 5, "max_tokens": 24, "ignore_eos": True}
    with BrittleRelay(server) as relay, Gateway(relay.addresses[0], "--server", relay.addresses[1]) as gateway:
        assert_same_answer(asyncio.run(generate(relay.addresses)), expected)
        assert json.loads(gateway.ask("/v1/completions", body).body)["choices"][0]["text"] == expected.text
        assert "Traceback" not in gateway.log


def test_the_tokens_of_another_server_are_not_counted(server):
    whole = ask(server, PROMPT, **SAMPLED)
    with Client(server.address) as client:
        before = client.server_info().generated_tokens
        resumed(server, PROMPT, SAMPLED, whole.header, whole.token_ids[:20])
        assert client.server_info().generated_tokens == before + 4


def test_a_bad_point_is_refused_by_cause(server):
    header = ask(server, PROMPT, **SAMPLED).header
    other_adapter = pb.ReplyHeader(seed=1, adapter_digests=["0" * 64], adapter_versions=[0])
    letters = ask(server, PROMPT, regex="ab").token_ids
    for status, cause, options, given_header, tokens in [
        ("INVALID_ARGUMENT", "which has a seed", {}, pb.ReplyHeader(), []),
        ("INVALID_ARGUMENT", "another seed", {"seed": header.seed ^ 1}, header, []),
        ("INVALID_ARGUMENT", "1 digests, for 0 adapters", {"adapter": ""}, header, []),
        ("NOT_FOUND", "not known by the digest", {}, other_adapter, []),
        ("INVALID_ARGUMENT", "resume.token_ids", {}, header, [tiny.VOCAB]),
        ("INVALID_ARGUMENT", "nothing to resume", {"max_tokens": 2}, header, [5, 6]),
        ("INVALID_ARGUMENT", "nothing to resume", {"ignore_eos": False}, header, [tiny.EOS, 5]),
        ("INVALID_ARGUMENT", "nothing to resume", {"stop": ["ab"]}, header, letters),
        ("INVALID_ARGUMENT", "nothing is left", {"regex": "ab"}, header, letters),
        ("INVALID_ARGUMENT", "do not fit the regex", {"regex": "xyz"}, header, letters),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            resumed(server, PROMPT, SAMPLED | options, given_header, tokens)
        assert caught.value.code().name == status
        assert cause in caught.value.details()
