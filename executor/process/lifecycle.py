"""How an executor ends, or starts afresh. It imports nothing slow, so that it is in place from the first moment."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from lorakeet.common.errors import one_line
from lorakeet.common.lifecycle import STEADY_SECONDS, notify, restart_pause, tick_seconds

log = logging.getLogger(__name__)

RESTARTS_VARIABLE = "_LORAKEET_RESTARTS"  # It carries the count of recent restarts across exec.
STDIN = 0
STDERR = 2


class Lifecycle:
    """Watches for signals on a thread of its own, and decides how the process ends.

    A `supervised` executor is a child of `lorakeet serve`, which restarts it and prints why it failed. Any other
    executor does both for itself.
    """

    def __init__(self, supervised: bool, grace_period: float) -> None:
        self.failure = ""  # why the executor could not start
        self._supervised = supervised
        self._grace_period = grace_period
        self._started = time.monotonic()
        # Pinning a GPU hides the others, and a restart must count them as this start did.
        self._first_environment = dict(os.environ)
        self._ask_to_leave: Callable[[], None] | None = None
        self._told_to_stop = False
        self._ending = threading.Lock()

        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It asks for a reload, and an executor has nothing to read again.
        signal_pipe = _pipe_of_stop_signals()
        threading.Thread(target=self._stop_on_signal, args=(signal_pipe,), daemon=True).start()
        if supervised:
            threading.Thread(target=_exit_with_parent, daemon=True).start()
        else:
            threading.Thread(target=_feed_watchdog, daemon=True).start()

    @property
    def is_serving(self) -> bool:
        return self._ask_to_leave is not None

    def start_serving(self, ask_to_leave: Callable[[], None]) -> None:
        """From now on a signal calls `ask_to_leave`, and gives the replica's requests time to finish."""
        self._ask_to_leave = ask_to_leave

    def end(self, refusal: str = "") -> NoReturn:
        """Exits or restarts, from any thread. `refusal` is the scheduler's reason, if it turned the executor away."""
        self._ending.acquire()  # It is never released: a second thread that comes here waits for the end.
        cause = self.failure or refusal
        if cause:
            if not self._supervised:
                print(f"Error: {one_line(cause)}", file=sys.stderr, flush=True)
            os._exit(1)
        if self._told_to_stop or self._supervised:
            os._exit(0)
        self._restart()

    def _restart(self) -> NoReturn:
        """Replaces the process with a new one, which is the one sure way out of a broken collective."""
        recent_restarts = int(os.environ.get(RESTARTS_VARIABLE, 0))
        if time.monotonic() - self._started >= STEADY_SECONDS:
            recent_restarts = 0
        pause = restart_pause(recent_restarts)
        log.warning("The link to the scheduler has ended. Starting again in %.2f s.", pause)
        time.sleep(pause)

        _close_files_on_exec()
        arguments = [sys.executable, *sys.orig_argv[1:]]
        environment = self._first_environment | {RESTARTS_VARIABLE: str(recent_restarts + 1)}
        os.execve(sys.executable, arguments, environment)

    def _stop_on_signal(self, signal_pipe: int) -> None:
        os.read(signal_pipe, 1)
        self._told_to_stop = True
        notify("STOPPING=1")
        if self._ask_to_leave and not self._ending.locked():
            log.info("Finishing this replica's requests. Another signal stops at once.")
            self._ask_to_leave()
            threading.Timer(self._grace_period, os._exit, args=[0]).start()
            os.read(signal_pipe, 1)
        os._exit(0)


def _pipe_of_stop_signals() -> int:
    """Returns the reading end of a pipe that gets a byte for each SIGINT or SIGTERM.

    A Python handler would have to wait for the main thread, which may be deep in a kernel or a collective.
    """
    reading_end, writing_end = os.pipe()
    os.set_blocking(writing_end, False)
    signal.set_wakeup_fd(writing_end)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # Only a signal that has a handler reaches the pipe.
    return reading_end


def _exit_with_parent() -> None:
    os.read(STDIN, 1)  # The parent holds the other end, which closes however the parent dies.
    os._exit(0)


def _feed_watchdog() -> None:
    while True:
        notify("WATCHDOG=1")
        time.sleep(tick_seconds())


def _close_files_on_exec() -> None:
    """Lets only the three standard streams pass to the new process. Native libraries leave their sockets open."""
    for entry in Path("/proc/self/fd").iterdir():
        descriptor = int(entry.name)
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= STDERR)
