"""Runs `lorakeet` commands as child processes, for benchmarks and tests."""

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


class Process:
    def __init__(
        self, *arguments: object, env: dict[str, str] | None = None, program: Sequence[object] = LORAKEET
    ) -> None:
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115  Closed by __exit__.
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            list(map(str, [*program, *arguments])), stdout=self._log, stderr=self._log, env=env
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def wait_for(self, pattern: str, seconds: float = 240) -> re.Match[str]:
        deadline = time.monotonic() + seconds
        while True:
            exited = self.process.poll() is not None
            if match := re.search(pattern, self.log):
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

    def shared_bytes(self) -> int:
        """The memory that staged adapters really take."""
        links = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return next(512 * link.stat().st_blocks for link in links if "memfd:lorakeet" in str(link.resolve()))

    def peak_bytes(self) -> list[int]:
        """The most resident memory that the scheduler has had, then each of its children."""
        family = [self.process, *psutil.Process(self.process.pid).children()]
        statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in family)
        return [1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses]
