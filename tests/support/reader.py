"""Follows a page's examples as a reader would, in a folder like a clone's."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from lorakeet.cli import main
from lorakeet.scheduler.services.access import Access
from scripts.server import Process
from tests.support.tools import need

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
DEFAULT_SERVER = "127.0.0.1:50051"
ANY_PORT = "127.0.0.1:0"
SERVER_COMMAND = re.compile(r"lorakeet (?P<name>serve|scheduler|executor|gateway) (?P<flags>.*)")
# The line of the log that tells where a flag's port 0 ended up.
ANNOUNCEMENTS = {
    ("serve", "--listen"): r"Serving .* on (\S+)\.\n",
    ("serve", "--http"): r"OpenAI's API is at http://(\S+)/v1",
    ("gateway", "--listen"): r"http://(\S+)/v1",
}
# These install, measure or train. CI runs `make`'s targets and the wheel, and the Go example has a test of its own.
ONLY_PARSED = (
    *("make ", "pip ", "sudo ", "cd clients/", "go ", "python -m scripts.bench", "python -m scripts.soak"),
    *("export ", "docker ", "kubectl ", "helm "),
    "PYTHONPATH=.venv/trainers python -m scripts.rl",
    "python -m scripts.demo_adapters",
    "OMP_NUM_THREADS=1 python -m scripts.demo_adapters",
)


def examples(page):
    """Returns the language and the code of each example on a page."""
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)


def make_clone(folder):
    for name in ("src", "docs", "scripts"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "secret").touch()
    return folder


class Reader(ExitStack):
    """Its servers take free ports, which stand for the page's own from then on. It works in the current folder."""

    def __init__(self, **variables):
        super().__init__()
        self.starts_servers = True  # Otherwise their flags are only checked.
        self._addresses = {}
        self._variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
        self._variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", **variables}

    def follow(self, page):
        """Returns all that the examples print."""
        printed = ""
        for language, code in examples(page):
            if language == "python":
                printed += self._execute(sys.executable, "-c", code)
            elif language == "toml":
                Path("keys.toml").write_text(code)
                Access(Path("keys.toml"))
            else:
                printed += "".join(map(self._follow_shell, code.replace("\\\n", "").splitlines()))
        return printed

    def _follow_shell(self, line):
        if command := SERVER_COMMAND.search(line):
            name = command["name"]
            flags = shlex.split(self._with_real_addresses(command["flags"]), comments=True)
            main.commands[name].make_context(name, list(flags))
            if self.starts_servers:
                self._start(name, flags)
            return ""

        lacks_grpcurl = line.startswith("grpcurl") and not shutil.which("grpcurl")
        lacks_registry = line.startswith("lorakeet registry") and "LORAKEET_REGISTRY" not in self._variables
        if line.startswith(ONLY_PARSED) or lacks_grpcurl or lacks_registry:
            subprocess.run(["bash", "-nc", line], check=True)
            return ""
        if line.startswith("curl"):
            need("curl")
        return self._execute("bash", "-c", line)

    def _start(self, name, flags):
        if "--listen" not in flags:
            flags += ["--listen", DEFAULT_SERVER]
        announced = {}
        for place, flag in enumerate(flags):
            if (name, flag) in ANNOUNCEMENTS:
                announced[flags[place + 1]] = ANNOUNCEMENTS[name, flag]
                flags[place + 1] = ANY_PORT
        server = self.enter_context(Process(name, *flags, env=self._environment()))
        self._addresses |= {address: server.wait_for(line)[1] for address, line in announced.items()}

    def _with_real_addresses(self, text):
        return re.sub(r"127\.0\.0\.1:\d+", lambda found: self._addresses.get(found[0], found[0]), text)

    def _environment(self):
        environment = os.environ | self._variables
        environment["LORAKEET_SERVER"] = self._addresses.get(DEFAULT_SERVER, "unix:absent")
        environment.pop("TRITON_INTERPRET", None)
        return environment

    def _execute(self, *command):
        command = [self._with_real_addresses(word) for word in command]
        done = subprocess.run(command, env=self._environment(), capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr[-2000:]}"
        return done.stdout
