"""Byte sizes as people write them, and how much memory the machine has left."""

import re
from pathlib import Path

import psutil

KIB = 1024
MIB = 1024**2
GIB = 1024**3
TIB = 1024**4
# A bare prefix, as in "64m", is binary.
UNITS = {
    "": 1,
    "b": 1,
    "kib": KIB,
    "mib": MIB,
    "gib": GIB,
    "tib": TIB,
    "k": KIB,
    "m": MIB,
    "g": GIB,
    "t": TIB,
    "kb": 1000,
    "mb": 1000**2,
    "gb": 1000**3,
    "tb": 1000**4,
}
SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?)\s*(?P<unit>[a-z]*)")
# A container's memory limit, under versions 2 and 1 of control groups.
MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_size(text: str) -> int:
    """Returns the bytes of a size such as "1.5GiB", which must be at least one."""
    match = SIZE.fullmatch(text.strip().lower())
    if match and match["unit"] in UNITS:
        size = int(float(match["number"]) * UNITS[match["unit"]])
        if size >= 1:
            return size
    raise ValueError(f"{text!r} is not a size such as 512KiB, 64MiB or 2GiB")


def format_size(size: int) -> str:
    """Writes a size in the largest binary unit that fits, to one decimal place."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        unit_bytes = UNITS[unit.lower()]
        if size >= unit_bytes:
            number = f"{size / unit_bytes:.1f}".removesuffix(".0")
            return number + unit
    return f"{size}B"


def exact_size(size: int) -> str:
    """Writes a size with its exact bytes too. Refusals use this, where two sizes that round alike would confuse."""
    return f"{format_size(size)} ({size} bytes)"


def available_host_memory() -> int:
    """Returns the bytes that this process could still take, within its container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    for file in MEMORY_LIMIT_FILES:
        try:
            limit = int(Path(file).read_text())
        except (OSError, ValueError):  # Without a limit, the file is missing or says "max".
            continue
        in_use = psutil.Process().memory_info().rss
        available = min(available, limit - in_use)
    return available
