"""The command line."""

import importlib.util
import re
import socket
import subprocess

import pytest

from lorakeet.cli.generate import _print_reply
from lorakeet.protos import inference_pb2 as pb
from scripts.server import LORAKEET, Server
from tests.support import tiny
from tests.support.calls import ask
from tests.support.commands import failure, run


def test_start_up_failures_are_one_line(tied, tmp_path):
    anywhere = "--listen", "127.0.0.1:0"
    assert "no folder" in failure("serve", "--model", tmp_path / "missing", *anywhere)
    assert "--kv-memory" in failure("serve", "--model", tied, "--kv-memory", "1KiB", *anywhere)
    assert "no weights file" in failure("serve", "--model", tied, "--adapter", f"x={tmp_path}", *anywhere)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "already in use" in failure("serve", "--model", tied, "--listen", f"127.0.0.1:{taken.getsockname()[1]}")


def test_generate(server):
    flags = ("--adapter", "r4", "--temperature", 0, "--max-tokens", 9)
    done = run("generate", "the fox", "--server", server.address, *flags)
    expected = ask(server, [{"role": "user", "content": "the fox"}], adapter="r4", temperature=0, max_tokens=9)
    assert done.stdout_bytes == f"{expected.text}\n".encode()
    missing = run("generate", "x", "--server", server.address, "--adapter", "missing")
    assert missing.exit_code == 1
    assert missing.output.count("\n") == 1
    assert "NOT_FOUND" in missing.output


def test_generate_keeps_reasoning_text_and_calls_on_lines_of_their_own(capsys):
    call = pb.ToolCall(name="weather", arguments='{\n "city": "Århus"\n}')
    _print_reply(
        [
            pb.GenerateResponse(reasoning="I need"),
            pb.GenerateResponse(reasoning=" a tool.", text="One"),
            pb.GenerateResponse(tool_calls=[call]),
            pb.GenerateResponse(text=" moment.", finish_reason=pb.FINISH_REASON_TOOL_CALLS),
        ]
    )
    printed = capsys.readouterr()
    assert printed.err == "I need a tool.\n"
    assert printed.out == 'One moment.\n{"name": "weather", "arguments": {"city": "Århus"}}\n'


def test_adapters_commands(tied, plain_adapters):
    with Server(tied, "--adapter-dir", plain_adapters, "--adapter", f"flag={plain_adapters / 'qv'}") as server:

        def adapters(*arguments):
            return run("adapters", *arguments, "--server", server.address)

        loaded = adapters("load", "one", "r4")
        assert re.search(r"one +in_host_memory +no +4 ", loaded.output)
        uploaded = adapters("upload", "two", plain_adapters / "r17", "--pin")
        assert re.search(r"two +on_device +yes +17 ", uploaded.output)
        unpinned = adapters("pin", "two", "--off")
        assert re.search(r"two +on_device +no ", unpinned.output)
        assert adapters("unload", "one").exit_code == 0
        names = [line.split()[0] for line in adapters("list").output.splitlines()]
        assert names == ["NAME", "flag", "qv", "r17", "r4", "r4b", "two"]


def test_check(tied, tmp_path):
    tiny.save_adapter(tied, tmp_path, use_dora=True, added_tokens=2)
    done = subprocess.run(
        [*LORAKEET, "adapters", "check", tmp_path, "--model", tied, "--against-peft"], capture_output=True, text=True
    )
    assert "model.layers.*.mlp.up_proj: rank 4, scale 2, DoRA (2 of 2 layers)" in done.stdout, done.stderr
    assert "added tokens: 2" in done.stdout
    difference_from_peft = float(re.search(r"largest (\S+),", done.stdout)[1])
    effect_of_adapter = float(re.search(r"up to (\S+)\)", done.stdout)[1])
    assert difference_from_peft < 2e-3 < effect_of_adapter

    tiny.edit_json(tmp_path / "adapter_config.json", init_lora_weights="pissa")
    assert "pissa" in failure("adapters", "check", tmp_path, "--model", tied)


@pytest.mark.parametrize("flags", [("--kv-memory", "lots"), ("--adapter", "no-source"), ("--device", "tpu")])
def test_bad_flags(flags):
    done = run("serve", "--model", "x", *flags)
    assert done.exit_code == 2
    assert flags[1] in done.output


def test_kernels_has_no_init_that_would_shadow_the_dependency_of_transformers():
    assert importlib.util.find_spec("lorakeet.kernels").origin is None
