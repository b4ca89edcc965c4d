"""Some checkpoints store several projections as one module, and some trainers adapt each of them apart."""

from typing import NamedTuple

from lorakeet.models.modules import Module


class RowRange(NamedTuple):
    part: Module  # what those rows would be as a module of their own
    rows: slice


def row_ranges(whole: Module) -> list[RowRange]:
    """The named ranges of a module's outputs. Most modules have none."""
    if not whole.row_names:
        return []
    assert whole.split
    parent = whole.name.rpartition(".")[0]
    ranges = []
    start = 0
    for name, section in zip(whole.row_names, whole.split.sections, strict=True):
        part = Module(f"{parent}.{name}", whole.kind, whole.inputs, section.size, whole.has_bias)
        ranges.append(RowRange(part, slice(start, start + section.size)))
        start += section.size
    return ranges
