"""Byte sizes as people write them, and how much memory the machine has left."""

import re
from pathlib import Path

import psutil

UNITS = {"b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("ib", 1024), ("b", 1000), ("", 1024))
}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.strip().lower())
    if not match or (unit := match[2] or "b") not in UNITS or (size := int(float(match[1]) * UNITS[unit])) < 1:
        raise ValueError(f"{text!r} is not a size such as 512KiB, 64MiB or 2GiB")
    return size


def format_size(size: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size >= UNITS[unit.lower()]:
            return f"{size / UNITS[unit.lower()]:.1f}".removesuffix(".0") + unit
    return f"{size}B"


def exact_size(size: int) -> str:
    """For refusals, where two sizes that round alike would confuse."""
    return f"{format_size(size)} ({size} bytes)"


def available_host_memory() -> int:
    """Within the limit of a container, if there is one."""
    available: int = psutil.virtual_memory().available
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            available = min(available, int(Path(file).read_text()) - psutil.Process().memory_info().rss)
        except (OSError, ValueError):
            continue
    return available
