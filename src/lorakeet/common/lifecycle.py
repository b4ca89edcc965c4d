"""What both processes need to live under a supervisor: systemd's notifications, and pauses between restarts."""

import contextlib
import os
import socket

STEADY_SECONDS = 60  # A process that lived this long starts its pauses afresh.
LONGEST_PAUSE = 15


def restart_pause(recent_restarts: int) -> float:
    return min(LONGEST_PAUSE, 0.25 * 2.0 ** min(recent_restarts, 10))


def notify(state: str) -> None:
    """sd_notify(3). It does nothing outside systemd."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(state.encode(), f"\0{address[1:]}" if address.startswith("@") else address)


def tick_seconds() -> float:
    """Between signs of life: a second, or less if systemd's watchdog needs that."""
    return min(1, int(os.environ.get("WATCHDOG_USEC") or 10**7) / 3e6)
