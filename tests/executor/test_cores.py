"""Which cores an executor takes: on made-up hosts, and in real processes on this one."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lorakeet.common import control_groups
from lorakeet.executor.process import cores
from lorakeet.executor.process.cores import Threads, plan_threads
from scripts.server import Server


def listed(processors):
    return ",".join(map(str, sorted(processors)))


@pytest.fixture
def make_host(tmp_path, monkeypatch):
    """Takes a list of nodes. A node is a list of caches, a cache a list of cores, and a core a list of processors."""
    monkeypatch.setattr(cores, "SYSFS_PROCESSORS", tmp_path)
    monkeypatch.setattr(control_groups, "cpu_quota", lambda: None)
    for variable in ("OMP_NUM_THREADS", "OMP_PROC_BIND", "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(variable, raising=False)

    def describe(processor, node, cache, core):
        files = {
            f"node{node}/cpulist": "",
            "topology/thread_siblings_list": listed(core),
            "cache/index0/level": 1,
            "cache/index0/shared_cpu_list": listed(core),
            "cache/index3/level": 3,
            "cache/index3/shared_cpu_list": listed(sharer for each_core in cache for sharer in each_core),
        }
        for name, text in files.items():
            file = tmp_path / f"cpu{processor}" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")

    def make(nodes, allowed=None):
        processors = set()
        for node, caches in enumerate(nodes):
            for cache in caches:
                for core in cache:
                    processors.update(core)
                    for processor in core:
                        describe(processor, node, cache, core)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or processors))

    return make


def pairs(firsts, distance):
    return [[first, first + distance] for first in firsts]


def shares(executors):
    return [list(plan_threads(executors, place).processors) for place in range(executors)]


# Each socket has two caches of four cores, and each core two hyperthreads.
TWO_SOCKETS = [[pairs(range(start, start + 4), 16) for start in starts] for starts in ((0, 4), (8, 12))]


@pytest.mark.parametrize(
    "expected",
    [
        [list(range(16))],
        [list(range(8)), list(range(8, 16))],
        [[0, 1, 2, 3, 4], [5, 6, 7, 13, 14], [8, 9, 10, 11, 12]],  # Only one must span the sockets.
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]],
        [[0, 1, 2], [3, 7, 11], [4, 5, 6], [8, 9, 10], [12, 13, 14]],
    ],
)
def test_executors_get_equal_runs_that_keep_to_a_cache_and_a_node(make_host, expected):
    make_host(TWO_SOCKETS)
    assert shares(len(expected)) == expected


def test_sockets_whose_processors_alternate_are_told_apart(make_host):
    make_host([[pairs([0, 2, 4], 6)], [pairs([1, 3, 5], 6)]])
    assert shares(2) == [[0, 2, 4], [1, 3, 5]]


def test_a_mask_counts_each_core_once(make_host):
    make_host(TWO_SOCKETS, allowed=[2, 18, 3, 19, 24, 9])
    assert plan_threads(1, 0) == Threads(4, (2, 3, 9, 24))
    assert shares(2) == [[2, 3], [9, 24]]


def test_hybrid_cores_each_get_one_thread(make_host):
    with_hyperthreads = pairs([0, 2, 4, 6], 1)
    without = [[processor] for processor in range(8, 12)]
    make_host([[with_hyperthreads + without]])
    assert shares(1) == [[0, 2, 4, 6, 8, 9, 10, 11]]


def test_without_a_topology_each_processor_is_a_core(make_host):
    make_host([], allowed=range(4))
    assert shares(2) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("quota", "count"), [(0.5, 1), (6.5, 3), (16, 8), (31, 8)])
def test_nothing_is_pinned_under_a_quota_smaller_than_the_mask(make_host, monkeypatch, quota, count):
    make_host(TWO_SOCKETS)
    monkeypatch.setattr(control_groups, "cpu_quota", lambda: quota)
    assert plan_threads(2, 1) == Threads(count)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "3"}, Threads(3)),
        ({"OMP_NUM_THREADS": "4"}, Threads(4, (4, 5, 6, 7))),
        ({"OMP_NUM_THREADS": "99"}, Threads(4, (4, 5, 6, 7))),
        ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "run"}, Threads(4, (4, 5, 6, 7))),
        ({"OMP_PROC_BIND": "FALSE"}, Threads(4)),
    ],
)
def test_the_operator_can_limit_the_threads_and_free_them(make_host, monkeypatch, variables, expected):
    make_host(TWO_SOCKETS)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert plan_threads(4, 1) == expected


def test_nothing_is_pinned_without_a_place_or_without_two_cores_each(make_host):
    make_host(TWO_SOCKETS)
    assert plan_threads(2, None) == Threads(8)
    assert plan_threads(16, 3) == Threads(1)
    assert plan_threads(20, 19) == Threads(1)


@pytest.fixture
def own_processors():
    processors = plan_threads(1, 0).processors
    if not processors:
        pytest.skip("no thread is pinned on this host")
    return set(processors)


def test_an_executor_pins_its_workers_and_no_other_thread(tied, own_processors):
    with Server(tied, "--device", "cpu") as server:
        workers = []
        for process in psutil.Process(server.process.pid).children(recursive=True):
            for task in Path(f"/proc/{process.pid}/task").iterdir():
                mask = os.sched_getaffinity(int(task.name))
                if (task / "comm").read_text() == "lorakeet-kernel\n":
                    workers.append(mask)
                else:
                    assert mask >= own_processors
    assert [len(mask) for mask in workers] == [1] * (len(own_processors) - 1)
    assert len(set.union(*workers) & own_processors) == len(workers)


MOVE_THE_CALLER = """
import os, sys, torch
from pathlib import Path
from lorakeet.kernels.cpu.backend import NativeKernels

processors = [int(argument) for argument in sys.argv[1:]]
kernels = NativeKernels(torch.float32, 2, processors=processors)
(worker,) = [task for task in Path("/proc/self/task").iterdir() if "kernel" in (task / "comm").read_text()]
for processor in processors * 2:
    os.sched_setaffinity(0, [processor])
    kernels.multiply(torch.ones(4, 256), torch.ones(1024, 256))
    print(*os.sched_getaffinity(int(worker.name)))
"""


def test_a_worker_makes_way_when_the_caller_comes_to_its_processor(own_processors):
    first, second, *_ = map(str, own_processors)
    output = subprocess.check_output([sys.executable, "-c", MOVE_THE_CALLER, first, second], text=True)
    assert output.split() == [second, first, second, first]
