"""Streams, error codes and names, as the official openai package sees them in front of a real server."""

import openai
import pytest

from lorakeet.clients import Client
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import ask
from tests.support.gateway import Gateway

QUESTION = [{"role": "user", "content": "the fox"}]


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """Its model is named by a folder under --adapter-dir, which is no adapter."""
    root = tmp_path_factory.mktemp("root")
    base = tiny.save_model(root / "base")
    tiny.save_adapter(base, root / "tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        server = Server("base", "--adapter-dir", root)
    with server:
        server.root = root
        yield server


@pytest.fixture(scope="module")
def gateway(own_server):
    with Gateway(own_server.address) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log


@pytest.fixture
def api(gateway):
    with gateway.sdk() as api:
        yield api


def test_the_sdk_rebuilds_the_whole_reply_from_a_stream(api):
    options = {"model": "tuned", "messages": QUESTION, "n": 8, "seed": 1, "max_tokens": 6, "logprobs": True}
    whole = api.chat.completions.create(**options)
    with api.chat.completions.stream(**options) as stream:
        pieces = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        rebuilt = stream.current_completion_snapshot  # The final one is refused for a reply that was cut short.

    openings = [(piece.index, piece.delta.role, piece.delta.content, piece.logprobs) for piece in pieces[:8]]
    assert openings == [(index, "assistant", "", None) for index in range(8)]
    for choice, expected in zip(rebuilt.choices, whole.choices, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", expected.message.content)
        assert choice.finish_reason == expected.finish_reason
        assert [entry.bytes for entry in choice.logprobs.content] == [
            entry.bytes for entry in expected.logprobs.content
        ]

    history = [*QUESTION, rebuilt.choices[0].message.model_dump(), *QUESTION]
    assert api.chat.completions.create(model="tuned", messages=history, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_only_overflow_has_its_code(api, own_server, stream):
    with Client(own_server.address) as client:
        context = client.server_info().max_context_tokens
    too_long = [{"role": "user", "content": "the fox " * context}]
    refusals = [
        (api.chat.completions, {"messages": too_long}, "context_length_exceeded"),
        (api.completions, {"prompt": [5] * (context + 1)}, "context_length_exceeded"),
        (api.completions, {"prompt": "a", "temperature": -1}, None),
    ]
    for route, options, code in refusals:
        with pytest.raises(openai.BadRequestError) as caught:
            route.create(model="base", stream=stream, **options)
        assert caught.value.code == code


def test_structured_outputs(api):
    for given, allowed in (({"choice": ["fox", "dog"]}, {"fox", "dog"}), ({"json": {"const": 7}}, {"7"})):
        reply = api.chat.completions.create(model="tuned", messages=QUESTION, extra_body={"structured_outputs": given})
        assert reply.choices[0].message.content in allowed


@pytest.mark.parametrize("way", ["load", "upload"])
def test_an_adapter_that_is_named_like_the_base_answers(api, own_server, way):
    def score():
        reply = api.completions.create(model="base", prompt="the fox", max_tokens=1, temperature=0, logprobs=0)
        return reply.choices[0].logprobs.token_logprobs[0]

    base, tuned = [
        ask(own_server, "the fox", adapter=adapter, max_tokens=1, temperature=0, logprobs=0).logprobs[0].logprob
        for adapter in ("", "tuned")
    ]
    assert base != tuned
    assert score() == base
    with Client(own_server.address) as client:
        if way == "load":
            api.post("/load_lora_adapter", body={"lora_name": "base", "lora_path": "tuned"}, cast_to=str)
        else:
            client.upload_adapter("base", own_server.root / "tuned")
        assert score() == tuned
        assert [(model.id, model.parent) for model in api.models.list()] == [("base", "base"), ("tuned", "base")]
        client.unload_adapter("base")
    assert score() == base
    assert api.models.retrieve("base").parent is None
