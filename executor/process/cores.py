"""Divides a host's physical cores among its executors. Linux calls each hyperthread of a core a processor."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lorakeet.common import control_groups

SYSFS_PROCESSORS = Path("/sys/devices/system/cpu")


class Core(NamedTuple):
    """Cores sort so that those which share a node, and then a cache, are together."""

    node: int  # its NUMA node
    cache: int  # the first processor that shares its last level of cache
    processor: int  # its first that this process may use


@dataclass(frozen=True)
class Threads:
    count: int
    processors: tuple[int, ...] = ()  # one for each thread, or none if the system is to place them


def plan_threads(neighbours: int, place: int | None) -> Threads:
    """Returns this executor's share of the cores. `place` is its index among the `neighbours`, if it is known."""
    allowed = os.sched_getaffinity(0)
    cores = read_cores(allowed)
    fair_share = len(cores) // neighbours
    count = fair_share

    quota = control_groups.cpu_quota()
    is_rationed = quota is not None and quota < len(allowed)
    if quota is not None:
        count = min(count, int(quota) // neighbours)
    limit = _thread_limit()
    if limit is not None:
        count = min(count, limit)
    if count <= 1:
        return Threads(1)

    # A quota, or cores left spare, means that others use the host. They would all choose the same first cores.
    owns_its_cores = count == fair_share and not is_rationed
    may_pin = os.environ.get("OMP_PROC_BIND", "").lower() != "false"
    if place is None or not owns_its_cores or not may_pin:
        return Threads(count)
    run = divide(cores, neighbours)[place]
    return Threads(count, tuple(core.processor for core in run))


def read_cores(allowed: Collection[int]) -> list[Core]:
    """Returns the cores that have an allowed processor. Where sysfs says nothing, each processor is a core."""
    cores: dict[str, Core] = {}
    for processor in sorted(allowed):
        folder = SYSFS_PROCESSORS / f"cpu{processor}"
        siblings = _read(folder / "topology/thread_siblings_list") or str(processor)
        if siblings not in cores:
            cores[siblings] = Core(_node(folder), _last_cache(folder), processor)
    return sorted(cores.values())


def divide(cores: list[Core], executors: int) -> list[list[Core]]:
    """Returns equal runs of cores. As many as can lie within one cache do, and then as many as can within one node."""
    size = len(cores) // executors
    in_caches, rest = _cut_runs(cores, size, within=lambda core: (core.node, core.cache))
    in_nodes, rest = _cut_runs(rest, size, within=lambda core: core.node)
    across_nodes, _ = _cut_runs(rest, size, within=lambda _: None)
    best_first = in_caches + in_nodes + across_nodes
    return sorted(best_first[:executors])  # Adjacent ranks talk the most.


def _cut_runs(cores: list[Core], size: int, within: Callable[[Core], Hashable]) -> tuple[list[list[Core]], list[Core]]:
    """Returns the runs that fit in each group of cores, and the cores that are left over."""
    runs = []
    open_runs: defaultdict[Hashable, list[Core]] = defaultdict(list)
    for core in cores:
        group = within(core)
        open_runs[group].append(core)
        if len(open_runs[group]) == size:
            runs.append(open_runs.pop(group))
    return runs, [core for run in open_runs.values() for core in run]


def _thread_limit() -> int | None:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ  # torchrun sets the variable to 1 by itself.
    if not limit.isdecimal() or set_by_torchrun:
        return None
    return int(limit)


def _node(processor_folder: Path) -> int:
    for link in processor_folder.glob("node[0-9]*"):
        return int(link.name.removeprefix("node"))
    return 0


def _last_cache(processor_folder: Path) -> int:
    caches = list(processor_folder.glob("cache/index*"))
    if not caches:
        return 0
    last = max(caches, key=lambda cache: _read(cache / "level"))
    first, *_ = re.split("[-,]", _read(last / "shared_cpu_list"))  # as in 0-7,64-71
    return int(first or 0)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="ascii").strip()
    except OSError:
        return ""
