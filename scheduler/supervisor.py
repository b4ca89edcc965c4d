"""The processes that a server starts as its children, and starts again when they end."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence

from lorakeet.common.config import ExecutorConfig, GatewayConfig
from lorakeet.common.lifecycle import STEADY_SECONDS, restart_pause

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class Child:
    """Runs a module as a child process. Its arguments are `config` as JSON, the log level, and then `arguments`."""

    def __init__(
        self,
        label: str,
        module: str,
        config: ExecutorConfig | GatewayConfig,
        arguments: Sequence[str] = (),
        descriptors: Sequence[int] = (),
    ) -> None:
        config_json = json.dumps(vars(config), default=str)
        log_level = logging.getLogger("lorakeet").getEffectiveLevel()
        self._label = label
        self._command = [sys.executable, "-P", "-m", module, config_json, str(log_level), *arguments]
        self._descriptors = descriptors
        # Only the scheduler reports to systemd.
        self._environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        self._is_wanted = True
        self.process = self._start()

    async def keep_running(self) -> None:
        """Replaces the process whenever it exits unasked. It never returns."""
        recent_restarts = 0
        while True:
            started = time.monotonic()
            await self.wait_for_exit()
            if time.monotonic() - started >= STEADY_SECONDS:
                recent_restarts = 0

            await self._halt_unless_wanted()
            pause = restart_pause(recent_restarts)
            log.warning(
                "%s %d exited with status %d. Another starts in %.2f s.",
                self._label,
                self.process.pid,
                self.process.returncode,
                pause,
            )
            await asyncio.sleep(pause)
            await self._halt_unless_wanted()
            self.process = self._start()
            recent_restarts += 1

    def ask_to_stop(self) -> None:
        """Sends SIGTERM, once. The process is not replaced after that."""
        if self._is_wanted:
            self._is_wanted = False
            self.process.terminate()

    async def wait_for_exit(self) -> None:
        while self.process.poll() is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        self.process.communicate()  # Closes its input.

    async def _halt_unless_wanted(self) -> None:
        if not self._is_wanted:
            await asyncio.Future()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,  # An executor exits when its input closes, however this process ends.
            start_new_session=True,  # Ctrl-C must not reach it.
            pass_fds=self._descriptors,
            env=self._environment,
        )


class Supervisor:
    """Starts `count` executors at once, as child processes."""

    def __init__(self, config: ExecutorConfig, count: int) -> None:
        self._children = [
            Child("Executor", "lorakeet.executor", config, arguments=(str(index), str(count))) for index in range(count)
        ]

    async def first_exit(self) -> int:
        """Waits until any executor exits, and returns its status."""
        while True:
            for child in self._children:
                status = child.process.poll()
                if status is not None:
                    return status
            await asyncio.sleep(POLL_SECONDS)

    async def keep_running(self) -> None:
        """Replaces each executor that exits, until it is cancelled."""
        watchers = [child.keep_running() for child in self._children]
        await asyncio.gather(*watchers)

    def kill(self, pid: int) -> None:
        """Kills the executor with this process id. An id that is not a child's is ignored."""
        for child in self._children:
            if child.process.pid == pid:
                child.process.kill()

    def close(self) -> None:
        """Kills every executor, and waits for them to end."""
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.process.communicate()
