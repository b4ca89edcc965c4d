"""The executors that `lorakeet serve` starts, and starts again when they end."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import time

from lorakeet.common.config import ExecutorConfig
from lorakeet.common.lifecycle import STEADY_SECONDS, restart_pause

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, config: ExecutorConfig, count: int) -> None:
        self._config, self._count = config, count
        self._environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        self._children = [self._start(index) for index in range(count)]

    async def first_exit(self) -> int:
        while not (statuses := [status for child in self._children if (status := child.poll()) is not None]):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return statuses[0]

    async def keep_running(self) -> None:
        await asyncio.gather(*map(self._keep_running, range(self._count)))

    def kill(self, pid: int | None = None) -> None:
        """One of its own children, or all of them."""
        for child in self._children:
            if pid in (None, child.pid):
                child.kill()

    def close(self) -> None:
        self.kill()
        for child in self._children:
            child.communicate()

    async def _keep_running(self, index: int) -> None:
        restarts = 0
        while True:
            started, child = time.monotonic(), self._children[index]
            while child.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            child.communicate()
            restarts *= time.monotonic() - started < STEADY_SECONDS
            pause, restarts = restart_pause(restarts), restarts + 1
            log.warning(
                "Executor %d exited with status %d. Another starts in %.2f s.", child.pid, child.returncode, pause
            )
            await asyncio.sleep(pause)
            self._children[index] = self._start(index)

    def _start(self, index: int) -> "subprocess.Popen[bytes]":
        # It exits when its input closes, however this process ends. Its own session keeps Ctrl-C from reaching it.
        numbers = logging.getLogger("lorakeet").getEffectiveLevel(), index, self._count
        command = [sys.executable, "-P", "-m", "lorakeet.executor", json.dumps(vars(self._config), default=str)]
        return subprocess.Popen(
            [*command, *map(str, numbers)], stdin=subprocess.PIPE, start_new_session=True, env=self._environment
        )
