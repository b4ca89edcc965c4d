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

from lorakeet.common.lifecycle import STEADY_SECONDS, notify, restart_pause, tick_seconds

log = logging.getLogger(__name__)

RESTARTS = "_LORAKEET_RESTARTS"


class Lifecycle:
    """A `supervised` executor is a child of `lorakeet serve`, which restarts it and prints why it failed."""

    def __init__(self, supervised: bool, grace_period: float) -> None:
        self.ask_to_leave: Callable[[], None] | None = None
        self.failure = ""
        self._supervised, self._grace_period, self._started = supervised, grace_period, time.monotonic()
        self._leaving, self._ending = False, threading.Lock()
        # A handler would wait for the main thread, which may be deep in a kernel or a collective.
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._await_signals, args=(signals,), daemon=True).start()
        threading.Thread(target=self._await_parent if supervised else self._feed_watchdog, daemon=True).start()

    def end(self, refusal: str = "") -> NoReturn:
        self._ending.acquire()  # Any other thread that comes here waits for the end.
        if cause := self.failure or refusal:
            if not self._supervised:
                print(f"Error: {' '.join(cause.split())}", file=sys.stderr, flush=True)
            os._exit(1)
        if self._leaving or self._supervised:
            os._exit(0)
        # A new process image is the one sure way out of a broken collective.
        restarts = int(os.environ.get(RESTARTS, 0)) * (time.monotonic() - self._started < STEADY_SECONDS)
        log.warning("The link to the scheduler has ended. Starting again in %.2f s.", restart_pause(restarts))
        time.sleep(restart_pause(restarts))
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                os.set_inheritable(int(descriptor.name), int(descriptor.name) <= 2)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {RESTARTS: str(restarts + 1)})

    def _await_signals(self, signals: int) -> None:
        os.read(signals, 1)
        self._leaving = True
        notify("STOPPING=1")
        if self.ask_to_leave and not self._ending.locked():
            log.info("Finishing this replica's requests. Another signal stops at once.")
            self.ask_to_leave()
            threading.Timer(self._grace_period, os._exit, [0]).start()
            os.read(signals, 1)
        os._exit(0)

    @staticmethod
    def _await_parent() -> None:
        os.read(0, 1)  # The parent holds the other end, which closes however it dies.
        os._exit(0)

    @staticmethod
    def _feed_watchdog() -> None:
        while True:
            notify("WATCHDOG=1")
            time.sleep(tick_seconds())
