"""The base model's names, and the header that says who answered."""

import shutil
from typing import NamedTuple

import grpc
import pytest

from lorakeet.clients import Client
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub
from scripts.server import Server
from tests.support.calls import GREEDY, ask, join, refused
from tests.support.commands import run

ADMIN, GUEST = (f"{name}-key-0123456789abcdef" for name in ("admin", "guest"))
KEYS = f"""
[[keys]]
key = "{ADMIN}"
tenant = "ops"
manage = true

[[keys]]
key = "{GUEST}"
tenant = "guest"
adapters = ["r4"]
"""
PROMPT = "the fox"
HIDES_BASE = "the base model has this name too"


@pytest.fixture(scope="module")
def named(tied, plain_adapters, tmp_path_factory):
    """Of its served names, `parrot` is also the model's folder among the adapters, and `taken` is an adapter."""
    root = tmp_path_factory.mktemp("named")
    adapters = root / "adapters"
    model = shutil.copytree(tied, adapters / "parrot")
    shutil.copytree(plain_adapters / "r4", adapters / "r4")
    shutil.copytree(plain_adapters / "r17", adapters / "taken")
    (root / "keys.toml").write_text(KEYS)
    (root / "config.toml").write_text('served_model_name = ["parrot", "org/polly", "taken"]')
    flags = "--adapter-dir", adapters, "--api-keys", root / "keys.toml", "--config", root / "config.toml"
    with (
        Server(model, *flags) as server,
        Client(server.address, api_key=ADMIN) as server.admin,
        Client(server.address, api_key=GUEST) as server.guest,
    ):
        server.model = str(model)
        yield server
        assert "Traceback" not in server.log


class Answer(NamedTuple):
    """What tells one model from another."""

    logprob: float
    digests: list[str]


def answer(client, **options):
    reply = join(client.generate(PROMPT, max_tokens=1, logprobs=0, **GREEDY, **options))
    return Answer(reply.logprobs[0].logprob, list(reply.adapter_digests))


def assert_same(one, other):
    assert one.logprob == pytest.approx(other.logprob, abs=1e-5)
    assert one.digests == other.digests


def test_every_name_of_the_base_means_it_in_every_call(named):
    base = answer(named.admin)
    token_ids = named.admin.tokenize(PROMPT)
    (vector,) = named.admin.embed([PROMPT])
    for client in (named.admin, named.guest):
        for name in ("base", "parrot", "org/polly", named.model):
            assert_same(answer(client, adapter=name), base)
            assert client.embed([PROMPT], adapter=name)[0] == pytest.approx(vector, abs=1e-5)
            assert client.tokenize(PROMPT, adapter=name) == token_ids
            assert client.detokenize(token_ids, adapter=name) == client.detokenize(token_ids)
    with refused("NOT_FOUND"):
        answer(named.admin, adapter="Base")


def test_the_base_adds_nothing_to_a_blend(named):
    half = answer(named.guest, blend={"r4": 0.5})
    assert len(half.digests) == 1
    assert_same(answer(named.guest, blend={"base": 0.5, "r4": 0.5}), half)
    assert_same(answer(named.guest, blend={"parrot": 2}), answer(named.guest))


def test_an_adapter_with_such_a_name_wins_only_for_keys_that_may_use_it(named):
    base = answer(named.admin)
    loaded = named.admin.load_adapter("base", "r4")
    assert HIDES_BASE in loaded.warnings[-1]
    assert f"Adapter 'base': {HIDES_BASE}" in named.log
    assert_same(answer(named.admin, adapter="base"), answer(named.admin, adapter="r4"))
    assert answer(named.admin, blend={"base": 0.5}).digests == [loaded.digest]
    assert_same(answer(named.admin, adapter=""), base)
    assert_same(answer(named.guest, adapter="base"), base)
    assert_same(answer(named.guest, blend={"base": 0.5}), base)

    named.admin.unload_adapter("base")
    assert_same(answer(named.admin, adapter="base"), base)


def test_the_base_is_not_managed_as_an_adapter(named):
    for name in ("base", "parrot", "org/polly", named.model):
        for change in (named.admin.pin_adapter, named.admin.unload_adapter):
            with refused("NOT_FOUND", "means the base model"):
                change(name)


def test_the_commands_take_every_name(named):
    def generate(*flags):
        connection = "--server", named.address, "--api-key", ADMIN
        done = run("generate", PROMPT, "--max-tokens", 8, "--temperature", 0, *connection, *flags)
        assert done.exit_code == 0, done.output
        return done.stdout

    base = generate()
    assert generate("--adapter", "taken") != base
    for name in ("base", "parrot", named.model):
        assert generate("--adapter", name) == base


def test_a_subfolder_wins_only_if_it_is_an_adapter(named):
    start_up, _, _ = named.log.partition("Serving ")
    assert f"Adapter 'taken': {HIDES_BASE}" in start_up
    assert "Adapter 'parrot'" not in named.log
    assert len(answer(named.admin, adapter="taken").digests) == 1
    assert answer(named.guest, adapter="taken").digests == []


def test_the_names_are_reported(named, server, tied):
    info = named.guest.server_info()
    assert info.served_model_names == ["parrot", "org/polly", "taken"]
    assert info.model == named.model
    assert "parrot, org/polly, taken" in run("status", "--server", named.address, "--api-key", GUEST).output
    with Client(server.address) as client:
        assert client.server_info().served_model_names == [str(tied)]


@pytest.mark.parametrize("name", ["", " padded", "line\nbreak"])
def test_a_bad_served_name_is_refused(name):
    assert "is not a name" in run("serve", "--model", "unread", "--served-model-name", name).output


def test_all_names_of_the_base_share_one_tenant(server):
    ask(server, PROMPT, adapter="base", max_tokens=1, request_id="by-name")
    server.wait_for(r"Request 'by-name' \(tenant '', adapter ''\)", seconds=30)


@pytest.mark.parametrize("given_id", ["", "mine", "x" * 150], ids=["made up", "given", "long"])
def test_the_first_message_has_the_header(server, given_id):
    with Client(server.address) as client:
        blend = {"r17": 0.5, "r4": 0.5}
        first, *others = client.generate(PROMPT, blend=blend, max_tokens=200, request_id=given_id, **GREEDY)
        digests = {adapter.name: adapter.digest for adapter in client.list_adapters()}
    assert first.header.adapter_digests == [digests["r17"], digests["r4"]]
    assert others
    assert not any(other.HasField("header") for other in others)
    assert first.header.request_id
    assert first.header.request_id == given_id or not given_id
    server.wait_for(f"Request '{first.header.request_id}' ", seconds=30)


def test_a_huge_request_id_is_not_sent_back_whole(server):
    """It would not fit in a message that a client accepts."""
    assert ask(server, PROMPT, max_tokens=1, request_id="y" * (5 << 20)).header.request_id == "y" * 200


def test_an_embedding_has_the_header(server):
    with grpc.insecure_channel(server.address) as channel:
        embed = InferenceServiceStub(channel).Embed
        tuned = embed(pb.EmbedRequest(inputs=[pb.Prompt(text=PROMPT)], adapter="r4", request_id="embed-1")).header
        base = embed(pb.EmbedRequest(inputs=[pb.Prompt(text=PROMPT)])).header
    assert tuned.request_id == "embed-1"
    assert tuned.adapter_digests == ask(server, PROMPT, adapter="r4", max_tokens=1).adapter_digests
    assert not base.adapter_digests
    for header in (tuned, base):
        server.wait_for(f"Request '{header.request_id}' ", seconds=30)
