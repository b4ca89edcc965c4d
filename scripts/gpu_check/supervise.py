"""Runs a stage's process under a time limit, and leaves none of its descendants behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.gpu_check.packages import ROOT

POLL_SECONDS = 0.5
STACK_SIGNAL = signal.SIGUSR1  # A stage answers it by printing where each of its threads is.
STACK_SECONDS = 0.5
EXIT_SECONDS = 10  # that killed processes get to give the GPU's memory back
LOG_BYTES = 12 << 20  # Beyond this, output is only printed.


def run_limited(command: Sequence[str], environment: Mapping[str, str], seconds: float, log: Path) -> int | None:
    """Returns the command's exit status, or None if its time ran out. Its output is printed, and added to `log`."""
    deadline = time.monotonic() + seconds
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,  # A stage ends its group when its input closes, however this process ends.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    copier = threading.Thread(target=_copy_output, args=(process.stdout, log), daemon=True)
    copier.start()

    leader = psutil.Process(process.pid)
    descendants: set[psutil.Process] = set()  # A server's executors leave the group, so they are noted as they come.
    try:
        while time.monotonic() < deadline:
            descendants.update(_descendants_of(leader))
            with suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_SECONDS)
        process.send_signal(STACK_SIGNAL)
        time.sleep(STACK_SECONDS)
        return None
    finally:
        descendants.update(_descendants_of(leader))
        _kill(process.pid, descendants)
        process.wait()
        copier.join(EXIT_SECONDS)


def say(text: str, log: Path) -> None:
    _write(f"{text}\n".encode(), log)


def _descendants_of(leader: psutil.Process) -> list[psutil.Process]:
    try:
        return leader.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def _kill(group: int, descendants: set[psutil.Process]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()

    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    """In a container an orphan may stay a zombie, which holds nothing."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _copy_output(lines: Iterable[bytes], log: Path) -> None:
    for line in lines:
        _write(line, log)


def _write(data: bytes, log: Path) -> None:
    with log.open("ab") as file:
        if file.tell() < LOG_BYTES:
            file.write(data)
    sys.stdout.write(data.decode(errors="replace"))
    sys.stdout.flush()
