"""The command line."""

import importlib.util
import json
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lorakeet.cli import main
from lorakeet.cli.generate import _print_reply
from lorakeet.common import extras
from lorakeet.common.errors import LorakeetError
from lorakeet.models.families import FAMILIES
from lorakeet.protos import inference_pb2 as pb
from scripts.server import LORAKEET, Server
from tests.support import tiny
from tests.support.calls import ask
from tests.support.commands import failure, in_bash, run, try_suggested_command
from tests.support.tools import need

ROOT = Path(__file__).parents[2]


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

        listed = json.loads(adapters("list", "--json").stdout)
        assert [adapter["name"] for adapter in listed] == names[1:]
        assert listed[-1].items() >= {"state": "on_device", "rank": 17, "pinned": False, "warnings": []}.items()
        assert listed[-1]["size_bytes"] > 0
        (version,) = json.loads(adapters("history", "two", "--json").stdout)
        assert (version["number"], version["live"], version["digest"]) == (1, True, listed[-1]["digest"])


def test_status_as_json(server):
    ask(server, [5], adapter="r4", max_tokens=1)
    status = json.loads(run("status", "--json", "--server", server.address).stdout)
    assert status["server"]["generated_tokens"] >= 1
    assert status["server"]["executors"][0]["device"]
    assert "r4" in [stats["adapter"] for stats in status["adapters"]]
    assert "cannot go with --json" in run("status", "--json", "--watch").output


@pytest.mark.parametrize("command", ["serve", "scheduler"])
def test_help_is_in_groups_with_five_flags_first(command):
    _, *groups = re.split(r"^\w.*:\n", run(command, "--help").output, flags=re.M)
    flags = [re.findall(r"^  (?:-h, )?(--[\w-]+)", group, re.M) for group in groups]
    assert flags[0] == ["--model", "--adapter", "--adapter-dir", "--http", "--state-dir"]
    assert flags[-1] == ["--config", "--help"]
    public = [option.opts[0] for option in main.commands[command].params if not option.hidden]
    assert sorted(flag for group in flags for flag in group) == sorted([*public, "--help"])


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("doc", ["doctor"]),
        ("serve --kv", ["--kv-dtype", "--kv-memory"]),
        ("serve --quantize n", ["nf4", "nf4-double"]),
        ("generate hello --adapter r4", ["r4", "r4b"]),
        ("adapters history q", ["qv"]),
        ("adapters history --server unix:/absent q", []),
    ],
)
def test_bash_completes(server, line, offered):
    script = f"""
        eval "$(lorakeet completion bash)"
        COMP_WORDS=(lorakeet {line})
        COMP_CWORD={len(line.split())}
        _lorakeet_completion lorakeet
        echo "${{COMPREPLY[@]}}"
    """
    assert sorted(in_bash(script, LORAKEET_SERVER=server.address).split()) == offered


def test_start_up_ends_with_a_command_that_works(server):
    command = server.wait_for(r"Try: (.*)\n")[1]
    assert "Its adapters include qv, r17, r4, r4b." in server.log
    assert command.startswith("lorakeet generate 'Who are you?' --adapter=qv")
    assert in_bash(command)


@pytest.mark.parametrize("http", [(), ("--http", "127.0.0.1:0")], ids=["command", "curl"])
def test_the_command_to_try_suits_a_model_without_a_chat_template(tied, tmp_path, http):
    need("curl")
    base = shutil.copytree(tied, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with Server(base, *http) as server:
        printed = try_suggested_command(server)
    assert '"text_completion"' in printed if http else printed


def test_the_command_to_try_keeps_a_name_as_text(tied, plain_adapters):
    need("curl")
    name = """it's "$(false)" é"""
    with Server(tied, "--adapter", f"{name}={plain_adapters / 'qv'}", "--http", "127.0.0.1:0") as server:
        reply = json.loads(try_suggested_command(server))
    assert reply["model"] == name
    assert reply["usage"]["completion_tokens"] > 0


@pytest.mark.parametrize("extra", extras.MODULES)
def test_a_missing_extra_names_the_command_that_installs_it(extra, monkeypatch):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    assert {re.match(r"\w+", line)[0] for line in declared} == set(extras.MODULES[extra])
    monkeypatch.setitem(sys.modules, extras.MODULES[extra][0], None)
    with pytest.raises(LorakeetError, match=re.escape(f"pip install 'lorakeet[{extra}]'")):
        extras.require_extra(extra, "this")


def test_doctor(tied, tmp_path):
    def doctor(*flags):
        return subprocess.run([*LORAKEET, "doctor", "--model", *flags], capture_output=True, text=True)

    fits = doctor(tied, "--device", "cpu")
    assert fits.returncode == 0
    assert re.search(r"Served +yes\nFamily +llama, .* a context of 2,048 tokens\n", fits.stdout)
    assert re.search(r"Kernels +native \w+, in float32\n.*\n.*\nVerdict +It fits", fits.stdout)

    tiny.edit_json(tmp_path / "config.json", model_type="gpt2")
    refused = doctor(tmp_path, "--json")
    report = json.loads(refused.stdout)
    assert (refused.returncode, report["served"]) == (1, False)
    assert "'gpt2'" in report["problem"]
    assert all(family.model_types[0] in report["problem"] for family in FAMILIES)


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
