"""Runs an adapter's regexes, chat template and tokenizer in a child process, with limits on time and memory.

None can be interrupted inside this process: one match or one multiplication can run for hours. This file is
also the child's program. Each job is a line of JSON on the child's input, and each reply is a line on its output.
"""

import importlib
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
from typing import Any, NamedTuple

LONGEST_ERROR = 300  # characters
PATIENCE = 10  # A job that gets little of the processor is ended after this many times its limit.


class JobLimits(NamedTuple):
    seconds: float  # of processor time, so that a busy machine refuses nothing that a quiet one serves
    memory: int  # bytes, beyond what the process has before the job


DEFAULT_LIMITS = JobLimits(seconds=2, memory=512 << 20)


class SandboxError(Exception):
    """A job raised an error, or ran past a limit."""


class Sandbox:
    """Runs jobs in child processes. Threads may share one: each call has a child to itself, kept for later calls."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def call(self, job: str, **arguments: Any) -> Any:
        """Runs the function of JOBS that has this name, and returns its answer. Both must fit in JSON."""
        return self.run(JOBS[job], DEFAULT_LIMITS, **arguments)

    def run(self, function: Callable[..., Any], limits: JobLimits, /, **arguments: Any) -> Any:
        """Runs a function that its module names. The child imports that module before the limits apply."""
        request = {"module": function.__module__, "job": function.__name__, "limits": limits, "arguments": arguments}
        child = self._take_child()
        try:
            reply = _exchange(child, request)
        except (OSError, ValueError):  # The child has died.
            child.communicate()
            if child.returncode in (-signal.SIGPROF, -signal.SIGALRM):
                raise SandboxError(f"it ran past the time limit of {limits.seconds:g} s") from None
            if child.returncode == -signal.SIGABRT:  # This is how Rust meets a failed allocation.
                raise SandboxError(_out_of_memory(limits)) from None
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


def render_chat(template: str, messages: list[dict[str, Any]], variables: dict[str, Any], max_length: int) -> str:
    """Renders a chat with a Jinja template as transformers does, up to where the assistant's reply begins.

    The variables may set `add_generation_prompt` and `continue_final_message`.
    """
    from transformers.utils.chat_template_utils import render_jinja_template

    options: dict[str, Any] = {"add_generation_prompt": True, **variables, "chat_template": template}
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
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for a reply.
    for line in sys.stdin.buffer:
        request = json.loads(line)
        function = getattr(importlib.import_module(request["module"]), request["job"])
        reply = _run_job(function, JobLimits(*request["limits"]), request["arguments"])
        print(json.dumps(reply), file=replies, flush=True)


def _run_job(function: Callable[..., Any], limits: JobLimits, arguments: dict[str, Any]) -> dict[str, Any]:
    if function.__name__ == "render_chat":
        # A trial run imports transformers, which must not count against the job's limits.
        render_chat("ready", messages=[{"role": "user", "content": ""}], variables={}, max_length=len("ready"))
    with memory_limit(limits.memory), time_limit(limits.seconds):
        try:
            return {"answer": function(**arguments)}
        except MemoryError:
            return {"error": _out_of_memory(limits)}
        except BaseException as error:  # A panic in Rust is not an Exception.
            return {"error": str(error)[:LONGEST_ERROR] or type(error).__name__}


def _out_of_memory(limits: JobLimits) -> str:
    return f"it ran past the memory limit of {limits.memory >> 20}MiB"


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends this process if the block runs for too long. The signals have no handlers, so they work in native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    """Makes allocations fail once this process has grown by `size` bytes. If that ends it, it dumps no core."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    old_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = address_space_in_use() + size
    if old_limit != resource.RLIM_INFINITY:
        limit = min(limit, old_limit)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (old_limit, hard_limit))


def address_space_in_use() -> int:
    pages = Path("/proc/self/statm").read_text().split()[0]
    return int(pages) * resource.getpagesize()


if __name__ == "__main__":
    _serve_jobs()
