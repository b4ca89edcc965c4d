"""CUDA graphs. A capture runs nothing, and a replay repeats its work at the very same addresses."""

import threading
from contextlib import contextmanager
from functools import partial

from tests.support.pretend_gpu import streams
from tests.support.pretend_gpu.memory import Addresses, Place, map_tensors, place_of, plainly, spoil
from tests.support.pretend_gpu.state import MisuseError, caller, installed


class Pool:
    """Graphs that share memory. A later capture may put its results where an earlier one has its temporaries."""

    def __init__(self):
        self.size = 0
        self.replayed = set()  # the captures whose results are intact


class Capture:
    def __init__(self, pool, error_mode):
        self.origin = streams.current_stream()
        self.thread = threading.current_thread()
        self.allocations = []
        self._error_mode = error_mode
        self._pool = pool
        self._place_in_pool = pool.size
        self._streams = [self.origin]
        self._addresses = Addresses("a graph is replayed after one of its tensors was freed or moved")
        self._calls = []
        pool.size += 1

    def binds_this_thread(self):
        return self._error_mode == "global" or self.thread is threading.current_thread()

    def fork(self, stream):
        if installed().capture is not self:
            raise MisuseError("a stream waits for an event of a capture that has ended")
        if not stream.is_side:
            raise MisuseError("the default stream cannot take part in a capture")
        if stream not in self._streams:
            stream.end.reach()
            self._streams.append(stream)
            stream.capture = self

    def record(self, function, *arguments):
        """A forked stream's calls take their place when it is joined, which is as late as they could run."""
        call = partial(function, *map_tensors(self._freeze, arguments))
        stream = streams.current_stream()
        if installed().side_streams_lag:
            stream.submit(partial(self._calls.append, call))
        else:
            self._calls.append(call)
            stream.submit(lambda: None)

    def end(self):
        """Returns whether every forked stream was joined."""
        joined = all(stream.is_idle for stream in self._streams)
        for stream in self._streams:
            stream.end.reach()
        for stream in self._streams:
            stream.capture = None
        return joined

    def replay(self):
        storages = self._addresses.check()
        later = {capture for capture in self._pool.replayed if capture._place_in_pool > self._place_in_pool}
        self._pool.replayed -= later
        self._pool.replayed.add(self)
        for capture in (self, *later):
            streams.enqueue(capture._spoil_allocations)
        for call in self._calls:
            call()
        streams.enqueue(storages.clear)  # A stream that is held back still needs them.

    def _freeze(self, tensor):
        if place_of(tensor) is Place.HOST:
            return tensor.clone()  # A scalar goes into the launch by value.
        return self._addresses.alias(tensor)

    def _spoil_allocations(self):
        for tensor in self.allocations:
            spoil(tensor)


class CUDAGraph:
    def __init__(self):
        self._capture = None
        self._pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu = installed()
        if gpu.capture or self._pool:
            raise MisuseError("a capture is under way, or this graph has one already")
        if not streams.current_stream().is_side:
            raise MisuseError("CUDA graphs must be captured on a non-default stream")
        streams.current_stream().end.reach()
        gpu.note("captures", caller())
        self._pool = pool or Pool()
        gpu.capture = Capture(self._pool, capture_error_mode)
        gpu.capture.origin.capture = gpu.capture

    def capture_end(self):
        capture = self.abandon()
        if not capture:
            raise MisuseError("a stream that was forked in the capture was not joined before its end")
        self._capture = capture

    def abandon(self):
        """Ends the capture, and returns it if it is whole."""
        gpu = installed()
        capture = gpu.capture
        gpu.capture = None
        return capture if capture.end() else None

    def replay(self):
        if self._capture is None:
            raise MisuseError("a graph is replayed without a successful capture")
        if streams.current_capture():
            raise MisuseError("a graph is replayed during a capture")
        installed().replays += 1
        with plainly():
            self._capture.replay()

    def pool(self):
        return self._pool

    def reset(self):
        self._capture = None
        self._pool = None


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.use_stream(stream or installed().streams[1]):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            cuda_graph.abandon()
            raise
        cuda_graph.capture_end()
