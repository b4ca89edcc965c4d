"""A name's versions, through gRPC, the command line and the gateway."""

import asyncio
import json
import shutil
import time
from collections import Counter

import openai
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from lorakeet.cli.compare import read_prompts
from lorakeet.cli.divergence import ALTERNATIVES, compare_on
from lorakeet.clients import AsyncClient, Client
from lorakeet.protos import inference_pb2 as pb
from scripts.backing import query
from scripts.server import Server
from tests.support import tiny
from tests.support.calls import GREEDY, TOLERANCE, assert_matches, join, refused
from tests.support.commands import run

PROMPT = tiny.prompt(20)
ADMIN, GUEST = (f"{name}-key-0123456789abcdef" for name in ("admin", "guest"))
KEYS = f"""
[[keys]]
key = "{ADMIN}"
tenant = "ops"
manage = true

[[keys]]
key = "{GUEST}"
tenant = "guest"
adapters = ["shared", "*1"]
"""


@pytest.fixture(scope="module")
def oracles(tied, plain_adapters):
    return {source: tiny.load_peft(tied, plain_adapters / source) for source in ("r4", "r4b", "r17", "qv")}


@pytest.fixture(scope="module")
def answered_by(oracles):
    """Returns the number of the version that answers, and the folder whose PEFT model gives that answer."""

    def ask(client, adapter, **options):
        answer = join(client.generate(PROMPT, adapter=adapter, max_tokens=2, logprobs=2, **GREEDY, **options))
        first = answer.logprobs[0]

        def distance(source):
            return abs(tiny.logprobs(oracles[source], PROMPT)[-1, first.token_id] - first.logprob)

        source = min(oracles, key=distance)
        assert_matches(answer, PROMPT, oracles[source])
        assert answer.header.adapter_versions == answer.adapter_versions
        return answer.adapter_versions[0], source

    return ask


@pytest.fixture(scope="module", params=["state folder", "shared registry"])
def served(request, tied, plain_adapters, tmp_path_factory):
    home = tmp_path_factory.mktemp("versions")
    (home / "keys.toml").write_text(KEYS)
    flags = "--adapter-dir", plain_adapters, "--state-dir", home / "state", "--api-keys", home / "keys.toml"
    url = request.getfixturevalue("postgres").new_registry() if request.param == "shared registry" else None
    if url:
        flags += "--registry", url, "--adapter-store", home / "store"

    def count_kept_files():
        if url:
            return len(query(url, "SELECT key FROM lorakeet_copies WHERE state = 'named'"))
        return len(list((home / "state" / "weights").iterdir()))

    with Server(tied, *flags, "--keep-versions", 3, "--http", "127.0.0.1:0") as server:
        server.count_kept_files = count_kept_files
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(served):
    with Client(served.address, api_key=ADMIN) as client:
        yield client
        for adapter in client.list_adapters():
            client.unload_adapter(adapter.name)
    assert served.count_kept_files() == 0


@pytest.fixture
def adapters(served):
    return lambda *arguments: run("adapters", *arguments, "--server", served.address, "--api-key", ADMIN)


def numbers(client, name):
    return [version.number for version in client.list_versions(name)]


def version_for(client, name, user):
    return next(client.generate([5], adapter=name, max_tokens=1, user=user)).header.adapter_versions[0]


def test_each_load_is_a_version_that_answers_by_number_and_by_digest(client, plain_adapters, answered_by):
    first = client.load_adapter("sql", "r4", note="from Monday's data")
    second = client.upload_adapter("sql", plain_adapters / "r17")
    assert (first.version, second.version) == (1, 2)
    assert answered_by(client, "sql") == answered_by(client, "sql@2") == (2, "r17")
    assert answered_by(client, "sql@1") == answered_by(client, f"sql@{first.digest[:12]}") == (1, "r4")

    old, live = client.list_versions("sql")
    assert (old.digest, old.note, old.live, old.share) == (first.digest, "from Monday's data", False, 0)
    assert (live.digest, live.live, live.share) == (second.digest, True, 1)
    assert old.created_seconds == pytest.approx(time.time(), abs=300)

    blended = join(client.generate(PROMPT, blend={"sql@1": 0.5, "sql": 0.5, "qv": 1}, max_tokens=1))
    assert blended.adapter_versions == [1, 2, 0]
    assert client.embed([PROMPT], adapter="sql@1") == client.embed([PROMPT], adapter="r4")
    assert client.tokenize("the fox", adapter="sql@1") == client.tokenize("the fox")
    assert client.list_versions("sql@1") == [old]


def test_a_canary_is_held_then_split_then_promoted_and_rolled_back(client, answered_by):
    client.load_adapter("sql", "r4", pinned=True)
    assert client.load_adapter("sql", "r4b", hold=True).held
    assert answered_by(client, "sql") == (1, "r4")
    assert answered_by(client, "sql@2") == (2, "r4b")

    assert [version.share for version in client.split_adapter("sql", {1: 75, 2: 25})] == [0.75, 0.25]
    by_user = {user: version_for(client, "sql", user) for user in map(str, range(120))}
    assert Counter(by_user.values())[2] == pytest.approx(30, abs=12)
    for user in list(by_user)[:8]:
        assert answered_by(client, "sql", user=user) == [(1, "r4"), (2, "r4b")][by_user[user] - 1]
    assert {version_for(client, "sql", user="") for _ in range(100)} == {1, 2}

    assert [version.pinned for version in client.promote_version("sql", 2)] == [False, True]
    assert answered_by(client, "sql") == (2, "r4b")
    client.roll_back_adapter("sql")
    assert answered_by(client, "sql") == (1, "r4")
    (listed,) = (adapter for adapter in client.list_adapters() if adapter.name == "sql")
    assert (listed.version, listed.pinned, listed.state) == (1, True, pb.ADAPTER_STATE_ON_DEVICE)


def test_history_is_bounded_but_keeps_what_is_wanted(client, served):
    client.load_adapter("sql", "r17")
    client.load_adapter("sql", "qv", hold=True)
    for source in ("r4", "r4b", "r4"):
        client.load_adapter("sql", source)
    assert numbers(client, "sql") == [2, 4, 5]
    assert served.count_kept_files() == 3

    client.unload_adapter("sql@2")
    assert client.load_adapter("sql", "r4").version == 6
    assert numbers(client, "sql") == [4, 5, 6]


def test_a_held_version_leaves_a_folders_adapter_in_place(client, answered_by):
    client.load_adapter("qv", "r4", hold=True)
    client.load_adapter("new", "r4", hold=True)
    assert answered_by(client, "qv") == (0, "qv")
    assert answered_by(client, "qv@1") == (1, "r4")
    assert [adapter.name for adapter in client.list_adapters() if adapter.held] == ["new"]
    with refused("NOT_FOUND", "every version of 'new' is held"):
        answered_by(client, "new")
    client.promote_version("qv", 1)
    assert answered_by(client, "qv") == (1, "r4")


def test_a_folders_adapter_answers_only_to_its_own_digest(client, answered_by):
    digest = client.load_adapter("copy", "r17").digest
    assert answered_by(client, f"r17@{digest}") == (0, "r17")
    with refused("NOT_FOUND", "not known by the digest"):
        answered_by(client, f"r4@{digest}")


def test_mistakes_are_refused_by_cause_and_change_nothing(client):
    client.load_adapter("sql", "r4")
    client.load_adapter("sql", "r4b", hold=True)
    before = client.list_versions("sql")
    for status, cause, mistake in [
        ("NOT_FOUND", "has no version 9", lambda: client.tokenize("x", adapter="sql@9")),
        ("NOT_FOUND", "first 12 characters", lambda: client.tokenize("x", adapter="sql@abc")),
        ("NOT_FOUND", "has no version 9", lambda: client.promote_version("sql", 9)),
        ("NOT_FOUND", "has no version 9", lambda: client.split_adapter("sql", {1: 1, 9: 0})),
        ("NOT_FOUND", "no versions until it is loaded", lambda: client.list_versions("qv")),
        ("NOT_FOUND", "no adapter named", lambda: client.roll_back_adapter("other")),
        ("INVALID_ARGUMENT", "'latest' is neither", lambda: client.promote_version("sql", "latest")),
        ("INVALID_ARGUMENT", "without a version", lambda: client.roll_back_adapter("sql@1")),
        ("INVALID_ARGUMENT", "live before", lambda: client.roll_back_adapter("sql")),
        ("INVALID_ARGUMENT", "twice", lambda: client.split_adapter("sql", {"1": 1, before[0].digest: 1})),
        ("INVALID_ARGUMENT", "not negative", lambda: client.split_adapter("sql", {1: 2, 2: -1})),
        ("INVALID_ARGUMENT", "is live or in a split", lambda: client.unload_adapter("sql@1")),
        ("INVALID_ARGUMENT", "one line", lambda: client.load_adapter("sql", "qv", note="\x1b[2J")),
    ]:
        with refused(status, cause):
            mistake()
    assert client.list_versions("sql") == before


def test_a_keys_patterns_cover_versions_and_a_name_with_an_at_sign_wins(client, served, answered_by):
    for name, source in [("shared", "r4"), ("shared", "r4b"), ("secret", "qv")]:
        client.load_adapter(name, source)
    with Client(served.address, api_key=GUEST) as guest:
        assert answered_by(guest, "shared@2") == (2, "r4b")
        assert numbers(guest, "shared") == [1, 2]
        with refused("NOT_FOUND", "no adapter named 'secret@1'"):  # Only as a whole name does it fit "*1".
            answered_by(guest, "secret@1")
        for forbidden in (lambda: guest.list_versions("secret"), lambda: guest.roll_back_adapter("shared")):
            with refused("PERMISSION_DENIED"):
                forbidden()

        client.load_adapter("shared@2", "r17")
        assert answered_by(client, "shared@2") == answered_by(client, "shared@2@1") == (1, "r17")
        with refused("PERMISSION_DENIED", "shared@2"):
            answered_by(guest, "shared@2")


def test_the_commands(client, adapters, plain_adapters):
    def states(result):
        return [line.split()[:3] for line in result.output.splitlines()[1:]]

    adapters("load", "sql", "r4")
    assert "2 (held)" in adapters("upload", "sql", plain_adapters / "r4b", "--hold", "--note", "[b]new[/b]").output
    assert adapters("history", "sql").output.endswith("[b]new[/b]\n")
    assert states(adapters("split", "sql", "1=90", "2=10")) == [["1", "live", "90%"], ["2", "held", "10%"]]
    assert states(adapters("promote", "sql", "2")) == [["1", "-", "-"], ["2", "live", "100%"]]
    assert states(adapters("rollback", "sql")) == [["1", "live", "100%"], ["2", "-", "-"]]
    assert "is not VERSION=WEIGHT" in adapters("split", "sql", "90").output


def test_the_async_client(client, served):
    async def scenario():
        async with AsyncClient(served.address, api_key=ADMIN) as other:
            await other.load_adapter("sql", "r4")
            await other.load_adapter("sql", "r4b", hold=True, note="next")
            return [
                await other.split_adapter("sql", {1: 1, 2: 3}),
                await other.promote_version("sql", 2),
                await other.roll_back_adapter("sql"),
                await other.list_versions("sql"),
            ]

    assert [versions[1].share for versions in asyncio.run(scenario())] == [0.75, 1, 0, 0]


def test_the_gateway_passes_the_user_on_and_says_which_version_answered(client, served):
    client.load_adapter("sql", "r4")
    url = served.wait_for(r"OpenAI's API is at (\S+)\.\n")[1]
    with openai.OpenAI(base_url=url, api_key=ADMIN, http_client=openai.DefaultHttpxClient(trust_env=False)) as http:
        for name in ("sql", "only held"):
            http.post("/load_lora_adapter", body={"lora_name": name, "lora_path": "r4b", "hold": True}, cast_to=str)
        client.split_adapter("sql", {1: 1, 2: 1})
        chat = [{"role": "user", "content": "x"}]
        for user in "abcdef":
            replies = [
                http.chat.completions.with_raw_response.create(model="sql", messages=chat, max_tokens=1, user=user),
                http.responses.with_raw_response.create(model="sql", input="x", max_output_tokens=1, user=user),
                http.embeddings.with_raw_response.create(model="sql", input="x", user=user),
            ]
            assert {reply.headers["x-adapter-version"] for reply in replies} == {str(version_for(client, "sql", user))}

        choices = http.completions.with_raw_response.create(model="sql", prompt="x", max_tokens=1, n=12)
        assert choices.headers["x-adapter-version"] in ("1", "2")
        assert http.models.retrieve("sql@2").id == "sql@2"
        assert "only held" not in [model.id for model in http.models.list()]


def test_comparing_gives_pefts_agreement_and_divergence(client, oracles):
    comparison = compare_on(client, "the fox", "r4", "r4b", max_tokens=12)
    prompt = client.tokenize("the fox")
    tokens = prompt + [score.token_id for score in comparison.first.scores]
    ours, theirs = (tiny.logprobs(oracles[source], tokens)[len(prompt) - 1 : -1] for source in ("r4", "r4b"))
    assert comparison.agreed == (ours.argmax(1) == theirs.argmax(1)).sum()
    for divergence, p, q in zip(comparison.divergences, ours.exp(), theirs.exp(), strict=True):
        known = (p >= p.topk(ALTERNATIVES).values[-1]) & (q >= q.topk(ALTERNATIVES).values[-1])
        known[p.argmax()] = True
        lumped = [Categorical(torch.cat([side[known], side[~known].sum(0, keepdim=True)])) for side in (p, q)]
        assert divergence == pytest.approx(kl_divergence(*lumped).item(), abs=TOLERANCE)
        assert divergence < kl_divergence(Categorical(p), Categorical(q))


def test_the_compare_command(client, adapters, tmp_path):
    client.load_adapter("sql", "r4")
    file = tmp_path / "prompts.txt"
    file.write_text("the fox\r\n\r\n[/b] jumps\r\n", encoding="utf-8-sig")
    same = adapters("compare", "sql@1", "r4", "--prompts", file, "--max-tokens", 4).output
    assert "[/b] jumps" in same
    assert "sql@1 (version 1)" in same
    assert "Identical answers: 2 of 2. Agreement: 100.0%" in same
    assert float(same.split()[-4]) < 1e-5
    assert float(adapters("compare", "sql", "base", "--prompts", file, "--max-tokens", 4).output.split()[-4]) > 0.01


def test_prompts_as_json_lines(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    file = tmp_path / "prompts.jsonl"
    file.write_text(f'{{"prompt": "two\\nlines"}}\n\n{json.dumps({"messages": chat})}', encoding="utf-16")
    assert read_prompts(file, raw=True) == {1: "two\nlines", 3: chat}
    for bad in ("{", "[]", '{"prompt": "x", "seed": 1}', '{"messages": [{"role": "user"}]}'):
        file.write_text(f"\n{bad}")
        with pytest.raises(ValueError, match="line 2"):
            read_prompts(file, raw=False)


def test_history_and_a_split_survive_kill_9_and_old_versions_give_way(tied, plain_adapters, answered_by, tmp_path):
    """The disk's budget has room for three adapters of rank 4."""
    size = sum(path.stat().st_size for path in (plain_adapters / "r4").glob("adapter_*"))
    others = [tiny.save_adapter(tied, tmp_path / f"other {seed}", seed=seed, r=4) for seed in (10, 11, 12)]
    broken = shutil.copytree(others[0], tmp_path / "broken")
    (broken / "adapter_config.json").write_text("{")
    flags = "--state-dir", tmp_path / "state", "--adapter-disk", f"{int(3.5 * size) >> 10}KiB"
    users = list("abcdefghij")

    with Server(tied, *flags) as server, Client(server.address) as client:
        client.upload_adapter("sql", others[0])
        client.upload_adapter("sql", plain_adapters / "r4")
        client.upload_adapter("sql", plain_adapters / "r4b", hold=True, note="a canary")
        before = client.split_adapter("sql", {2: 1, 3: 1})
        sides = [version_for(client, "sql", user) for user in users]
        server.process.kill()

    with Server(tied, *flags) as server, Client(server.address) as client:
        assert client.list_versions("sql") == before
        weights = max(tmp_path.glob("state/weights/*/*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        with refused("INVALID_ARGUMENT", "damaged"):
            client.promote_version("sql", 1)
        with refused("INVALID_ARGUMENT", "adapter_config.json"):
            client.upload_adapter("other", broken)
        assert client.list_versions("sql") == before
        assert [version_for(client, "sql", user) for user in users] == sides

        client.upload_adapter("other", others[1])
        assert numbers(client, "sql") == [2, 3]
        assert len(list(tmp_path.glob("state/weights/*"))) == 3
        with refused("RESOURCE_EXHAUSTED", "--adapter-disk"):
            client.upload_adapter("third", others[2])
        assert answered_by(client, "sql@3") == (3, "r4b")
