"""Streams and events.

Work has two moments here: when it runs, and when the host learns that it has run, by a wait or a query. Only at the
second does a copy's result reach the host, and may its source be rewritten.
"""

import threading
import time
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from tests.support.pretend_gpu.memory import Addresses, map_tensors, on_device, plainly
from tests.support.pretend_gpu.state import MisuseError, Wait, caller, installed

POLL_SECONDS = 0.005

_thread = threading.local()


class Point(NamedTuple):
    """The moment at which a stream has done `count` pieces of work."""

    stream: "Stream"
    count: int

    def reach(self):
        return self.stream.run_until(self.count)

    def confirm(self):
        self.stream.confirm_until(self.count)


class Stream:
    def __init__(self, device=None, priority=0):
        self._gpu = installed()
        self.cuda_stream = len(self._gpu.streams)
        self.is_side = self.cuda_stream != 0
        self.capture = None  # the one that it takes part in
        self._queue = deque()  # of functions, and of other streams' points to wait for
        self._done = 0
        self._confirmed = 0
        self._on_confirmation = deque()  # (count, function)
        self._gpu.streams.append(self)

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait_for([self.end], "Stream.synchronize")

    def query(self):
        return _query(self.end)

    def __enter__(self):
        self._outer = current_stream()
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._outer)

    # The rest is not torch's.

    @property
    def end(self):
        with self._gpu.lock:
            return Point(self, self._done + len(self._queue))

    @property
    def is_idle(self):
        return not self._queue

    @property
    def lags(self):
        if self.capture:
            return self is not self.capture.origin
        return self.is_side and self._gpu.side_streams_lag

    def runs_at_once(self):
        """Whether new work would run as soon as it is given."""
        return not self.capture and not self.lags and not self._gpu.holders(self) and self.end.reach()

    def submit(self, work, on_confirmation=None):
        with self._gpu.lock:
            self._queue.append(work)
            if on_confirmation:
                self._on_confirmation.append((self.end.count, on_confirmation))
            if not self.lags:
                self.end.reach()

    def run_until(self, count):
        """Returns False if a stream that is held back is in the way."""
        with self._gpu.lock, plainly():
            while self._done < count:
                work = self._queue[0]
                if self._gpu.holders(self) and not self.capture:
                    return False
                if isinstance(work, Point) and not work.reach():
                    return False
                self._queue.popleft()
                self._done += 1
                if not isinstance(work, Point):
                    work()
            return True

    def confirm_until(self, count):
        with self._gpu.lock, plainly():
            self._confirmed = max(self._confirmed, count)
            while self._on_confirmation and self._on_confirmation[0][0] <= count:
                _, function = self._on_confirmation.popleft()
                function()

    def has_confirmed(self, count):
        return count <= self._confirmed

    def obstacle(self):
        """Returns the stream whose first piece of work keeps this one from going on."""
        with self._gpu.lock:
            if self._queue and isinstance(self._queue[0], Point) and not self._gpu.holders(self):
                return self._queue[0].stream.obstacle()
            return self


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._is_timed = enable_timing
        self._point = None
        self._capture = None
        self._seconds = None

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.submit(self._note_the_time)
        self._point = stream.end
        self._capture = stream.capture

    def wait(self, stream=None):
        stream = stream or current_stream()
        if self._point is None:
            return
        if self._capture:
            self._capture.fork(stream)
            stream.submit(self._point)
        elif stream.capture:
            raise MisuseError("a capturing stream waits for work from outside its capture")
        else:
            stream.submit(self._point, on_confirmation=self._point.confirm)

    def query(self):
        self._refuse_if_captured()
        return self._point is None or _query(self._point)

    def synchronize(self):
        self._refuse_if_captured()
        if self._point:
            wait_for([self._point], "Event.synchronize")

    def elapsed_time(self, end_event):
        for event in (self, end_event):
            event._refuse_if_captured()
            if not event._is_timed or event._point is None:
                raise MisuseError("both events must be made with enable_timing=True, and recorded")
            if not event._point.stream.has_confirmed(event._point.count):
                raise MisuseError("both events must be known to be complete before their elapsed time is read")
        return 1000 * (end_event._seconds - self._seconds)

    def _note_the_time(self):
        self._seconds = time.perf_counter()

    def _refuse_if_captured(self):
        if self._capture:
            raise MisuseError("the host asks about an event that was recorded in a capture")


def default_stream(device=None):
    return installed().streams[0]


def current_stream(device=None):
    stream = getattr(_thread, "stream", None)
    return stream if stream in installed().streams else default_stream()


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def _using(stream):
    outer = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(outer)


def use_stream(stream):
    return nullcontext() if stream is None else _using(stream)


def synchronize(device=None):
    wait_for([stream.end for stream in installed().streams], "synchronize")


def wait_for_current_stream(cause):
    wait_for([current_stream().end], cause)


def wait_for(points, cause):
    gpu = installed()
    _refuse_in_capture(cause, points)
    wait = Wait(cause, caller(), threading.current_thread().name)
    gpu.note("waits", wait)
    gpu.before_wait(wait)
    for point in points:
        while not point.reach():
            if threading.current_thread() in gpu.holders(point.stream.obstacle()):
                raise MisuseError(f"{cause} at {wait.caller} waits for a stream that this thread holds back")
            time.sleep(POLL_SECONDS)
        point.confirm()


def _query(point):
    _refuse_in_capture("a query", [point])
    if not point.reach():
        return False
    point.confirm()
    return True


def _refuse_in_capture(cause, points):
    capture = installed().capture
    if capture is None:
        return
    if capture.binds_this_thread() or any(point.stream.capture for point in points):
        raise MisuseError(f"{cause} at {caller()} is not permitted during a capture")


def current_capture():
    """Returns the capture that records the current stream's work, if there is one."""
    stream = current_stream()
    capture = installed().capture
    if capture and not stream.capture and capture.thread is threading.current_thread():
        raise MisuseError(f"the work at {caller()} is on a stream outside the capture, so no replay would repeat it")
    return stream.capture


def enqueue(function, *arguments):
    """Gives the current stream a piece of work."""
    stream = current_stream()
    capture = current_capture()
    if capture:
        capture.record(enqueue, function, *arguments)
        return
    addresses = Addresses("a tensor was freed while another stream than its own had yet to use it")

    def borrow(tensor):
        # The allocator gives freed memory out again at once, in the order of the stream that allocated it.
        users = getattr(tensor.untyped_storage(), "streams", [stream])
        return addresses.alias(tensor) if on_device(tensor) and stream not in users else tensor

    if stream.lags:
        arguments = map_tensors(borrow, arguments)
    stream.submit(partial(_run, addresses, function, arguments))


def _run(addresses, function, arguments):
    addresses.check()
    function(*arguments)
