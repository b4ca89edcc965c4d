"""The Go and Node examples, grpcurl, and buf's guard on the API. In CI a missing toolchain is a failure."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.calls import ask
from tests.support.tools import need

ROOT = Path(__file__).parents[2]
DEBIAN_GO_LIBRARIES = Path("/usr/share/gocode")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.decode()


@pytest.fixture(scope="module")
def expected(server):
    return ask(server, [{"role": "user", "content": "the fox"}], adapter="r4", temperature=0, max_tokens=100).text


def copy_example(language, target):
    """Copies an example, and inference.proto, which is the only other file that it may use."""
    (target.parents[1] / "protos").mkdir()
    shutil.copy(ROOT / "protos/inference.proto", target.parents[1] / "protos")
    return shutil.copytree(ROOT / "clients" / language, target, ignore=shutil.ignore_patterns("node_modules"))


def test_go(server, expected, tmp_path):
    need("go", "buf", "protoc-gen-go", "protoc-gen-go-grpc")
    folder = copy_example("go", tmp_path / "src/lorakeet")
    env = dict(os.environ)
    output("buf", "generate", cwd=folder)
    if (DEBIAN_GO_LIBRARIES / "src/google.golang.org/grpc").exists():
        env |= {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:{DEBIAN_GO_LIBRARIES}"}
    else:
        output("go", "mod", "tidy", cwd=folder)
    printed = output("go", "run", ".", "-server", server.address, "-adapter", "r4", "the fox", cwd=folder, env=env)
    assert printed == f"{expected}\n"


def test_node(server, expected, tmp_path):
    need("node", "npm")
    folder = copy_example("node", tmp_path / "clients/node")
    output("npm", "install", "--no-audit", "--no-fund", cwd=folder)
    printed = output("node", "chat.js", "--server", server.address, "--adapter", "r4", "the fox", cwd=folder)
    assert printed == f"{expected}\n"


def test_grpcurl_by_reflection(server, expected):
    need("grpcurl")
    prompt = {"chat": {"messages": [{"role": "user", "parts": [{"text": "the fox"}]}]}}
    request = {"prompt": prompt, "adapter": "r4", "sampling": {"temperature": 0}, "stopping": {"max_tokens": 100}}
    printed = output(
        "grpcurl", "-plaintext", "-d", json.dumps(request), server.address, "lorakeet.v1.InferenceService/Generate"
    )
    messages = json.loads("[" + printed.replace("\n}\n{", "},{") + "]")
    assert "".join(message.get("text", "") for message in messages) == expected


def test_buf_finds_no_fault_and_no_break_since_the_release(tmp_path):
    need("buf")
    output("buf", "lint", cwd=ROOT)
    released = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "released")
    output("buf", "breaking", "--against", released, cwd=ROOT)

    # A changed field number must be found, or the check above proves nothing.
    file = released / "inference.proto"
    file.write_text(file.read_text().replace("request_id = 9", "request_id = 99"))
    assert subprocess.run(["buf", "breaking", "--against", released], cwd=ROOT, capture_output=True).returncode == 100
