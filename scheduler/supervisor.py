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

POLL_SECONDS = 0.1


class Supervisor:
    """Starts `count` executors at once, as child processes."""

    def __init__(self, config: ExecutorConfig, count: int) -> None:
        self._config = config
        self._count = count
        # Only the scheduler reports to systemd.
        self._environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        self._children = [self._start(index) for index in range(count)]

    async def first_exit(self) -> int:
        """Waits until any executor exits, and returns its status."""
        while True:
            for child in self._children:
                status = child.poll()
                if status is not None:
                    return status
            await asyncio.sleep(POLL_SECONDS)

    async def keep_running(self) -> None:
        """Replaces each executor that exits, until it is cancelled."""
        watchers = [self._keep_one_running(index) for index in range(self._count)]
        await asyncio.gather(*watchers)

    def kill(self, pid: int) -> None:
        """Kills the executor with this process id. An id that is not a child's is ignored."""
        for child in self._children:
            if child.pid == pid:
                child.kill()

    def close(self) -> None:
        """Kills every executor, and waits for them to end."""
        for child in self._children:
            child.kill()
        for child in self._children:
            child.communicate()

    async def _keep_one_running(self, index: int) -> None:
        recent_restarts = 0
        while True:
            child = self._children[index]
            started = time.monotonic()
            await _wait_for_exit(child)
            if time.monotonic() - started >= STEADY_SECONDS:
                recent_restarts = 0

            pause = restart_pause(recent_restarts)
            log.warning(
                "Executor %d exited with status %d. Another starts in %.2f s.", child.pid, child.returncode, pause
            )
            await asyncio.sleep(pause)
            self._children[index] = self._start(index)
            recent_restarts += 1

    def _start(self, index: int) -> "subprocess.Popen[bytes]":
        config = json.dumps(vars(self._config), default=str)
        log_level = logging.getLogger("lorakeet").getEffectiveLevel()
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "lorakeet.executor", config, str(log_level), str(index), str(self._count)],
            stdin=subprocess.PIPE,  # The executor exits when its input closes, however this process ends.
            start_new_session=True,  # Ctrl-C must not reach it.
            env=self._environment,
        )


async def _wait_for_exit(child: "subprocess.Popen[bytes]") -> None:
    while child.poll() is None:  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    child.communicate()  # Closes its input.
