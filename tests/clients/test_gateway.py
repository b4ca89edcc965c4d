"""The official openai package against the gateway."""

import base64
import json
import socket

import openai
import pytest

from lorakeet.clients import Client
from scripts.server import Process, Server
from tests.support import tiny, vision
from tests.support.calls import ask, eventually

QUESTION = [{"role": "user", "content": "the fox"}]
KEY = "key-0123456789abcdef"


def open_gateway(server):
    gateway = Process("gateway", "--server", server.address, "--listen", "127.0.0.1:0")
    gateway.url = gateway.wait_for(r"is at (\S+)\.\n")[1]
    return gateway


def connect(gateway, key="unused"):
    return openai.OpenAI(
        base_url=gateway.url, api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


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
    options = {"model": adapter or str(tied), "messages": QUESTION, "seed": 5, "n": 2, "max_completion_tokens": 20}
    options["extra_body"] = {"min_tokens": 20}
    whole = api.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    for choice, answer in zip(whole.choices, expected, strict=True):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            answer.text,
            "length",
        )
        assert [(entry.logprob, bytes(entry.bytes)) for entry in choice.logprobs.content] == [
            (e.logprob, e.token) for e in answer.logprobs
        ]
        assert len(choice.logprobs.content[0].top_logprobs) == 2
    *chunks, last = api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    for index, answer in enumerate(expected):
        assert "".join(c.choices[0].delta.content for c in chunks if c.choices[0].index == index) == answer.text
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected[0].usage.prompt_tokens, 40)


def test_response_format(api):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
    reply = api.chat.completions.create(model="r4", messages=QUESTION, response_format=wanted).choices[0]
    assert (len(json.loads(reply.message.content)), reply.finish_reason) == (2, "stop")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_token_prompts_as_peft_does(api, tied, plain_adapters, max_tokens):
    prompts, oracle = [tiny.prompt(60), tiny.prompt(5, seed=1)], tiny.load_peft(tied, plain_adapters / "r4")
    reply = api.completions.create(
        model="r4", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for choice, prompt in zip(reply.choices, prompts, strict=True):
        expected, (first, *scores) = tiny.logprobs(oracle, prompt)[:-1], choice.logprobs.token_logprobs
        assert (first, len(scores)) == (None, len(prompt) - 1 + max_tokens)
        assert scores[: len(prompt) - 1] == pytest.approx(
            expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=2e-3
        )
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(prompt)]]
        assert best == pytest.approx(expected.amax(1).tolist(), abs=2e-3)
    assert (
        api.completions.create(model="r4", prompt="the fox", echo=True, max_tokens=max_tokens)
        .choices[0]
        .text.startswith("the fox")
    )


def test_embeddings(api, server):
    with Client(server.address) as client:
        expected = client.embed(["the fox", "dog"], adapter="qv", normalize=True)
    for options in ({}, {"encoding_format": "float"}):  # The package's default is base64.
        assert [
            item.embedding for item in api.embeddings.create(model="qv", input=["the fox", "dog"], **options).data
        ] == expected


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
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}]}
                ]
            },
            openai.BadRequestError,
            "never fetched",
        ),
    ],
)
def test_errors(api, options, kind, cause):
    with pytest.raises(kind) as caught:
        api.chat.completions.create(**{"model": "r4", "messages": QUESTION} | options)
    assert cause in caught.value.body["message"]
    assert set(caught.value.body) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(api, server, stream):
    body = json.dumps({"model": "r4", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "n": 40, "stream": stream})
    with Client(server.address) as client:
        before = client.server_info().generated_tokens
        with socket.create_connection((api.base_url.host, api.base_url.port)) as raw:
            raw.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            eventually(lambda: client.server_info().running_requests)
        eventually(lambda: not client.server_info().running_requests)
        assert client.server_info().generated_tokens - before < 40 * 2000 / 2


def test_keys_images_and_vllms_adapter_routes(tmp_path):
    base, image = vision.save_lfm2_vl(tmp_path / "base"), vision.encoded(vision.picture(90, 60))
    tiny.save_adapter(base, tmp_path / "root/runs/one", target_modules=["fc1"])
    (keys := tmp_path / "keys.toml").write_text(f'[[keys]]\nkey = "{KEY}"\ntenant = "t"\nmanage = true')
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
            expected = "".join(
                r.text for r in client.chat("what", images=[image], adapter="new", max_tokens=9, temperature=0)
            )
        assert api.chat.completions.create(**options).choices[0].message.content == expected
        api.post("/unload_lora_adapter", body={"lora_name": "new"}, cast_to=str)
        with pytest.raises(openai.NotFoundError):
            api.chat.completions.create(**options)
