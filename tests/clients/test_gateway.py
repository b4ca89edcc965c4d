"""The official openai package against the gateway."""

import base64
import json
import socket

import openai
import pytest

from lorakeet.clients import Client
from scripts.server import Process, Server
from tests.support import tiny, vision
from tests.support.calls import ask, eventually, join

QUESTION = [{"role": "user", "content": "the fox"}]
LINKED_IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}
KEY = "key-0123456789abcdef"


def open_gateway(server):
    gateway = Process("gateway", "--server", server.address, "--listen", "127.0.0.1:0")
    gateway.url = gateway.wait_for(r"is at (\S+)\.\n")[1]
    return gateway


def connect(gateway, key="unused"):
    without_proxy = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=gateway.url, api_key=key, max_retries=0, http_client=without_proxy)


@pytest.fixture(scope="module")
def api(server):
    with open_gateway(server) as gateway:
        yield connect(gateway)
        assert "Traceback" not in gateway.log


def test_models(api, tied):
    assert [model.id for model in api.models.list()] == [str(tied), "qv", "r17", "r4", "r4b"]
    assert api.models.retrieve("r4").id == "r4"


@pytest.mark.parametrize("adapter", ["", "r4"])
def test_chat_whole_and_streamed(api, server, tied, adapter):
    expected = [
        ask(server, QUESTION, adapter=adapter, seed=seed, max_tokens=20, min_tokens=20, logprobs=2) for seed in (5, 6)
    ]
    options = {
        "model": adapter or str(tied),
        "messages": QUESTION,
        "seed": 5,
        "n": 2,
        "max_completion_tokens": 20,
        "extra_body": {"min_tokens": 20},
    }

    whole = api.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    for choice, answer in zip(whole.choices, expected, strict=True):
        assert choice.message.role == "assistant"
        assert choice.message.content == answer.text
        assert choice.finish_reason == "length"
        scores = [(entry.logprob, bytes(entry.bytes)) for entry in choice.logprobs.content]
        assert scores == [(entry.logprob, entry.token) for entry in answer.logprobs]
        assert len(choice.logprobs.content[0].top_logprobs) == 2
    assert whole.usage.prompt_tokens == expected[0].usage.prompt_tokens
    assert whole.usage.completion_tokens == 40

    *chunks, last = api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0] for chunk in chunks]
    for index, answer in enumerate(expected):
        assert "".join(piece.delta.content for piece in pieces if piece.index == index) == answer.text
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_response_format(api):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
    reply = api.chat.completions.create(model="r4", messages=QUESTION, response_format=wanted).choices[0]
    assert len(json.loads(reply.message.content)) == 2
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_token_prompts_as_peft_does(api, tied, plain_adapters, max_tokens):
    prompts = [tiny.prompt(60), tiny.prompt(5, seed=1)]
    oracle = tiny.load_peft(tied, plain_adapters / "r4")
    reply = api.completions.create(
        model="r4", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for choice, prompt in zip(reply.choices, prompts, strict=True):
        scored = len(prompt) - 1  # The first token has no score.
        distributions = tiny.logprobs(oracle, prompt)[:scored]
        first, *scores = choice.logprobs.token_logprobs
        assert first is None
        assert len(scores) == scored + max_tokens

        expected = distributions[range(scored), prompt[1:]].tolist()
        assert scores[:scored] == pytest.approx(expected, abs=2e-3)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(prompt)]]
        assert best == pytest.approx(distributions.amax(1).tolist(), abs=2e-3)

    echoed = api.completions.create(model="r4", prompt="the fox", echo=True, max_tokens=max_tokens)
    assert echoed.choices[0].text.startswith("the fox")


def test_embeddings(api, server):
    with Client(server.address) as client:
        expected = client.embed(["the fox", "dog"], adapter="qv", normalize=True)
    for options in ({}, {"encoding_format": "float"}):  # The package's default is base64.
        reply = api.embeddings.create(model="qv", input=["the fox", "dog"], **options)
        assert [item.embedding for item in reply.data] == expected


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"model": "missing"}, openai.NotFoundError, "missing"),
        ({"model": "missing", "stream": True}, openai.NotFoundError, "missing"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"n": 0}, openai.BadRequestError, "n: "),
        ({"max_tokens": "many"}, openai.BadRequestError, "max_tokens"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, openai.BadRequestError, "tools"),
        ({"extra_body": {"use_beam_search": True}}, openai.BadRequestError, "use_beam_search"),
        ({"messages": [{"role": "user", "content": [LINKED_IMAGE]}]}, openai.BadRequestError, "never fetched"),
    ],
)
def test_errors(api, options, kind, cause):
    body = {"model": "r4", "messages": QUESTION} | options
    with pytest.raises(kind) as caught:
        api.chat.completions.create(**body)
    assert cause in caught.value.body["message"]
    assert set(caught.value.body) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(api, server, stream):
    body = json.dumps({"model": "r4", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "n": 40, "stream": stream})
    with Client(server.address) as client:
        before = client.server_info().generated_tokens
        with socket.create_connection((api.base_url.host, api.base_url.port)) as raw:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            raw.sendall((head + body).encode())
            eventually(lambda: client.server_info().running_requests)
        eventually(lambda: not client.server_info().running_requests)
        assert client.server_info().generated_tokens - before < 40 * 2000 / 2


def test_keys_images_and_vllms_adapter_routes(tmp_path):
    base = vision.save_lfm2_vl(tmp_path / "base")
    image = vision.encoded(vision.picture(90, 60))
    tiny.save_adapter(base, tmp_path / "root/runs/one", target_modules=["fc1"])
    keys = tmp_path / "keys.toml"
    keys.write_text(f'[[keys]]\nkey = "{KEY}"\ntenant = "t"\nmanage = true')
    with (
        Server(base, "--adapter-dir", tmp_path / "root", "--api-keys", keys) as server,
        open_gateway(server) as gateway,
    ):
        with pytest.raises(openai.AuthenticationError):
            connect(gateway).models.list()
        api = connect(gateway, KEY)
        api.post("/load_lora_adapter", body={"lora_name": "new", "lora_path": "runs/one"}, cast_to=str)
        url = {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"}
        content = [{"type": "image_url", "image_url": url}, {"type": "text", "text": "what"}]
        options = {
            "model": "new",
            "messages": [{"role": "user", "content": content}],
            "max_tokens": 9,
            "temperature": 0,
        }
        with Client(server.address, api_key=KEY) as client:
            responses = client.chat("what", images=[image], adapter="new", max_tokens=9, temperature=0)
            expected = join(responses).text
        assert api.chat.completions.create(**options).choices[0].message.content == expected
        api.post("/unload_lora_adapter", body={"lora_name": "new"}, cast_to=str)
        with pytest.raises(openai.NotFoundError):
            api.chat.completions.create(**options)
