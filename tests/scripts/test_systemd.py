"""The units, and the config file that they read."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue
from socketserver import BaseRequestHandler, UnixDatagramServer
from threading import Thread
from unittest import mock

import click
import pytest

from lorakeet.cli import main
from lorakeet.clients import Client
from scripts.server import Process
from tests.support.calls import join
from tests.support.commands import run
from tests.support.gateway import PATIENCE, answer_on

UNITS = Path(__file__).parents[2] / "scripts/systemd"
CONFIG = """\
model = "m"
max-queue = 1
max_stops = 1
max_images = 1
kv_memory = "1MiB"
pipeline_layers = [1, 2]
allow_hub_adapters = true
[adapter]
sql = "./sql"
[executor]
device = "cpu"
"""


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_the_units_verify():
    units = [UNITS / name for name in ("lorakeet.target", "lorakeet-scheduler.service", "lorakeet-executor@0.service")]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout + done.stderr == ""


def write_config(folder, model):
    """Copies the units' config file, with a test's own model and paths."""
    config = (UNITS / "lorakeet.toml").read_text()
    config = config.replace('"127.0.0.1:50051"', f'"unix:{folder}/public"')
    config = config.replace('# http = "127.0.0.1:8000"', 'http = "127.0.0.1:0"')
    config = config.replace("# served_model_name", "served_model_name")
    config = re.sub(r'model = ".*"', f'model = "{model}"', config)
    config = re.sub(r"/(var/lib|run)/lorakeet", str(folder / "own"), config)
    (folder / "lorakeet.toml").write_text(config)


@contextmanager
def notifications_at(path):
    """Reads them as they come. The kernel may keep as few as ten, and a sender drops those that do not fit."""
    notifications = SimpleQueue()

    class Handler(BaseRequestHandler):
        def handle(self):
            datagram, _ = self.request
            notifications.put(datagram)

    with UnixDatagramServer(path, Handler) as listener:
        Thread(target=listener.serve_forever, args=[0.05]).start()
        try:
            yield notifications
        finally:
            listener.shutdown()


class Unit:
    """Runs a unit's command line as systemd would, and listens for its notifications."""

    def __init__(self, name, folder, stack):
        command = re.search(r"^ExecStart=(.*)", (UNITS / name).read_text(), re.M)[1]
        command = command.replace("/etc/lorakeet", str(folder))
        socket_path = str(folder / name.removeprefix("lorakeet-").removesuffix(".service"))
        self._notifications = stack.enter_context(notifications_at(socket_path))
        env = {
            "NOTIFY_SOCKET": socket_path,
            "WATCHDOG_USEC": "3000000",
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        }
        self.command = stack.enter_context(Process(program=shlex.split(command), env=os.environ | env))
        self.process = self.command.process

    def wait_for(self, state):
        notifications = (self._notifications.get(timeout=PATIENCE) for _ in range(120))
        assert state in notifications


def test_their_command_lines_notify_and_serve(tied, tmp_path):
    write_config(tmp_path, tied)
    with ExitStack() as stack:
        scheduler = Unit("lorakeet-scheduler.service", tmp_path, stack)
        executor = Unit("lorakeet-executor@.service", tmp_path, stack)
        scheduler.wait_for(b"READY=1")
        gateway = HTTPConnection(scheduler.command.wait_for(r"http://(\S+)/v1")[1], timeout=PATIENCE)
        gateway.request("GET", "/v1/models")
        assert json.loads(answer_on(gateway).body)["data"][0]["id"] == "smollm2"
        executor.wait_for(b"READY=1")

        with Client(f"unix:{tmp_path}/public") as client:
            answer = join(client.generate([5], max_tokens=3, ignore_eos=True))
        assert len(answer.token_ids) == 3

        for unit in (executor, scheduler):
            unit.wait_for(b"WATCHDOG=1")
            unit.process.terminate()
            unit.wait_for(b"STOPPING=1")
            assert unit.process.wait(20) == 0


def test_flags_override_the_environment_which_overrides_the_file(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(CONFIG.replace("\n", "\r\n"), "utf-8-sig")
    env = {"LORAKEET_MAX_QUEUE": "2", "LORAKEET_MAX_STOPS": "2"}
    with mock.patch("lorakeet.cli.launch.serve") as serve:
        done = run("serve", "--config", file, "--max-queue", 3, env=env)
    assert done.exit_code == 0, done.output

    settings = serve.call_args.args[0]
    assert settings["max_queue"] == 3
    assert settings["max_stops"] == 2
    assert settings["max_images"] == 1
    assert settings["kv_memory"] == 1 << 20
    assert settings["pipeline_layers"] == (1, 2)
    assert settings["adapters"] == {"sql": "./sql"}
    assert settings["allow_hub_adapters"] is True


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kv_memroy = 1", "did you mean kv_memory?"),
        ("[executor]\ndevise = 1", "did you mean device?"),
        ("max_queue = true", "type"),
    ],
)
def test_a_bad_key_is_an_error(tmp_path, text, cause):
    file = tmp_path / "config.toml"
    file.write_text(text)
    done = run("scheduler", "--model", "m", "--config", file)
    assert done.exit_code == 1
    assert cause in done.output


def test_an_executor_takes_its_own_table_and_checks_the_whole_file(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(CONFIG)
    settings = main.commands["executor"].make_context("executor", ["--config", str(file)]).params
    assert settings["device"] == "cpu"
    assert settings["kv_memory"] is None

    file.write_text("max_queu = 1")
    with pytest.raises(click.ClickException, match="`lorakeet serve`; did you mean max_queue"):
        main.commands["executor"].make_context("executor", ["--config", str(file)])
