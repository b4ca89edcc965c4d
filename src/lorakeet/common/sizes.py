"""Byte sizes as people write them, and how much memory the machine has left."""

import re
from fractions import Fraction

import psutil

from lorakeet.common import control_groups
from lorakeet.common.errors import quoted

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
SIZE = re.compile(r"(?P<number>\d{1,40}(?:\.\d{1,40})?)\s*(?P<unit>[a-z]*)")
MAX_SIZE = 2**63 - 1  # Sizes end up in fields of 64 bits.


def parse_size(text: str) -> int:
    """Returns the bytes of a size such as "1.5GiB", which must be at least one."""
    match = SIZE.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in UNITS:
        raise ValueError(f"{quoted(text)} is not a size such as 512KiB, 64MiB or 2GiB")
    size = int(Fraction(match["number"]) * UNITS[match["unit"]])
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"{quoted(text)} is not a size from 1 to {MAX_SIZE} bytes")
    return size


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
    """Returns the bytes that this process could still take, within the limits of its control groups."""
    available: int = psutil.virtual_memory().available
    left_in_groups = control_groups.memory_left()
    if left_in_groups is None:
        return available
    return min(available, left_in_groups)
