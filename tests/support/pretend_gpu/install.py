"""Puts the pretend GPU in place of `torch.cuda`, on this thread and on those that start meanwhile."""

import os
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support.pretend_gpu import graphs, streams
from tests.support.pretend_gpu.launches import pretend_launches
from tests.support.pretend_gpu.operations import Operations
from tests.support.pretend_gpu.placement import Placement, record_stream
from tests.support.pretend_gpu.state import PretendGPU, set_installed

NAME = "Pretend GPU"
MULTIPROCESSORS = 132


def pretend_gpu(**options):
    """Returns a context that gives a new `PretendGPU`. Make oracles outside it, or they would move to the GPU too."""
    return install(PretendGPU(**options))


@contextmanager
def install(gpu):
    start_thread = threading.Thread._bootstrap_inner

    def start_thread_with_modes(thread):
        with Placement(), Operations():
            start_thread(thread)

    with ExitStack() as stack:
        set_installed(gpu)
        stack.callback(set_installed, None)
        streams.Stream()  # the default one
        streams.Stream()  # the one for captures
        stack.enter_context(mock.patch.multiple(torch.cuda, **_stand_ins(gpu)))
        stack.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", start_thread_with_modes))
        stack.enter_context(mock.patch.object(torch.Tensor, "record_stream", record_stream))
        stack.enter_context(pretend_launches())
        stack.enter_context(Placement())
        stack.enter_context(Operations())
        yield gpu


def _stand_ins(gpu):
    def device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return gpu.count
        return sum(index.isdigit() and int(index) < gpu.count for index in visible.split(","))

    properties = SimpleNamespace(
        name=NAME, major=9, minor=0, multi_processor_count=MULTIPROCESSORS, total_memory=gpu.memory
    )
    return {
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (gpu.memory, gpu.memory),
        "memory_allocated": lambda device=None: 0,
        "memory_reserved": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "max_memory_reserved": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "empty_cache": lambda: None,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.use_stream,
        "set_stream": streams.set_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.Pool,
        "is_current_stream_capturing": lambda: bool(streams.current_stream().capture),
    }
