"""The command line, and the lives of the processes."""

import importlib.util
import os
import re
import signal
import socket
import subprocess

import psutil
import pytest
from click.testing import CliRunner

from lorakeet.cli import main
from lorakeet.clients import Client
from scripts.server import LORAKEET, Process, Server
from tests.support import tiny
from tests.support.calls import GREEDY, ask, eventually, join, refused


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def failure(*arguments):
    done = subprocess.run([*LORAKEET, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    (line,) = [line for line in (done.stdout + done.stderr).splitlines() if " INFO " not in line]
    assert done.returncode == 1
    return line


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_start_up_failures_are_one_line(tied, tmp_path):
    anywhere = "--listen", "127.0.0.1:0"
    assert "no folder" in failure("serve", "--model", tmp_path / "missing", *anywhere)
    assert "--kv-memory" in failure("serve", "--model", tied, "--kv-memory", "1KiB", *anywhere)
    assert "no weights file" in failure("serve", "--model", tied, "--adapter", f"x={tmp_path}", *anywhere)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "already in use" in failure("serve", "--model", tied, "--listen", f"127.0.0.1:{taken.getsockname()[1]}")


def test_generate(server):
    done = run(
        "generate", "the fox", "--server", server.address, "--adapter", "r4", "--temperature", 0, "--max-tokens", 9
    )
    expected = ask(server, [{"role": "user", "content": "the fox"}], adapter="r4", temperature=0, max_tokens=9)
    assert done.stdout_bytes == f"{expected.text}\n".encode()
    missing = run("generate", "x", "--server", server.address, "--adapter", "missing")
    assert (missing.exit_code, missing.output.count("\n")) == (1, 1)
    assert "NOT_FOUND" in missing.output


def test_adapters_commands_then_kill_9_leaves_no_executor(tied, plain_adapters):
    with Server(tied, "--adapter-dir", plain_adapters, "--adapter", f"flag={plain_adapters / 'qv'}") as server:
        at = "--server", server.address
        assert re.search(r"one +on_disk +no +4 ", run("adapters", "load", "one", "r4", *at).output)
        assert re.search(
            r"two +on_device +yes +17 ", run("adapters", "upload", "two", plain_adapters / "r17", "--pin", *at).output
        )
        assert re.search(r"two +on_device +no ", run("adapters", "pin", "two", "--off", *at).output)
        assert run("adapters", "unload", "one", *at).exit_code == 0
        names = [line.split()[0] for line in run("adapters", "list", *at).output.splitlines()]
        assert names == ["NAME", "flag", "qv", "r17", "r4", "r4b", "two"]
        with Client(server.address) as client:
            executor = client.server_info().executors[0].pid
        server.process.kill()
        eventually(lambda: is_gone(executor))


def test_check(tied, tmp_path):
    tiny.save_adapter(tied, tmp_path, use_dora=True, added_tokens=2)
    done = subprocess.run(
        [*LORAKEET, "adapters", "check", tmp_path, "--model", tied, "--against-peft"], capture_output=True, text=True
    )
    assert "model.layers.*.mlp.up_proj: rank 4, scale 2, DoRA (2 of 2 layers)" in done.stdout, done.stderr
    assert "added tokens: 2" in done.stdout
    assert (
        float(re.search(r"largest (\S+),", done.stdout)[1]) < 2e-3 < float(re.search(r"up to (\S+)\)", done.stdout)[1])
    )
    tiny.edit_json(tmp_path / "adapter_config.json", init_lora_weights="pissa")
    assert "pissa" in failure("adapters", "check", tmp_path, "--model", tied)


def test_scheduler_and_executor_apart(tied, server, tmp_path):
    link = f"unix:{tmp_path}/link"
    with Process("scheduler", "--model", tied, "--listen", "127.0.0.1:0", "--executor-listen", link) as scheduler:
        assert "dtype differs" in failure("executor", "--scheduler", link, "--dtype", "float16")
        with Process("executor", "--scheduler", link) as first:
            scheduler.address = scheduler.wait_for(r"Serving .* on (\S+)\.\n")[1]
            with Client(scheduler.address) as client:
                running = client.generate([5], **GREEDY)
                next(running)
                first.process.kill()
                with refused("UNAVAILABLE", "executor"):
                    join(running)
        with Process("executor", "--scheduler", link) as second:
            scheduler.wait_for(f"Executor {second.process.pid} is ready")
            assert ask(scheduler, [5], max_tokens=9, **GREEDY) == ask(server, [5], max_tokens=9, **GREEDY)
            scheduler.process.send_signal(signal.SIGTERM)
            assert (scheduler.process.wait(20), second.process.wait(20)) == (0, 0)
        assert "Traceback" not in scheduler.log


def test_serve_fails_when_its_executor_dies(tied):
    with Server(tied) as server, Client(server.address) as client:
        os.kill(client.server_info().executors[0].pid, signal.SIGKILL)
        assert server.process.wait(20) == 1
        assert server.log.endswith("the executor exited with status -9\n")


@pytest.mark.parametrize("flags", [("--kv-memory", "lots"), ("--adapter", "no-source"), ("--device", "tpu")])
def test_bad_flags(flags):
    done = run("serve", "--model", "x", *flags)
    assert done.exit_code == 2
    assert flags[1] in done.output


def test_kernels_has_no_init_that_would_shadow_the_dependency_of_transformers():
    assert importlib.util.find_spec("lorakeet.kernels").origin is None
