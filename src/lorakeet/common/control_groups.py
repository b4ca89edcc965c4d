"""The limits that Linux's control groups, of version 1 or 2, set on this process.

A process is held to the limits of its own group and of every group above it, as under a systemd unit and its slice.
Each function reads /proc and /sys under `root`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

VERSION_2 = ""  # as a controller's name. Version 2 has one hierarchy for all controllers, and lists none.
USUAL_MOUNT = PurePosixPath("/sys/fs/cgroup")
OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")

# The keys of memory.stat for what the kernel takes back before it kills. `file` and `cache` include shared memory.
RECLAIMABLE_1 = ("total_active_file", "total_inactive_file")
RECLAIMABLE_2 = ("active_file", "inactive_file", "slab_reclaimable")


@dataclass(frozen=True)
class Mount:
    """Where a hierarchy's files appear. A container is often shown only the part from its own group down."""

    point: PurePosixPath
    top_group: PurePosixPath


def memory_left(root: Path = Path("/")) -> int | None:
    """Returns the bytes that the tightest group can still take, beside all its processes. None means no limit."""
    rooms = []
    for group in _groups(root, "memory"):
        rooms += _rooms_in_version_1(group)
    for group in _groups(root, VERSION_2):
        rooms += _rooms_in_version_2(group)
    if not rooms:
        return None
    return max(0, min(rooms))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Returns the cores' worth of time that the tightest group may use. None means no limit."""
    settings = []
    for group in _groups(root, "cpu"):
        settings.append((_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")))
    for group in _groups(root, VERSION_2):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        settings.append((quota, period))
    # Without a limit, the quota is -1 or "max".
    quotas = [int(quota) / int(period) for quota, period in settings if quota.isdecimal() and period.isdecimal()]
    return min(quotas, default=None)


def _rooms_in_version_1(group: Path) -> list[int]:
    statistics = _memory_statistics(group)
    limits = [
        _read_number(group / "memory.limit_in_bytes"),
        statistics.get("hierarchical_memory_limit"),  # It covers the groups above a container's mount.
    ]
    reclaimable = sum(statistics.get(key, 0) for key in RECLAIMABLE_1)
    return _rooms(limits, _read_number(group / "memory.usage_in_bytes"), reclaimable)


def _rooms_in_version_2(group: Path) -> list[int]:
    statistics = _memory_statistics(group)
    limits = [
        _read_number(group / "memory.max"),
        _read_number(group / "memory.high"),  # Past it a group is not killed, but it is slowed to a crawl.
    ]
    reclaimable = sum(statistics.get(key, 0) for key in RECLAIMABLE_2)
    return _rooms(limits, _read_number(group / "memory.current"), reclaimable)


def _rooms(limits: list[int | None], usage: int | None, reclaimable: int) -> list[int]:
    held = max(0, (usage or 0) - reclaimable)
    return [limit - held for limit in limits if limit is not None]


def _groups(root: Path, controller: str) -> set[Path]:
    """Returns the folders of this process's group and its ancestors, as far as they are mounted."""
    own_group = _own_group(root, controller)
    if ".." in own_group.parts:  # It lies outside this namespace, so no group in sight is above it.
        return set()
    folders = set()
    for mount in _mounts(root, controller):
        top_folder = root / mount.point.relative_to("/")
        for group in (own_group, *own_group.parents):
            if group.is_relative_to(mount.top_group):
                folders.add(top_folder / group.relative_to(mount.top_group))
    return folders


def _own_group(root: Path, controller: str) -> PurePosixPath:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", maxsplit=2)
        if controller in controllers.split(","):
            return PurePosixPath(path)
    return PurePosixPath("/")


def _mounts(root: Path, controller: str) -> list[Mount]:
    """The usual place is always among them, because a sandbox may offer the files without listing a mount."""
    mounts = [Mount(point=USUAL_MOUNT / controller, top_group=PurePosixPath("/"))]
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        placement, _, file_system = line.partition(" - ")
        if _has_controller(file_system, controller):
            _, _, _, top_group, point, *_ = placement.split(" ")
            mounts.append(Mount(point=_unescape(point), top_group=_unescape(top_group)))
    return mounts


def _has_controller(file_system: str, controller: str) -> bool:
    """`file_system` is the end of a line of mountinfo: a type, a source and options."""
    kind, *_ = file_system.split(" ")
    if controller == VERSION_2:
        return kind == "cgroup2"
    *_, options = file_system.split(" ")
    return kind == "cgroup" and controller in options.split(",")


def _unescape(path: str) -> PurePosixPath:
    """mountinfo writes a space or a backslash as its octal code."""
    return PurePosixPath(OCTAL_ESCAPE.sub(lambda code: chr(int(code[1], 8)), path))


def _memory_statistics(group: Path) -> dict[str, int]:
    statistics = {}
    for line in _read(group / "memory.stat").splitlines():
        key, _, value = line.partition(" ")
        if value.isdecimal():
            statistics[key] = int(value)
    return statistics


def _read_number(file: Path) -> int | None:
    """Returns None for a file that is missing or says "max"."""
    text = _read(file)
    return int(text) if text.isdecimal() else None


def _read(file: Path) -> str:
    """A group lacks the files of the controllers that are off in it, and those read as empty."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
