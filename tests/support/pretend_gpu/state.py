"""What a test sets on the pretend GPU, and what it reads from it."""

import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

OWN_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class MisuseError(RuntimeError):
    """On a real GPU this would fail, or could give a wrong answer."""


class Wait(NamedTuple):
    """The host waited for the device."""

    cause: str
    caller: str
    thread: str


class Variant(NamedTuple):
    """Triton compiled a kernel."""

    kernel: str
    specialisation: str
    in_capture: bool


class PretendGPU:
    """While it is `counting` it runs no kernel and no product, whose results are then zeros, and so it is quick.

    A test may warm up in that way, and then turn it off: the same graphs will give real answers.
    """

    def __init__(self, counting=False, memory=1 << 30, count=1):
        self.counting = counting
        self.memory = memory
        self.count = count  # unless CUDA_VISIBLE_DEVICES is set

        # A side stream works as late as it may, which shows a missing join. Otherwise it works as early as it may.
        self.side_streams_lag = True
        self.before_wait = lambda wait: None  # It may sleep or raise.

        self.waits = []
        self.variants = []
        self.launches = []  # the names of the kernels that Python launched outside a capture
        self.captures = []  # the caller of each
        self.replays = 0

        self.streams = []  # The first is the default stream.
        self.capture = None  # the one under way
        self.holds = []  # (which streams, the thread that holds them)
        self.lock = threading.RLock()  # One piece of work runs at a time, since Triton's interpreter needs that.

    def forget(self):
        """Empties the logs. What was compiled stays compiled."""
        for log in (self.waits, self.variants, self.launches, self.captures):
            log.clear()
        self.replays = 0

    def note(self, log, entry):
        getattr(self, log).append(entry)

    @contextmanager
    def hold(self, stream=None):
        """Holds back one stream, or every side stream. Its events stay unfinished, and whatever waits for it stops."""
        hold = (stream, threading.current_thread())
        self.holds.append(hold)
        try:
            yield
        finally:
            self.holds.remove(hold)

    def holders(self, stream):
        """Returns the threads that hold `stream` back."""
        return [thread for held, thread in self.holds if held is stream or (held is None and stream.is_side)]


_installed = None


def installed():
    """Returns the pretend GPU that is in place, if there is one."""
    return _installed


def set_installed(gpu):
    global _installed
    _installed = gpu


def caller():
    """Returns the innermost line that belongs neither to torch nor to the pretend GPU."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(OWN_FOLDERS) or frame.f_code.co_filename.endswith("contextlib.py"):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
