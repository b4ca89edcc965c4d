"""AdapterService, the state folder, and the three tiers."""

import random
import resource
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.clients import Client, ServerError
from lorakeet.clients.uploads import upload_requests
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub
from scripts.server import Process, Server
from tests.support import tiny
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches, eventually, join, refused

PROMPT = tiny.prompt(40)


@pytest.fixture(scope="module")
def check(tied, plain_adapters):
    """That a name is served as one of the plain adapters."""

    def run(server, name, source):
        answer = ask(server, PROMPT, adapter=name, max_tokens=3, logprobs=2, **GREEDY)
        assert_matches(answer, PROMPT, tiny.load_peft(tied, plain_adapters / source))
        return answer

    return run


@pytest.fixture(scope="module")
def live(tied, plain_adapters, tmp_path_factory):
    home = tmp_path_factory.mktemp("live")
    root = shutil.copytree(plain_adapters, home / "root")
    with Server(tied, "--adapter-dir", root, "--state-dir", home / "state", "--max-upload", "1MiB") as server:
        server.root = root
        server.state = home / "state"
        with Client(server.address) as server.client:
            yield server
        assert "Traceback" not in server.log


def listed(client):
    return {adapter.name: adapter for adapter in client.list_adapters()}


def stored(state):
    return sorted(path.name for path in (state / "weights").iterdir()), list((state / "incoming").iterdir())


def test_subfolders_are_read_on_first_use(live, check):
    (live.root / "broken").mkdir()
    assert listed(live.client)["r17"].state == pb.ADAPTER_STATE_UNREAD
    with refused("INVALID_ARGUMENT", "broken", "no weights file"):
        ask(live, PROMPT, adapter="broken")
    answer = check(live, "r17", "r17")
    adapters = listed(live.client)
    assert (adapters["r17"].state, adapters["r17"].rank) == (pb.ADAPTER_STATE_ON_DEVICE, 17)
    assert answer.adapter_digests == [adapters["r17"].digest]
    assert adapters["broken"].state == pb.ADAPTER_STATE_REFUSED
    assert "no weights file" in adapters["broken"].error
    shutil.copytree(live.root / "qv", live.root / "broken", dirs_exist_ok=True)
    check(live, "broken", "qv")
    live.client.unload_adapter("r17")
    assert listed(live.client)["r17"].state == pb.ADAPTER_STATE_UNREAD


def test_replacing_a_name_is_atomic_and_reuses_no_cache(live, check):
    before = stored(live.state)
    folder = shutil.copytree(live.root / "r4", live.root / "changing")
    old = live.client.load_adapter("name", "changing")
    expected = ask(live, PROMPT, adapter="name", max_tokens=1900, **GREEDY)
    running = live.client.generate(PROMPT, adapter="name", max_tokens=1900, **GREEDY)
    first = next(running)
    shutil.copytree(live.root / "r4b", folder, dirs_exist_ok=True)
    new = live.client.load_adapter("name", str(folder))
    answer = check(live, "name", "r4b")
    assert (answer.adapter_digests, answer.usage.cached_prompt_tokens) == ([new.digest], 0)
    live.client.unload_adapter("name")
    finished = join([first, *running])
    assert (finished.token_ids, finished.adapter_digests) == (expected.token_ids, [old.digest])
    with refused("NOT_FOUND", "name"):
        ask(live, PROMPT, adapter="name")
    assert stored(live.state) == before


def test_load_reads_only_under_the_roots(live, plain_adapters):
    (live.root / "escape").symlink_to(plain_adapters / "r4")
    shutil.copytree(live.root / "r4", live.root / "leaky")
    (live.root / "leaky/tokenizer_config.json").symlink_to(plain_adapters / "r4/adapter_config.json")
    for source in (str(plain_adapters / "r4"), "../state", "escape", "leaky", str(plain_adapters / "missing")):
        with refused("PERMISSION_DENIED", "--adapter-dir"):
            live.client.load_adapter("x", source)
    with refused("PERMISSION_DENIED", "--allow-hub-adapters"):
        live.client.load_adapter("x", "someone/adapter")
    with refused("PERMISSION_DENIED"):
        ask(live, PROMPT, adapter="escape")
    with refused("NOT_FOUND", "missing"):
        live.client.load_adapter("x", "missing")
    with refused("INVALID_ARGUMENT", "name"):
        live.client.load_adapter("two\nlines", "r4")
    live.client.load_adapter("../../outside", "r4")
    assert not list(live.state.parent.rglob("outside"))


def test_a_failed_upload_leaves_the_old_version_and_no_litter(live, check, plain_adapters):
    live.client.upload_adapter("kept", plain_adapters / "r4")
    before = stored(live.state)
    good = list(upload_requests("kept", plain_adapters / "r17", False))
    header = pb.UploadAdapterRequest
    cases = [
        (good[:-1], "INVALID_ARGUMENT", "ended after"),
        ([*good, good[-1]], "INVALID_ARGUMENT", "more than"),
        ([*good, header(file="other", chunk=b"x")], "INVALID_ARGUMENT", "other"),
        ([header(name="kept", file_sizes={"../lock": 1})], "INVALID_ARGUMENT", "bare file name"),
        ([header(name="kept", file_sizes={"a": 2 << 20})], "RESOURCE_EXHAUSTED", "--max-upload"),
        (
            [header(name="kept", file="README.md", chunk=b"x", file_sizes={"README.md": 1})],
            "INVALID_ARGUMENT",
            "no weights",
        ),
        ([], "INVALID_ARGUMENT", "no messages"),
    ]
    with grpc.insecure_channel(live.address) as channel:
        upload = AdapterServiceStub(channel).UploadAdapter
        for messages, status, cause in cases:
            with pytest.raises(grpc.RpcError) as caught:
                upload(iter(messages))
            assert caught.value.code().name == status
            assert cause in caught.value.details()

        resume = threading.Event()

        def stalling():
            yield from good[:-1]
            resume.wait()

        call = upload.future(stalling())
        eventually(lambda: stored(live.state)[1])
        call.cancel()
        resume.set()
    eventually(lambda: stored(live.state) == before)

    # A limit on the size of files fails a write just as a full disk does.
    limits = resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for attempt in (live.client.upload_adapter, live.client.load_adapter):
            with refused("RESOURCE_EXHAUSTED", "disk is full"):
                attempt("kept", str(live.root / "r17"))
    finally:
        resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE, limits)
    assert stored(live.state) == before
    check(live, "kept", "r4")


def test_listing_in_pages(live):
    names = []
    request = pb.ListAdaptersRequest(page_size=2)
    with grpc.insecure_channel(live.address) as channel:
        while not names or request.page_token:
            page = AdapterServiceStub(channel).ListAdapters(request)
            assert 0 < len(page.adapters) <= 2
            names += [adapter.name for adapter in page.adapters]
            request.page_token = page.next_page_token
    assert names == sorted(listed(live.client))


def test_an_adapters_own_tokenizer_template_and_end_of_sequence(live, tied):
    folder = tiny.save_adapter(tied, live.root / "own", added_tokens=1)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.save_pretrained(folder)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[77])
    chat = [{"role": "user", "content": "fox"}]
    assert live.client.tokenize(chat, adapter="own") == tokenizer.apply_chat_template(chat, return_dict=False)
    assert live.client.tokenize(chat, adapter="own") != live.client.tokenize(chat)
    for token in (300, 77):
        assert ask(live, chat, adapter="own", max_tokens=3, logit_bias={token: 100}).token_ids == [token]
    assert ask(live, chat, max_tokens=3, logit_bias={77: 100}).token_ids == [77] * 3


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "time limit"),
        ("{{ messages[0].content * 10**10 }}", "memory limit"),
        ("{{ messages[0].content * 10**6 }}", "past the limit"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_an_adapters_template_runs_with_limits(live, check, tmp_path, template, cause):
    folder = shutil.copytree(live.root / "r4", tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text(template)
    live.client.upload_adapter("template", folder)
    with refused("INVALID_ARGUMENT", "chat template", cause):
        ask(live, [{"role": "user", "content": "x"}], adapter="template")
    check(live, "template", "r4")


def test_an_adapter_that_overflows_fails_alone(live, check):
    file = shutil.copytree(live.root / "r4", live.root / "huge") / "adapter_model.safetensors"
    save_file({key: torch.full_like(tensor, 1e30) for key, tensor in load_file(file).items()}, file)
    running = live.client.generate(PROMPT, max_tokens=600, **GREEDY)
    first = next(running)
    with refused("INTERNAL", "NaN"):
        ask(live, PROMPT, adapter="huge", repetition_penalty=2, **SCORED)
    assert join([first, *running]).token_ids == ask(live, PROMPT, max_tokens=600, **GREEDY).token_ids
    check(live, "qv", "qv")


def test_adapters_and_pins_survive_kill_9(tied, plain_adapters, check, tmp_path):
    root = shutil.copytree(plain_adapters, tmp_path / "root")
    state = tmp_path / "new/state"
    with Server(tied, "--adapter-dir", root, "--state-dir", state) as server, Client(server.address) as client:
        loaded = client.load_adapter("loaded", "r4", pinned=True)
        uploaded = client.upload_adapter("uploaded", root / "r17")
        assert (loaded.pinned, loaded.state) == (True, pb.ADAPTER_STATE_ON_DEVICE)
        client.pin_adapter("qv")
        client.upload_adapter("gone", root / "r4b")
        client.unload_adapter("gone")
        with Process("serve", "--model", tied, "--listen", "127.0.0.1:0", "--state-dir", state) as second:
            assert second.process.wait() == 1
            assert "another server" in second.log
        server.process.kill()
    shutil.rmtree(root)
    for litter in ("incoming/half", "weights/orphan"):
        (state / litter).mkdir()

    with Server(tied, "--state-dir", state) as server, Client(server.address) as client:
        adapters = listed(client)
        assert {name: adapter.pinned for name, adapter in adapters.items()} == {
            "loaded": True,
            "qv": True,
            "uploaded": False,
        }
        assert (adapters["loaded"], adapters["uploaded"].digest) == (loaded, uploaded.digest)
        assert [len(names) for names in stored(state)] == [3, 0]
        check(server, "loaded", "r4")
        file = max(state.glob("weights/*/*.safetensors"), key=lambda path: path.stat().st_size)
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
        with refused("INVALID_ARGUMENT", "damaged"):
            ask(server, PROMPT, adapter="uploaded")
        client.upload_adapter("uploaded", plain_adapters / "r17")
        check(server, "uploaded", "r17")

    with closing(sqlite3.connect(state / "registry.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with Process("serve", "--model", tied, "--listen", "127.0.0.1:0", "--state-dir", state) as newer:
        assert newer.process.wait() == 1
        assert "format version 99" in newer.log


@pytest.fixture(scope="module")
def tight(tied, plain_adapters):
    """The pool holds one rank-4 adapter and the rank-1. Host memory and the disk hold two of rank 4, and no more."""
    budgets = "--adapter-memory", "80KiB", "--adapter-host-memory", "124KiB", "--adapter-disk", "130KiB"
    with Server(tied, "--adapter-dir", plain_adapters, *budgets) as server, Client(server.address) as server.client:
        yield server


def test_adapters_take_turns_within_the_budgets(tight, tied, plain_adapters):
    """An adapter of q and v also lands in pages and slots that one of all seven projections has just left."""
    requests = [
        (tiny.prompt(30, seed), SCORED | {"adapter": ("r4", "r4b", "qv")[seed % 3], "max_tokens": 20})
        for seed in range(18)
    ]
    oracles = {name: tiny.load_peft(tied, plain_adapters / name) for name in ("r4", "r4b", "qv")}
    for (prompt, options), answer in zip(requests, ask_together(tight, requests), strict=True):
        assert_matches(answer, prompt, oracles[options["adapter"]])
    assert 0 < tight.shared_bytes() <= 124 << 10
    for name in ("qv", "r4", "r4b"):
        ask(tight, PROMPT, adapter=name, max_tokens=1)
    states = {adapter.name: adapter.state for adapter in tight.client.list_adapters()}
    expected = [pb.ADAPTER_STATE_ON_DISK, pb.ADAPTER_STATE_IN_HOST_MEMORY, pb.ADAPTER_STATE_ON_DEVICE]
    assert [states[name] for name in ("qv", "r4", "r4b")] == expected


def test_an_aborted_request_releases_its_adapter(tight, check):
    for _ in tight.client.generate(PROMPT, adapter="r4", **GREEDY):
        break
    tight.client.unload_adapter("r4")
    check(tight, "r4b", "r4b")


def test_a_cold_adapter_gets_its_turn_under_steady_load(tight, check):
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            ask(tight, PROMPT, adapter="r4", max_tokens=100, **GREEDY)

    threads = [threading.Thread(target=keep_busy) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: tight.client.server_info().running_requests >= 2)
        check(tight, "r4b", "r4b")
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_what_cannot_fit_is_refused_with_both_sizes(tight, check):
    client = tight.client
    with refused("RESOURCE_EXHAUSTED", "124KiB", "the adapter takes 2"):
        ask(tight, PROMPT, adapter="r17")
    with refused("RESOURCE_EXHAUSTED", "130KiB", "--adapter-disk"):
        client.load_adapter("big", "r17")
    client.load_adapter("pinned", "r4", pinned=True)
    for attempt in (lambda: client.pin_adapter("r4b"), lambda: ask(tight, PROMPT, adapter="r4b")):
        with refused("RESOURCE_EXHAUSTED", "80KiB", "pins leave"):
            attempt()
    check(tight, "qv", "qv")
    assert client.load_adapter("pinned", "r4b", pinned=True).state == pb.ADAPTER_STATE_ON_DEVICE
    check(tight, "pinned", "r4b")
    assert not client.pin_adapter("pinned", pinned=False).pinned
    check(tight, "r4", "r4")


def test_every_answer_is_its_versions_while_names_change_under_load(tied, plain_adapters, tmp_path):
    sources = ["r4", "r4b", "qv"]
    budgets = "--adapter-memory", "150KiB", "--adapter-host-memory", "150KiB"
    with (
        Server(
            tied, "--adapter-dir", plain_adapters, "--state-dir", tmp_path, "--kv-memory", "128KiB", *budgets
        ) as server,
        Client(server.address, timeout=100) as client,
    ):
        answers = [ask(server, PROMPT, adapter=source, max_tokens=30, **GREEDY) for source in sources]
        expected = {answer.adapter_digests[0]: answer.token_ids for answer in answers}

        def act(seed):
            rng = random.Random(seed)
            name = rng.choice("xyz")
            source = rng.choice(sources)
            with Client(server.address, timeout=rng.uniform(0.002, 0.05)) as hurried:
                caller = hurried if rng.random() < 0.25 else client
                roll = rng.random()
                try:
                    if roll < 0.15:
                        caller.load_adapter(name, source, pinned=rng.random() < 0.2)
                    elif roll < 0.25:
                        caller.upload_adapter(name, plain_adapters / source)
                    elif roll < 0.3:
                        caller.unload_adapter(name)
                    elif roll < 0.35:
                        caller.pin_adapter(name, pinned=rng.random() < 0.5)
                    elif roll < 0.42:
                        join(caller.generate(PROMPT, blend={name: rng.random(), "qv": 1}, max_tokens=5))
                    else:
                        answer = join(caller.generate(PROMPT, adapter=name, max_tokens=30, **GREEDY))
                        assert answer.token_ids == expected[answer.adapter_digests[0]]
                        return True
                except ServerError as error:
                    allowed = ["NOT_FOUND", "RESOURCE_EXHAUSTED"]
                    if caller is hurried:
                        allowed += ["DEADLINE_EXCEEDED", "CANCELLED"]
                    if error.code.name not in allowed:
                        raise
            return False

        with ThreadPoolExecutor(8) as threads:
            assert sum(threads.map(act, range(400))) > 40
        for name in "xyz":
            client.load_adapter(name, "qv")
            client.unload_adapter(name)
        eventually(lambda: stored(tmp_path) == ([], []))
        for source in ("r4", "r4b"):  # Both fit only if every lease and pin has come back.
            assert client.pin_adapter(source).state == pb.ADAPTER_STATE_ON_DEVICE
        assert "Traceback" not in server.log
