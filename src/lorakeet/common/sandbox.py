"""Runs an adapter's regexes and chat template in a child process, with limits on time and memory.

Neither can be interrupted inside this process: one match or one multiplication can run for hours.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

TIME_LIMIT = 2  # seconds
MEMORY_LIMIT = 512 << 20


class SandboxError(Exception):
    pass


class Sandbox:
    """Safe to call from several threads: each call has a process to itself, kept for the next."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def call(self, job: str, **arguments: Any) -> Any:
        try:
            child = self._idle.pop()
        except IndexError:
            command = [sys.executable, "-P", __file__]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(json.dumps([job, arguments]).encode() + b"\n")
            child.stdin.flush()
            answer, error = json.loads(child.stdout.readline())
        except (OSError, ValueError):
            child.communicate()
            timed_out = child.returncode == -signal.SIGALRM
            raise SandboxError(f"it ran past the time limit of {TIME_LIMIT} s" if timed_out else "it crashed") from None
        self._idle.append(child)
        if error:
            raise SandboxError(error)
        return answer

    def close(self) -> None:
        while self._idle:
            self._idle.pop().communicate()


def first_matches(patterns: list[str], paths: list[str]) -> list[str | None]:
    """PEFT's rule for `rank_pattern`: the first pattern that matches the path's end, from a dot."""
    compiled = {pattern: re.compile(rf"(.*\.)?({pattern})$") for pattern in patterns}
    return [next((pattern for pattern, regex in compiled.items() if regex.match(path)), None) for path in paths]


def render_chat(template: str, messages: list[dict[str, Any]], variables: dict[str, str], max_length: int) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    options: dict[str, Any] = {"chat_template": template, "add_generation_prompt": True, **variables}
    text: str = render_jinja_template([messages], **options)[0][0]
    if len(text) > max_length:
        raise ValueError(f"it gave {len(text)} characters, past the limit of {max_length}")
    return text


def _serve() -> None:
    jobs: dict[str, Callable[..., Any]] = {"first_matches": first_matches, "render_chat": render_chat}
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it.
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1"}
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    for line in sys.stdin.buffer:
        job, arguments = json.loads(line)
        if job == "render_chat":
            render_chat("ready", [{"role": "user", "content": ""}], {}, 5)  # Imports do not count as its time.
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_LIMIT, hard_limit))
        signal.alarm(TIME_LIMIT)  # Unhandled, so it ends the process even inside C code.
        try:
            reply = [jobs[job](**arguments), None]
        except MemoryError:
            reply = [None, f"it ran past the memory limit of {MEMORY_LIMIT >> 20}MiB"]
        except Exception as error:
            reply = [None, str(error)[:300] or type(error).__name__]
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_AS, (hard_limit, hard_limit))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
