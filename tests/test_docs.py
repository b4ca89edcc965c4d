"""Runs the examples of the README and the manual, in order, against the server that the README starts."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from lorakeet.cli import main
from lorakeet.scheduler.services.access import Access
from scripts.server import Process

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVERS = ("serve", "scheduler", "executor", "gateway")
# These install or measure. CI runs `make`'s targets and the wheel, and the Go example has a test of its own.
ONLY_PARSED = ("make ", "pip ", "sudo ", "cd clients/", "go ", "python -m scripts.bench", "python -m scripts.soak")


def examples(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A folder like a clone's, and what stands in for the default ports."""
    folder = tmp_path_factory.mktemp("docs")
    for name in ("src", "docs", "scripts"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "secret").touch()
    lines = [line for _, code in examples(PAGES[0]) for line in code.splitlines()]
    serve, gateway = (
        next(line for line in lines if line.startswith(f"lorakeet {name}")) for name in ("serve", "gateway")
    )
    with ExitStack() as stack:
        serve = serve.replace(" src/", f" {folder}/src/").replace(" state", f" {folder}/state")
        server = stack.enter_context(Process(*shlex.split(serve)[1:], "--listen", "127.0.0.1:0"))
        ports = {"127.0.0.1:50051": server.wait_for(r"Serving .* on (\S+)\.\n")[1]}
        gateway = gateway.replace("127.0.0.1:50051", ports["127.0.0.1:50051"]).replace(":8000", ":0")
        ports["127.0.0.1:8000"] = stack.enter_context(Process(*shlex.split(gateway)[1:])).wait_for(r"http://(\S+)/v1")[
            1
        ]
        yield folder, ports


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, world, monkeypatch):
    (folder, ports), printed = world, []
    monkeypatch.chdir(folder)
    env = {"LORAKEET_SERVER": ports["127.0.0.1:50051"], "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def execute(*command):
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr[-2000:]}"
        printed.append(done.stdout)

    for language, code in examples(page):
        for default, actual in ports.items():
            code = code.replace(default, actual)
        if language == "python":
            execute(sys.executable, "-c", code)
        elif language == "toml":
            (folder / "keys.toml").write_text(code)
            Access(folder / "keys.toml")
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            if found := re.search(rf"lorakeet ({'|'.join(SERVERS)}) (.*)", line):
                main.commands[found[1]].make_context(found[1], shlex.split(found[2], comments=True))
            elif line.startswith(ONLY_PARSED) or (line.startswith("grpcurl") and not shutil.which("grpcurl")):
                subprocess.run(["bash", "-nc", line], check=True)
            else:
                execute("bash", "-c", line)
    if page == PAGES[0]:
        assert sum("A parrot named Polly." in text for text in printed) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        assert (file := page.parent / target if target else page).exists()
        if anchor:
            assert anchor in [line.lstrip("# ").lower().replace(" ", "-") for line in file.read_text().splitlines()]
