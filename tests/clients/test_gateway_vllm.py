"""vLLM's routes and fields, blends, and each reply's receipt, through the openai package and a real server."""

import json

import openai
import pytest
from transformers import AutoTokenizer

import lorakeet
from lorakeet.clients import Client
from tests.support import tiny
from tests.support.calls import TOLERANCE, ask
from tests.support.gateway import Gateway

TEXT = "the quick brown fox, é"
QUESTION = [{"role": "user", "content": "the fox"}]
BEGUN = [*QUESTION, {"role": "assistant", "content": "the lazy"}]
BLEND = {"r17": 0.5, "r4": -0.25}
SPELLED_BLEND = "r17=0.5,r4=-0.25"


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server.address) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log


@pytest.fixture(scope="module")
def api(gateway):
    with gateway.sdk() as api:
        yield api


@pytest.fixture(scope="module")
def tokenizer(tied):
    return AutoTokenizer.from_pretrained(tied)


def post(gateway, path, **body):
    answer = gateway.ask(path, body)
    assert answer.status == 200, answer.body
    return json.loads(answer.body)


def complete(api, prompt=TEXT, model="r4", stream=False, **fields):
    body = {"max_tokens": 4, "temperature": 0, "ignore_eos": True} | fields
    return api.completions.create(model=model, prompt=prompt, stream=stream, extra_body=body)


def chat(api, messages=QUESTION, model="r4", stream=False, **fields):
    body = {"max_tokens": 4, "temperature": 0, "ignore_eos": True} | fields
    return api.chat.completions.create(model=model, messages=messages, stream=stream, extra_body=body)


def chat_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def test_version_and_models(gateway, api, server, tied):
    assert json.loads(gateway.ask("/version", method="GET").body) == {"version": lorakeet.__version__}
    with Client(server.address) as client:
        context = client.server_info().max_context_tokens
    base, adapter, *_ = api.models.list()
    assert (base.id, base.root, base.parent, base.max_model_len) == (str(tied), str(tied), None, context)
    assert (adapter.id, adapter.root, adapter.parent, adapter.max_model_len) == ("qv", "qv", str(tied), context)
    assert api.models.retrieve("base").root == str(tied)
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("missing")


@pytest.mark.parametrize("add_special_tokens", [True, False])
@pytest.mark.parametrize("model", ["base", "r4", SPELLED_BLEND])
def test_tokenize_and_detokenize(gateway, tokenizer, model, add_special_tokens):
    ids = tokenizer.encode(TEXT, add_special_tokens=add_special_tokens)
    options = {"add_special_tokens": add_special_tokens, "return_token_strs": True}
    assert post(gateway, "/tokenize", model=model, prompt=TEXT, **options) == {
        "count": len(ids),
        "max_model_len": tiny.CONTEXT,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post(gateway, "/detokenize", model=model, tokens=ids) == {"prompt": tokenizer.decode(ids)}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ],
)
def test_a_chat_is_tokenized_as_it_is_run(gateway, api, tokenizer, fields, options):
    expected = chat_ids(tokenizer, BEGUN, **options)
    assert post(gateway, "/tokenize", messages=BEGUN, **fields)["tokens"] == expected
    assert chat(api, BEGUN, return_token_ids=True, **fields).prompt_token_ids == expected
    with_bos = chat(api, BEGUN, return_token_ids=True, add_special_tokens=True, **fields)
    assert with_bos.prompt_token_ids == [tokenizer.bos_token_id, *expected]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "missing"}, 404, "missing"),
        ("/tokenize", {"prompt": "a", "model": "r4=1,missing=1"}, 404, "missing"),
        ("/tokenize", {"prompt": "a", "model": "r4=nan"}, 400, "finite weight"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [tiny.VOCAB]}, 400, "outside the vocabulary"),
        ("/v1/completions", {"prompt": "a", "model": "r4", "blend": BLEND}, 400, "must name the base"),
        ("/v1/completions", {"prompt": "a", "prompt_logprobs": -1}, 400, "prompt_logprobs"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"grammar": "not one"}}, 400, "grammar"),
    ],
)
def test_refusals_have_a_cause_and_a_request_id(gateway, path, body, status, cause):
    answer = gateway.ask(path, body, headers={"x-request-id": "mine"})
    assert answer.status == status
    assert cause in answer.error["message"]
    assert answer.headers["x-request-id"] == "mine"


def test_truncation_keeps_an_end_and_bos(api, tokenizer):
    bos, *ids = tokenizer.encode(TEXT)

    def kept(prompt, **fields):
        reply = complete(api, prompt, truncate_prompt_tokens=4, return_token_ids=True, **fields)
        assert reply.usage.prompt_tokens == 4
        return reply.choices[0].prompt_token_ids

    assert kept(TEXT) == [bos, *ids[-3:]]
    assert kept(TEXT, truncation_side="right") == [bos, *ids[:3]]
    assert kept(TEXT, add_special_tokens=False) == kept(ids) == ids[-4:]
    whole_chat = chat_ids(tokenizer, QUESTION, add_generation_prompt=True)
    assert chat(api, truncate_prompt_tokens=4, return_token_ids=True).prompt_token_ids == whole_chat[-4:]


@pytest.mark.parametrize(
    ("count", "side", "kept"), [(4, "left", slice(-3, None)), (4, "right", slice(3)), (1, "right", slice(0))]
)
def test_an_echo_has_what_truncation_left_of_the_text(api, tokenizer, count, side, kept):
    echoed = complete(api, truncate_prompt_tokens=count, truncation_side=side, echo=True, max_tokens=0)
    assert echoed.choices[0].text == tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)[kept])


def test_an_embedding_keeps_its_start_and_may_be_a_chat(gateway, tokenizer):
    def vector(**body):
        return post(gateway, "/v1/embeddings", model="r4", **body)["data"][0]["embedding"]

    assert vector(input=TEXT, truncate_prompt_tokens=4) == pytest.approx(vector(input=tokenizer.encode(TEXT)[:4]))
    assert vector(messages=QUESTION) == pytest.approx(vector(input=chat_ids(tokenizer, QUESTION)), abs=1e-5)


def test_prompt_logprobs_are_pefts(api, tied, plain_adapters, tokenizer):
    oracle = tiny.load_peft(tied, plain_adapters / "r4")
    completion = complete(api, prompt_logprobs=2, logprobs=0).choices[0]
    assert [len(top) for top in completion.logprobs.top_logprobs] == [1] * 4
    cases = [
        (completion.prompt_logprobs, tokenizer.encode(TEXT)),
        (chat(api, prompt_logprobs=2).prompt_logprobs, chat_ids(tokenizer, QUESTION, add_generation_prompt=True)),
    ]
    for (first, *positions), ids in cases:
        assert first is None
        for position, token, expected in zip(positions, ids[1:], tiny.logprobs(oracle, ids)[:-1], strict=True):
            best = expected.topk(2).indices.tolist()
            scores = {int(id_): entry["logprob"] for id_, entry in position.items()}
            assert scores == pytest.approx({id_: expected[id_].item() for id_ in (token, *best)}, abs=TOLERANCE)
            assert [position[str(id_)]["rank"] for id_ in best] == [1, 2]


def test_token_ids_whole_and_streamed(api, server, tokenizer):
    expected = list(ask(server, TEXT, adapter="r4", max_tokens=4, temperature=0, ignore_eos=True).token_ids)
    whole = complete(api, return_token_ids=True, return_tokens_as_token_ids=True, logprobs=True).choices[0]
    assert whole.token_ids == expected
    assert whole.logprobs.tokens == [f"token_id:{id_}" for id_ in expected]
    pieces = [chunk.choices[0] for chunk in complete(api, return_token_ids=True, stream=True)]
    assert pieces[0].prompt_token_ids == whole.prompt_token_ids == tokenizer.encode(TEXT)
    assert [id_ for piece in pieces for id_ in piece.token_ids] == expected

    whole_chat = chat(api, return_token_ids=True)
    opening, *chunks = chat(api, return_token_ids=True, stream=True)
    assert opening.prompt_token_ids == whole_chat.prompt_token_ids
    assert [id_ for chunk in chunks for id_ in chunk.choices[0].token_ids] == whole_chat.choices[0].token_ids


def test_usage_in_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(api, stream=True, stream_options=options, return_token_ids=True)
    generated = 0
    for chunk in chunks:
        generated += len(chunk.choices[0].token_ids)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (last.usage.prompt_tokens, generated)
    assert last.usage.completion_tokens == 4


def test_a_chat_echoes_only_the_message_that_it_continues(api):
    def content(messages, **fields):
        return chat(api, messages, **fields).choices[0].message.content

    continued = content(BEGUN, continue_final_message=True)
    assert content(BEGUN, continue_final_message=True, echo=True) == "the lazy" + continued
    assert content(QUESTION, echo=True) == content(QUESTION)


@pytest.mark.parametrize("grammar", ['start: "fox" "," "dog"', 'root ::= "fox" "," "dog"'], ids=["Lark", "GBNF"])
def test_a_grammar_and_its_stop_string(api, grammar):
    def text(**fields):
        reply = complete(api, structured_outputs={"grammar": grammar}, max_tokens=20, ignore_eos=False, **fields)
        return reply.choices[0].text

    assert text() == "fox,dog"
    assert text(stop=",d") == "fox"
    assert text(stop=",d", include_stop_str_in_output=True) == "fox,d"


def test_a_blend_by_field_and_by_name(api, server):
    expected = ask(server, TEXT, blend=BLEND, max_tokens=0, prompt_logprobs=True)
    for fields in ({"model": "base", "blend": BLEND}, {"model": SPELLED_BLEND}):
        reply = complete(api, echo=True, logprobs=0, max_tokens=0, **fields)
        scores = reply.choices[0].logprobs.token_logprobs[1:]
        assert scores == pytest.approx([entry.logprob for entry in expected.prompt_logprobs], abs=1e-5)
        assert reply.system_fingerprint == "+".join(expected.adapter_digests)
        assert reply.model == fields["model"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["base", "r4"])
def test_a_reply_says_what_it_answers_and_who_answered(api, server, model, stream):
    digests = ask(server, TEXT, adapter=model, max_tokens=1).adapter_digests
    digest = digests[0] if digests else None
    raw = api.chat.completions.with_raw_response.create(model=model, messages=QUESTION, max_tokens=2, stream=stream)
    request_id = raw.headers["x-request-id"]
    assert raw.headers.get("x-adapter-digest") == digest
    objects = list(raw.parse()) if stream else [raw.parse()]
    assert {(one.id, one.system_fingerprint) for one in objects} == {(f"chatcmpl-{request_id}", digest)}
    server.wait_for(f"Request '{request_id}' ", seconds=30)


def test_a_caller_may_choose_the_request_id(gateway):
    def id_of(headers=None, **fields):
        answer = gateway.ask("/v1/embeddings", {"input": "a"} | fields, headers=headers)
        assert json.loads(answer.body)["id"] == f"embd-{answer.headers['x-request-id']}"
        return answer.headers["x-request-id"]

    assert id_of(request_id="body") == "body"
    assert id_of({"x-request-id": "header"}, request_id="body") == "header"
    assert id_of(request_id="two\r\nlines").isalnum()
