"""The units, and the config file that they read."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from lorakeet.clients import Client
from scripts.server import Process
from tests.support.calls import join
from tests.support.commands import run

UNITS = Path(__file__).parents[2] / "scripts/systemd"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_the_units_verify():
    units = [UNITS / name for name in ("lorakeet.target", "lorakeet-scheduler.service", "lorakeet-executor@0.service")]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_their_command_lines_notify_and_serve(tied, tmp_path):
    config = (UNITS / "lorakeet.toml").read_text().replace('"127.0.0.1:50051"', f'"unix:{tmp_path}/public"')
    config = re.sub(
        r"/(var/lib|run)/lorakeet", str(tmp_path / "own"), re.sub(r'model = ".*"', f'model = "{tied}"', config)
    )
    (tmp_path / "lorakeet.toml").write_text(config)
    with ExitStack() as stack:
        listeners, processes = [], []
        for unit in ("lorakeet-scheduler.service", "lorakeet-executor@.service"):
            command = re.search(r"^ExecStart=(.*)", (UNITS / unit).read_text(), re.M)[1].replace(
                "/etc/lorakeet", str(tmp_path)
            )
            listeners.append(listener := stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)))
            listener.bind(path := str(tmp_path / str(len(listeners))))
            listener.settimeout(60)
            env = {
                "NOTIFY_SOCKET": path,
                "WATCHDOG_USEC": "3000000",
                "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            }
            processes.append(stack.enter_context(Process(program=shlex.split(command), env=os.environ | env)))

        def wait_for(listener, state):
            assert state in (listener.recv(100) for _ in range(120))

        for listener in listeners:
            wait_for(listener, b"READY=1")
        with Client(f"unix:{tmp_path}/public") as client:
            assert len(join(client.generate([5], max_tokens=3, ignore_eos=True)).token_ids) == 3
        for listener, process in zip(listeners[::-1], processes[::-1], strict=True):
            wait_for(listener, b"WATCHDOG=1")
            process.process.terminate()
            wait_for(listener, b"STOPPING=1")
            assert process.process.wait(20) == 0


def test_flags_override_the_environment_which_overrides_the_file(tmp_path):
    text = 'model = "m"\nmax-queue = 1\nmax_stops = 1\nmax_images = 1\nkv_memory = "1MiB"\npipeline_layers = [1, 2]\n'
    text += 'allow_hub_adapters = true\n[adapter]\nsql = "./sql"\n[executor]\ndevice = "cpu"\n'
    (file := tmp_path / "config.toml").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    with mock.patch("lorakeet.cli.launch.serve") as serve:
        done = run(
            "serve", "--config", file, "--max-queue", 3, env={"LORAKEET_MAX_QUEUE": "2", "LORAKEET_MAX_STOPS": "2"}
        )
    assert done.exit_code == 0, done.output
    expected = {"max_queue": 3, "max_stops": 2, "max_images": 1, "kv_memory": 1 << 20, "pipeline_layers": (1, 2)}
    assert (expected | {"adapters": {"sql": "./sql"}, "allow_hub_adapters": True}).items() <= serve.call_args[0][
        0
    ].items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kv_memroy = 1", "did you mean kv_memory?"),
        ("[executor]\ndevise = 1", "did you mean device?"),
        ("max_queue = true", "type"),
    ],
)
def test_a_bad_key_is_an_error(tmp_path, text, cause):
    (file := tmp_path / "config.toml").write_text(text)
    done = run("scheduler", "--model", "m", "--config", file)
    assert (done.exit_code, cause in done.output) == (1, True)
