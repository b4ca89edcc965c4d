"""What the processes need to live under a supervisor: systemd's notifications, and pauses between restarts."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
from collections.abc import Iterator

STEADY_SECONDS = 60  # After a process has run this long, its earlier restarts no longer count as recent.
FIRST_PAUSE = 0.25  # seconds
LONGEST_PAUSE = 15
MOST_DOUBLINGS = 10  # This only keeps the power from overflowing.
LONGEST_TICK = 1
TICKS_PER_WATCHDOG_PERIOD = 3
PR_SET_PDEATHSIG = 1


def restart_pause(recent_restarts: int) -> float:
    """Returns the seconds to wait before a restart. The pause doubles with each recent restart, up to a limit."""
    doublings = min(recent_restarts, MOST_DOUBLINGS)
    return min(LONGEST_PAUSE, FIRST_PAUSE * 2.0**doublings)


def die_with_parent() -> None:
    """Asks the kernel to kill this process when its parent ends, which works even while this one is stopped."""
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def notify(state: str) -> None:
    """Tells systemd a state such as "READY=1", as sd_notify(3) does. Outside systemd it does nothing."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # An abstract socket's real name starts with a zero byte.
        address = "\0" + address[1:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(state.encode(), address)


def tick_seconds() -> float:
    """Returns how often a process should show that it is alive: each second, or sooner if systemd needs that."""
    watchdog_microseconds = os.environ.get("WATCHDOG_USEC")
    if not watchdog_microseconds:
        return LONGEST_TICK
    watchdog_seconds = int(watchdog_microseconds) / 1e6
    return min(LONGEST_TICK, watchdog_seconds / TICKS_PER_WATCHDOG_PERIOD)


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """Keeps the garbage collector from walking torch again and again as it loads, which takes a third of that time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
