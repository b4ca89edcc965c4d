"""`lorakeet batch`, and a server that a Python program starts."""

import json
import subprocess

import psutil
import pytest

from lorakeet.clients import UnavailableError, serve
from lorakeet.clients.batch_files import runner
from scripts.server import LORAKEET, Server
from tests.support import tiny
from tests.support.calls import GREEDY, SCORED, ask, assert_matches, eventually
from tests.support.commands import is_gone, run

ADAPTERS = ("r4", "qv", "r17")


def completion(number, **fields):
    body = {"model": ADAPTERS[number % 3], "prompt": tiny.prompt(5, number), "max_tokens": 4, **GREEDY}
    return {"custom_id": f"task {number}", "method": "POST", "url": "/v1/completions", "body": body | fields}


def write_lines(file, entries, **options):
    file.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries), **options)
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def batch(server, tmp_path):
    def run_batch(*flags):
        return run("batch", tmp_path / "in", tmp_path / "out", "--server", server.address, *flags)

    return run_batch


def test_each_route_answers_and_the_work_goes_by_adapter(server, batch, tmp_path):
    chat = {"model": "r4", "messages": [{"role": "user", "content": "é 🦜"}], "max_tokens": 2}
    others = {
        "/v1/chat/completions": chat,
        "/v1/responses": {"model": "r4", "input": "x", "max_output_tokens": 2},
        "/v1/embeddings": {"model": "r4", "input": "x"},
    }
    entries = [
        *map(completion, range(9)),
        *({"custom_id": url, "url": url, "body": body} for url, body in others.items()),
    ]
    write_lines(tmp_path / "in", entries)
    done = batch("--concurrency", 1)
    assert (done.exit_code, done.output.splitlines()[-1]) == (0, "Answered: 12. Failed: 0. Already in the output: 0.")

    bodies = {result["custom_id"]: result["response"]["body"] for result in read_lines(tmp_path / "out")}
    assert [body["model"] for body in bodies.values()] == ["qv"] * 3 + ["r17"] * 3 + ["r4"] * 6
    assert [bodies[url]["object"] for url in others] == ["chat.completion", "response", "list"]
    for number in range(9):
        expected = ask(server, tiny.prompt(5, number), adapter=ADAPTERS[number % 3], max_tokens=4, **GREEDY)
        assert bodies[f"task {number}"]["choices"][0]["text"] == expected.text


def test_a_bad_line_is_reported_by_number_and_the_rest_go_on(batch, tmp_path):
    lines = {
        b"{": "not valid JSON",
        b"[]": "not a JSON object",
        b'{"custom_id": "caf\xe9"}': "not valid UTF-8",
        b"[" * 100_000: "not valid JSON",
        completion(0, seed=1)["custom_id"].join(['{"custom_id": "', '"}']).encode(): "already that of line 1",
    }
    entries = [
        (completion(1) | {"custom_id": 7}, "custom_id must be a string"),
        (completion(2) | {"url": "/v1/unload_lora_adapter"}, "url must be one of"),
        (completion(3) | {"priority": 1}, "unknown fields"),
        (completion(4, stream=True), "cannot be streamed"),
        (completion(5, model="missing"), "no adapter named 'missing'"),
        (completion(6, top_p=7), "top_p"),
    ]
    lines |= {json.dumps(entry).encode(): cause for entry, cause in entries}
    (tmp_path / "in").write_bytes(b"\n".join([json.dumps(completion(0)).encode(), b" ", *lines]))
    done = batch()
    assert f"Answered: 1. Failed: {len(lines)}." in done.output
    for number, cause in enumerate(lines.values(), start=3):
        (report,) = (line for line in done.output.splitlines() if f"Line {number}:" in line)
        assert cause in report
    results = read_lines(tmp_path / "out")
    assert sorted(result["response"]["status_code"] for result in results if not result["error"]) == [200, 400, 404]
    assert f"Already in the output: {1 + len(lines)}." in batch().output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_people_save_them(batch, tmp_path, encoding, newline):
    write_lines(tmp_path / "in", map(completion, range(2)), encoding=encoding, newline=newline)
    assert "Answered: 2. Failed: 0." in batch().output


def test_a_line_that_was_cut_short_runs_again(batch, tmp_path):
    write_lines(tmp_path / "in", map(completion, range(4)))
    batch()
    whole = (tmp_path / "out").read_bytes()
    last_line = whole.splitlines(keepends=True)[-1]
    for kept in (3, 40, len(last_line) - 1):
        (tmp_path / "out").write_bytes(whole.removesuffix(last_line) + last_line[:kept])
        assert "Answered: 1. Failed: 0. Already in the output: 3." in batch().output
        assert len({result["custom_id"] for result in read_lines(tmp_path / "out")}) == 4


@pytest.mark.parametrize("content", ["my notes", '{"id": "batch_req_1", "custom_id": "another"}\n'])
def test_an_output_of_something_else_is_left_alone(batch, tmp_path, content):
    write_lines(tmp_path / "in", [completion(0)])
    (tmp_path / "out").write_text(content)
    assert "cannot resume there" in batch().output
    assert (tmp_path / "out").read_text() == content


def test_a_full_queue_is_waited_for_and_a_lost_server_costs_no_line(tied, plain_adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PATIENCE", 0)
    source = write_lines(tmp_path / "in", map(completion, range(20)))
    with Server(tied, "--adapter-dir", plain_adapters, "--max-queue", 3) as server:
        assert "Answered: 20. Failed: 0." in run("batch", source, tmp_path / "out", "--server", server.address).output

        answer_line = runner.answer_line
        monkeypatch.setattr(runner, "answer_line", lambda *given: server.process.kill() or answer_line(*given))
        done = run("batch", source, tmp_path / "cut", "--server", server.address, "--concurrency", 1)
    assert done.exit_code == 1
    assert "again to resume" in done.output
    assert {result["response"]["status_code"] for result in read_lines(tmp_path / "cut")} == {200}


def test_by_itself_it_resumes_after_kill_9_and_leaves_no_server(tied, plain_adapters, tmp_path):
    source = write_lines(tmp_path / "in", (completion(number, max_tokens=40) for number in range(300)))
    target = tmp_path / "out"
    flags = "batch", source, target, "--model", tied, "--adapter-dir", plain_adapters, "--concurrency", 4
    with subprocess.Popen([*LORAKEET, *map(str, flags)], stderr=subprocess.DEVNULL) as killed:
        try:
            eventually(lambda: target.exists() and target.stat().st_size, seconds=200)
            assert "another batch is writing" in run(*flags).output
            children = psutil.Process(killed.pid).children(recursive=True)
        finally:
            killed.kill()
    eventually(lambda: all(is_gone(child.pid) for child in children))
    assert 0 < target.read_bytes().count(b"\n") < 300

    assert run(*flags).exit_code == 0
    assert sorted(result["custom_id"] for result in read_lines(target)) == sorted(f"task {n}" for n in range(300))


def test_one_statement_starts_a_server_and_one_call_gives_an_answer(tied, plain_adapters):
    prompt = tiny.prompt(10)
    with serve(tied, adapter={"mine": plain_adapters / "r4"}, max_context=64, allow_control_tokens=True) as client:
        answer = client.complete(prompt, adapter="mine", max_tokens=5, **SCORED)
        assert answer.text == "".join(
            part.text for part in client.generate(prompt, adapter="mine", max_tokens=5, **GREEDY)
        )
        info = client.server_info()
    assert_matches(answer, prompt, tiny.load_peft(tied, plain_adapters / "r4"))
    assert info.max_context_tokens == 64
    eventually(lambda: is_gone(info.executors[0].pid))


@pytest.mark.parametrize(("settings", "cause"), [({"max_contxt": 5}, "--max-contxt"), ({}, "no folder")])
def test_a_server_that_cannot_start_says_why(tmp_path, settings, cause):
    with pytest.raises(UnavailableError, match=cause), serve(tmp_path / "missing", **settings):
        pass
