"""Runs `lorakeet` commands as child processes, for benchmarks and tests."""

import gc
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psutil

LORAKEET = [sys.executable, "-P", "-m", "lorakeet"]
STOP_SECONDS = 20
BLOCK_BYTES = 512  # the unit of st_blocks


class Process:
    """A child process whose output goes to a log. Leaving its `with` block stops it."""

    def __init__(
        self, *arguments: object, env: dict[str, str] | None = None, program: Sequence[object] = LORAKEET
    ) -> None:
        command = [str(word) for word in (*program, *arguments)]
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115  Closed by __exit__.
        self.started = time.perf_counter()
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def wait_for(self, pattern: str, seconds: float = 240) -> re.Match[str]:
        """Waits until a regex matches in the log. If the process exits or the time runs out first, this raises."""
        deadline = time.monotonic() + seconds
        while True:
            exited = self.process.poll() is not None  # Asked before reading, so that its last lines are seen.
            match = re.search(pattern, self.log)
            if match:
                return match
            if exited or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"the log never matched {pattern!r}:\n{self.log}")
            time.sleep(0.05)


class Server(Process):
    """`lorakeet serve` on a free loopback port. It is ready when the constructor returns."""

    def __init__(self, model: object, *flags: object, env: dict[str, str] | None = None) -> None:
        super().__init__("serve", "--model", model, "--listen", "127.0.0.1:0", *flags, env=env)
        self.address = self.wait_for(r"Serving .* on (\S+)\.\n")[1]
        self.ready_seconds = time.perf_counter() - self.started

    def __exit__(self, *details: object) -> None:
        gc.collect()  # A stream that was dropped ends only when it is collected, and would hold up the drain.
        super().__exit__(*details)

    def shared_bytes(self) -> int:
        """Returns the memory that staged adapters really take, which leaves out the holes in the shared file."""
        for descriptor in Path(f"/proc/{self.process.pid}/fd").iterdir():
            if "memfd:lorakeet" in str(descriptor.resolve()):
                return BLOCK_BYTES * descriptor.stat().st_blocks
        raise RuntimeError("the server has no shared memory")

    def peak_bytes(self) -> list[int]:
        """Returns the most resident memory that the scheduler has had, and then the same for each of its children."""
        children = psutil.Process(self.process.pid).children()
        pids = [self.process.pid] + [child.pid for child in children]
        return [peak_resident_bytes(pid) for pid in pids]


def peak_resident_bytes(pid: int) -> int:
    """A process that has ended has none."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))
