"""What the gateway does before a call reaches the server: keys, limits, health and web pages."""

import json
import socket

import pytest
from click.testing import CliRunner
from grpc_health.v1.health_pb2 import HealthCheckResponse

from lorakeet.cli.gateway import gateway as gateway_command
from lorakeet.clients.gateway.app import _open_listener
from tests.support.calls import eventually
from tests.support.gateway import Gateway, StandIn, answer_on

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PAGE = "https://app.example"
TURN = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def running():
    origins = ("--allow-origin", "https://App.example:443/", "--allow-origin", "http://localhost:3000")
    with StandIn() as stand_in, Gateway(stand_in.address, *origins) as gateway:
        yield stand_in, gateway
        assert "Traceback" not in gateway.log


@pytest.fixture
def stand_in(running):
    stand_in, _ = running
    stand_in.calls.clear()
    stand_in.peers.clear()
    stand_in.release.clear()
    stand_in.is_behind = False
    yield stand_in
    stand_in.release.set()


@pytest.fixture
def gateway(running):
    return running[1]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/embeddings", "/v1/load_lora_adapter"])
def test_a_wrong_key_is_refused_before_its_body_is_sent(gateway, path):
    answer = gateway.ask(path, key="wrong", headers={"content-length": "1000"})
    assert (answer.status, answer.error["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("key", ["wrong", "good" * 4000, "good\xe9"], ids=["wrong", "long", "accented"])
def test_a_client_that_is_still_sending_gets_its_refusal(gateway, key):
    assert gateway.ask(COMPLETIONS, b"x" * (20 << 20), key=key).status == 401


def test_a_connection_is_usable_after_a_refusal(gateway):
    connection = gateway.connect()
    for key, status in (("wrong", 401), ("good", 200)):
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": "a" * 500_000}), {"authorization": key})
        response = connection.getresponse()
        response.read()
        assert response.status == status
    connection.close()


def test_a_declared_size_past_the_limit_is_refused_at_once(gateway):
    assert gateway.ask(COMPLETIONS, headers={"content-length": str(97 << 20)}).status == 413


TOO_MUCH = {
    "times n": (COMPLETIONS, lambda: {"prompt": "a" * 4_000_000, "n": 1024}, "times n"),
    "options times prompts": (COMPLETIONS, lambda: {"prompt": ["a"] * 1024, "stop": "a" * 200_000}, "times n"),
    "nulls": (COMPLETIONS, lambda: {"prompt": [None] * 200_000}, "prompt.0"),
    "prompts": (COMPLETIONS, lambda: {"prompt": ["a"] * 100_000}, "limit of 1024"),
    "inputs": ("/v1/embeddings", lambda: {"input": ["a"] * 100_000}, "limit of 2048"),
    "messages": (CHAT, lambda: {"messages": [TURN] * 200_000}, "limit of 65536 arrays and objects"),
    "biases": (COMPLETIONS, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(600_000), 1)}, "keys"),
    "ids": (COMPLETIONS, lambda: {"prompt": [1] * 2_200_000}, "entries"),
    "depth": (COMPLETIONS, lambda: "[" * 100_000, "nesting"),
    "digits": (COMPLETIONS, lambda: "1" * (17 << 20), "numbers"),
    "long name": (COMPLETIONS, lambda: {"prompt": "a", "x" * 5_000_000: 1}, "not supported"),
    "long key": (COMPLETIONS, lambda: {"prompt": "a", "logit_bias": {"x" * 5_000_000: 1}}, "logit_bias"),
    "long role": (CHAT, lambda: {"messages": [{"role": "x" * 5_000_000}]}, "messages.0.role"),
    "long model": (COMPLETIONS, lambda: {"prompt": "a", "model": "x" * 5_000_000}, "model"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_gets_a_short_refusal(gateway, stand_in, name):
    path, make_body, cause = TOO_MUCH[name]
    answer = gateway.ask(path, make_body())
    assert answer.status == 400
    assert cause in answer.error["message"]
    assert len(answer.body) < 1000
    assert stand_in.calls == []


def test_large_honest_bodies_are_served(gateway, stand_in):
    like_json = '[{"a": "\\\\", ' * 300_000
    assert gateway.ask(COMPLETIONS, {"prompt": like_json, "n": 2}).status == 200
    assert gateway.ask(COMPLETIONS, {"prompt": [100_000] * 1_000_000}).status == 200
    assert gateway.ask(CHAT, {"messages": [TURN] * 5000, "logit_bias": dict.fromkeys(range(150_000), -1)}).status == 200

    first, second, ids, chat = stand_in.calls
    assert first.prompt.text == second.prompt.text == like_json
    assert len(ids.prompt.tokens.ids) == 1_000_000
    assert (len(chat.prompt.chat.messages), len(chat.sampling.logit_bias)) == (5000, 150_000)


def test_one_key_cannot_take_all_the_memory(gateway, stand_in):
    large = {"model": "held", "prompt": "a" * (12 << 20), "n": 8}
    held = [gateway.start(COMPLETIONS, large) for _ in range(2)]
    eventually(lambda: len(stand_in.calls) == 16, seconds=120)

    refusal = gateway.ask(COMPLETIONS, large)
    assert refusal.status == 429
    assert str(256 << 20) in refusal.error["message"]
    assert gateway.ask(COMPLETIONS, large | {"model": ""}, key="good-other").status == 200

    for connection in held:
        connection.close()
    eventually(lambda: gateway.ask(COMPLETIONS, large | {"model": ""}).status == 200, seconds=120)


def test_each_key_has_a_connection_of_its_own(gateway, stand_in):
    keys = ["good-a", "good-b", "good-c"]
    held = [gateway.start(COMPLETIONS, {"model": "held", "prompt": "a", "n": 2}, key=key) for key in keys * 2]
    eventually(lambda: len(stand_in.calls) == 12)
    stand_in.release.set()
    assert [answer_on(connection).status for connection in held] == [200] * 6
    assert [len(stand_in.peers[key]) for key in keys] == [1, 1, 1]
    assert len(set.union(*stand_in.peers.values())) == 3


def test_a_burst_waits_in_the_gateway_while_the_server_is_behind(gateway, stand_in):
    stand_in.is_behind = True
    burst = gateway.start(COMPLETIONS, {"model": "burst", "prompt": "a", "n": 200})
    eventually(lambda: len(stand_in.calls) >= 15)
    assert gateway.ask(COMPLETIONS, {"prompt": "a"}, key="good-other").status == 200
    assert len(stand_in.calls) < 50

    stand_in.release.set()
    assert len(json.loads(answer_on(burst).body)["choices"]) == 200


def test_keys_that_come_and_go_reuse_connections(gateway, stand_in):
    for number in range(20):
        assert gateway.ask(COMPLETIONS, {"prompt": "a"}, key=f"good-{number}").status == 200
    assert len(set.union(*stand_in.peers.values())) < 10


def test_health_is_the_health_services(gateway, stand_in):
    for health, status in ((HealthCheckResponse.NOT_SERVING, 503), (HealthCheckResponse.SERVING, 200)):
        stand_in.health.set("", health)
        assert gateway.ask("/health", method="GET", key="wrong").status == status


@pytest.mark.parametrize("origin", [PAGE, "http://localhost:3000", "https://other.example"])
def test_preflights(gateway, origin):
    wanted = "authorization, content-type, x-stainless-os"
    headers = {"origin": origin, "access-control-request-method": "POST", "access-control-request-headers": wanted}
    answer = gateway.ask(CHAT, method="OPTIONS", key="", headers=headers)
    if origin == "https://other.example":
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (400, None)
    else:
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, origin)
        assert answer.headers["access-control-allow-headers"] == wanted


@pytest.mark.parametrize(
    ("path", "body", "key", "status"),
    [
        (COMPLETIONS, {"prompt": "a"}, "good", 200),
        (COMPLETIONS, {"prompt": "a", "stream": True}, "good", 200),
        (COMPLETIONS, {"prompt": "a"}, "wrong", 401),
        (COMPLETIONS, "{", "good", 400),
        (COMPLETIONS, "[" * 1000, "good", 400),
        ("/v1/nothing", {}, "good", 404),
    ],
    ids=["whole", "stream", "key", "route's refusal", "door's refusal", "path"],
)
def test_an_allowed_page_can_read_every_reply(gateway, path, body, key, status):
    for origin, granted in ((PAGE, PAGE), ("https://other.example", None)):
        answer = gateway.ask(path, body, key=key, headers={"origin": origin})
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, granted)


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example", "null"])
def test_what_is_no_origin_is_refused(origin):
    result = CliRunner().invoke(gateway_command, ["--allow-origin", origin])
    assert result.exit_code == 2
    assert "is not an origin" in result.output


def test_small_writes_are_not_held_back():
    with _open_listener("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_server_that_is_not_there_is_said_to_be_so_without_its_address(tmp_path):
    with Gateway(f"unix:{tmp_path}/absent") as gateway:
        answer = gateway.ask(COMPLETIONS, {"prompt": "a"})
    assert answer.status == 503
    assert "cannot be reached" in answer.error["message"]
    assert str(tmp_path) not in answer.error["message"]
