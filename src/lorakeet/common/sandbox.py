"""Runs an adapter's regexes and chat template in a child process, with limits on time and memory.

Neither can be interrupted inside this process: one match or one multiplication can run for hours. This file is
also the child's program. Each job is a line of JSON on the child's input, and each reply is a line on its output.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TIME_LIMIT = 2  # seconds
MEMORY_LIMIT = 512 << 20  # bytes, beyond what the child has before the job
LONGEST_ERROR = 300  # characters


class SandboxError(Exception):
    """A job raised an error, or ran past a limit."""


class Sandbox:
    """Runs jobs in child processes. Threads may share one: each call has a child to itself, kept for later calls."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def call(self, job: str, **arguments: Any) -> Any:
        """Runs the function of JOBS that has this name, and returns its answer. Both must fit in JSON."""
        child = self._take_child()
        try:
            reply = _exchange(child, {"job": job, "arguments": arguments})
        except (OSError, ValueError):  # The child has died.
            child.communicate()
            if child.returncode == -signal.SIGALRM:
                raise SandboxError(f"it ran past the time limit of {TIME_LIMIT} s") from None
            raise SandboxError("it crashed") from None

        self._idle.append(child)
        if "error" in reply:
            raise SandboxError(reply["error"])
        return reply["answer"]

    def close(self) -> None:
        while self._idle:
            child = self._idle.pop()
            child.communicate()  # This closes the child's input, so it ends.

    def _take_child(self) -> subprocess.Popen[bytes]:
        try:
            return self._idle.pop()
        except IndexError:
            command = [sys.executable, "-P", __file__]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _exchange(child: subprocess.Popen[bytes], request: dict[str, Any]) -> Any:
    assert child.stdin
    assert child.stdout
    child.stdin.write(json.dumps(request).encode() + b"\n")
    child.stdin.flush()
    return json.loads(child.stdout.readline())


def first_matches(patterns: list[str], paths: list[str]) -> list[str | None]:
    """Returns, for each path, the first pattern that matches its end from a dot on: PEFT's rule for `rank_pattern`."""
    regexes = {pattern: re.compile(rf"(.*\.)?({pattern})$") for pattern in patterns}

    def first_match(path: str) -> str | None:
        for pattern, regex in regexes.items():
            if regex.match(path):
                return pattern
        return None

    return [first_match(path) for path in paths]


def render_chat(template: str, messages: list[dict[str, Any]], variables: dict[str, str], max_length: int) -> str:
    """Renders a chat with a Jinja template as transformers does, up to where the assistant's reply begins."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options: dict[str, Any] = {"chat_template": template, "add_generation_prompt": True, **variables}
    rendered_chats = render_jinja_template([messages], **options)[0]
    text: str = rendered_chats[0]
    if len(text) > max_length:
        raise ValueError(f"it gave {len(text)} characters, past the limit of {max_length}")
    return text


JOBS: dict[str, Callable[..., Any]] = {"first_matches": first_matches, "render_chat": render_chat}


def _serve_jobs() -> None:
    """Runs the child, until its input closes."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it.
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ["OMP_NUM_THREADS"] = "1"
    for line in sys.stdin.buffer:
        request = json.loads(line)
        reply = _run_job(request["job"], request["arguments"])
        print(json.dumps(reply), flush=True)


def _run_job(job: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if job == "render_chat":
        # A trial run imports transformers, which must not count against the job's limits.
        render_chat("ready", messages=[{"role": "user", "content": ""}], variables={}, max_length=len("ready"))
    with _limits():
        try:
            return {"answer": JOBS[job](**arguments)}
        except MemoryError:
            return {"error": f"it ran past the memory limit of {MEMORY_LIMIT >> 20}MiB"}
        except Exception as error:
            return {"error": str(error)[:LONGEST_ERROR] or type(error).__name__}


@contextmanager
def _limits() -> Iterator[None]:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_address_space_in_use() + MEMORY_LIMIT, hard_limit))
    signal.alarm(TIME_LIMIT)  # The signal has no handler, so it ends the process even inside C code.
    try:
        yield
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_AS, (hard_limit, hard_limit))


def _address_space_in_use() -> int:
    pages = Path("/proc/self/statm").read_text().split()[0]
    return int(pages) * resource.getpagesize()


if __name__ == "__main__":
    _serve_jobs()
