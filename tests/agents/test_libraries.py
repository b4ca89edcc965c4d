"""Agent libraries, on their defaults, against a real server with the demo's model and its adapter `tools`.

Each library's program runs once, in the environment that `make test` installs from requirements.txt.
"""

import json
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from lorakeet.cli.demo import ADAPTER_DIR, MODEL
from lorakeet.loading.spec import ModelSpec
from scripts.server import Server
from tests.agents.programs.fence import REFUSAL
from tests.support.gateway import Gateway
from tests.support.tools import report_missing

PROGRAMS = Path(__file__).parent / "programs"
PYTHON = Path(sys.prefix) / "agents/bin/python"
PROGRAM_SECONDS = 240

# With these, no library reports on its use, downloads anything, or looks for a cloud's credentials.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it reads any .env file in a folder above it.
    "LITELLM_RUST": "false",  # The fence sees only Python's sockets.
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

# Each case is a program and one of its scenarios. These call the tool, and answer in words.
ANSWERS = [
    "openai.chat",
    "openai.chat_streamed",
    "openai.chat_parsed",
    "openai.responses",
    "openai.responses_streamed",
    "openai.responses_parsed",
    "agents_sdk.responses",
    "agents_sdk.responses_streamed",
    "agents_sdk.chat",
    "agents_sdk.chat_streamed",
    "pydantic_ai.responses",
    "pydantic_ai.responses_streamed",
    "pydantic_ai.chat",
    "pydantic_ai.chat_streamed",
    "pydantic_ai.vllm",
    "langchain.chat",
    "langchain.chat_streamed",
    "langchain.responses",
    "langchain.responses_streamed",
    "litellm.chat",
    "litellm.chat_streamed",
    "litellm.vllm",
    "litellm.responses",
]
# These call the tool, and answer with an object.
REPORTS = [
    "agents_sdk.responses_report",
    "pydantic_ai.responses_report",
    "pydantic_ai.chat_report",
    "langchain.chat_report",
]
# These fill an object from a sentence.
EXTRACTIONS = [
    "openai.chat_extraction",
    "openai.responses_extraction",
    "instructor.chat_extraction",
    "instructor.chat_streamed_extraction",
    "instructor.chat_retried_extraction",
    "instructor.responses_extraction",
    "langchain.chat_extraction",
    "litellm.chat_extraction",
]


@pytest.fixture(scope="module")
def greedy_model(tmp_path_factory):
    """The demo's model with a default temperature of 0. The libraries send none, and a test must not rest on luck."""
    spec = ModelSpec.from_pretrained(MODEL)
    folder = tmp_path_factory.mktemp("greedy")
    for file in spec.folder.iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").write_text(json.dumps({**spec.generation_config, "temperature": 0}))
    return folder


@pytest.fixture(scope="module")
def url(greedy_model):
    if not PYTHON.exists():
        report_missing(["the libraries in tests/agents/requirements.txt"])
    # The short context ends a reply that runs on, since the libraries set no limit.
    flags = ("--adapter", f"tools={ADAPTER_DIR / 'tools'}", "--max-context", 512)
    with Server(greedy_model, *flags) as server, Gateway(server.address) as gateway:
        yield gateway.url
        assert "Traceback" not in server.log + gateway.log


@pytest.fixture(scope="module")
def outcome_of(url, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    run_once = cache(lambda program: run(program, url, home))

    def outcome(case):
        program, scenario = case.split(".")
        done = run_once(program)
        assert done.returncode == 0, done.stderr
        assert REFUSAL not in done.stderr
        outcome = json.loads((home / f"{program}.json").read_text())[scenario]
        assert "error" not in outcome, outcome["error"]
        return outcome

    return outcome


def run(program, url, home):
    """Runs a program with none of this process's environment, which may have keys and proxies."""
    addresses = {"OPENAI_BASE_URL": url, "VLLM_BASE_URL": url, "HOSTED_VLLM_API_BASE": url}
    env = OFFLINE | addresses | {"OPENAI_API_KEY": "unused", "HOME": str(home)}
    command = [PYTHON, PROGRAMS / "run.py", f"with_{program}", home / f"{program}.json"]
    return subprocess.run(command, env=env, cwd=home, capture_output=True, text=True, timeout=PROGRAM_SECONDS)


@pytest.mark.parametrize("case", ANSWERS)
def test_an_agent_calls_its_tool_and_states_the_result(outcome_of, case):
    outcome = outcome_of(case)
    assert outcome["asked_cities"] == ["Paris"]
    assert "fog" in outcome["result"]
    assert "tool_call" not in outcome["result"]


@pytest.mark.parametrize("case", REPORTS)
def test_an_agent_calls_its_tool_and_returns_a_typed_result(outcome_of, case):
    assert outcome_of(case) == {"asked_cities": ["Paris"], "result": {"city": "Paris", "conditions": "fog"}}


@pytest.mark.parametrize("case", EXTRACTIONS)
def test_a_typed_object_is_extracted(outcome_of, case):
    assert outcome_of(case)["result"] == {"name": "Jason", "age": 25}


def test_the_fence_lets_a_program_reach_only_its_gateway():
    with socket.create_server(("127.0.0.1", 0)) as gateway, socket.create_server(("127.0.0.1", 0)) as other:
        code = (
            "import fence, socket\n"
            f"fence.allow_only('http://127.0.0.1:{gateway.getsockname()[1]}/v1')\n"
            f"socket.create_connection({gateway.getsockname()})\n"
            f"socket.create_connection({other.getsockname()})\n"
        )
        done = subprocess.run([sys.executable, "-c", code], cwd=PROGRAMS, capture_output=True, text=True)
        assert done.stderr.startswith(f"{REFUSAL} {other.getsockname()}")
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
