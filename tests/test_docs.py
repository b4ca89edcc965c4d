"""Runs the examples of the README and the manual, in order, against the server that the README starts."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from lorakeet.cli import main
from lorakeet.scheduler.services.access import Access
from scripts.server import Process

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
DEFAULT_SERVER = "127.0.0.1:50051"
DEFAULT_GATEWAY = "127.0.0.1:8000"
# These run until they are stopped, so only their flags are checked.
SERVER_COMMAND = re.compile(r"lorakeet (?P<name>serve|scheduler|executor|gateway) (?P<flags>.*)")
# These install, measure or train. CI runs `make`'s targets and the wheel, and the Go example has a test of its own.
ONLY_PARSED = (
    *("make ", "pip ", "sudo ", "cd clients/", "go ", "python -m scripts.bench", "python -m scripts.soak"),
    *("export ", "lorakeet registry ", "docker ", "kubectl ", "helm "),  # These need a database or a cluster.
    *(
        "PYTHONPATH=.venv/trainers python -m scripts.rl",
        "python -m scripts.demo_adapters",
        "OMP_NUM_THREADS=1 python -m scripts.demo_adapters",
    ),
)


def examples(page):
    """Returns the language and the code of each example on a page."""
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)


def readme_command(name):
    """Returns the first line of the README's examples that runs this subcommand."""
    lines = [line for _, code in examples(README) for line in code.splitlines()]
    return next(line for line in lines if line.startswith(f"lorakeet {name}"))


class Reader:
    """Follows one page's examples in a folder like a clone's, with running servers in place of the default ports."""

    def __init__(self, folder, server_address, gateway_address):
        self.printed = []
        self._folder = folder
        self._server_address = server_address
        self._gateway_address = gateway_address

    def follow(self, language, code):
        code = code.replace(DEFAULT_SERVER, self._server_address)
        code = code.replace(DEFAULT_GATEWAY, self._gateway_address)
        if language == "python":
            self._execute(sys.executable, "-c", code)
        elif language == "toml":
            key_file = self._folder / "keys.toml"
            key_file.write_text(code)
            Access(key_file)
        else:
            for line in code.replace("\\\n", "").splitlines():
                self._follow_shell(line)

    def _follow_shell(self, line):
        server_command = SERVER_COMMAND.search(line)
        lacks_grpcurl = line.startswith("grpcurl") and not shutil.which("grpcurl")
        if server_command:
            name = server_command["name"]
            main.commands[name].make_context(name, shlex.split(server_command["flags"], comments=True))
        elif line.startswith(ONLY_PARSED) or lacks_grpcurl:
            subprocess.run(["bash", "-nc", line], check=True)
        else:
            self._execute("bash", "-c", line)

    def _execute(self, *command):
        env = {"LORAKEET_SERVER": self._server_address, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr[-2000:]}"
        self.printed.append(done.stdout)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for name in ("src", "docs", "scripts"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "secret").touch()
    return folder


@pytest.fixture(scope="module")
def readme_server(clone):
    command = readme_command("serve").replace(" src/", f" {clone}/src/").replace(" state", f" {clone}/state")
    arguments = shlex.split(command.replace(DEFAULT_GATEWAY, "127.0.0.1:0"))[1:]
    with Process(*arguments, "--listen", "127.0.0.1:0") as server:
        yield server


@pytest.fixture(scope="module")
def server_address(readme_server):
    return readme_server.wait_for(r"Serving .* on (\S+)\.\n")[1]


@pytest.fixture(scope="module")
def gateway_address(readme_server):
    return readme_server.wait_for(r"OpenAI's API is at http://(\S+)/v1")[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, clone, server_address, gateway_address, monkeypatch):
    monkeypatch.chdir(clone)
    reader = Reader(clone, server_address, gateway_address)
    for language, code in examples(page):
        reader.follow(language, code)
    if page == README:
        answers = [text for text in reader.printed if "A parrot named Polly." in text]
        assert len(answers) == 3


def anchor_of(heading):
    """As GitHub makes it: in lower case, without punctuation, and with hyphens for spaces."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [anchor_of(heading) for heading in headings]


def test_every_public_field_and_rpc_has_a_comment():
    """docs/api.md promises this. Only an enum's unspecified value may go without one."""
    lines = [line.strip() for line in (ROOT / "protos/inference.proto").read_text().splitlines()]
    for line_above, line in pairwise(lines):
        is_field = re.search(r" = [1-9]\d*;$", line)
        if is_field or line.startswith("rpc "):
            assert line_above.startswith("//"), line
