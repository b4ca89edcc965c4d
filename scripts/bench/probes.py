"""Times the tight loops of probes.cpp on all of torch's threads at once."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from typing import Any

import cffi
import torch

from lorakeet.kernels.cpu.memory import CACHE_LINE_BYTES, Slabs
from scripts.bench.native import compile_source

BUFFER_BYTES = 1 << 30  # far more than any cache holds
STREAMS = (1, 2, 4, 8)
PREFETCH_BYTES = (0, 1024)
MULTIPLY_REPEATS = 10_000_000
TRIES = 3

ffi = cffi.FFI()
ffi.cdef("long long read_streams(const char* data, size_t streams, size_t lines, size_t ahead);")
ffi.cdef("size_t multiply_bytes(size_t repeats);")


@cache
def library() -> Any:
    return ffi.dlopen(str(compile_source("probes", ["-shared", "-fPIC"])))


def read_rate() -> float:
    """Returns bytes a second, for the way of reading that suits this processor best."""
    buffer = Slabs().take((BUFFER_BYTES,), torch.uint8)  # It has huge pages, as the weights do.
    buffer.fill_(1)  # Untouched pages would all be one page of zeros.
    read_streams = library().read_streams

    def read_share(streams: int, ahead: int, thread: int) -> int:
        lines = BUFFER_BYTES // (torch.get_num_threads() * streams * CACHE_LINE_BYTES)
        size = streams * lines * CACHE_LINE_BYTES
        read_streams(ffi.cast("char*", buffer.data_ptr() + thread * size), streams, lines, ahead)
        return size

    return max(_best_rate(partial(read_share, streams, ahead)) for streams, ahead in product(STREAMS, PREFETCH_BYTES))


def integer_rate() -> float:
    """Returns 8-bit multiplications and additions a second. It is infinite on a processor that the probe lacks."""
    multiply_bytes = library().multiply_bytes
    multiply_adds = _best_rate(lambda _thread: multiply_bytes(MULTIPLY_REPEATS))
    return 2 * multiply_adds or math.inf


def _best_rate(work: Callable[[int], int]) -> float:
    """`work` takes a thread's index, and returns how much it did."""
    threads = torch.get_num_threads()
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            started = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            best = max(best, done / (time.perf_counter() - started))
    return best
