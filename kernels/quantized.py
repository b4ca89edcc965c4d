"""Quantized matrices: one form for every checkpoint format, and the regular form that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.sizes import ceil_div

FP8_MAX = 448.0
INT8_MAX = 127
NIBBLE_BITS = 4
LOW_NIBBLE = 0x0F
TABLE_LENGTH = 16
WIDENED_AT_ONCE = 1 << 20  # values
UNITS = ("scale_units", "minimum_units")
PADDING = -1  # in Scaling.order, a column that multiplies no input


class Code(Enum):
    """How a value is stored."""

    FP8 = auto()  # the bits of a float8_e4m3fn
    INT8 = auto()
    INT6 = auto()  # from -32 to 31
    INT5 = auto()  # from -16 to 15
    INT4 = auto()  # from -8 to 7
    TABLE4 = auto()  # from 0 to 15: a place in a table of numbers

    @property
    def bits(self) -> int:
        return {Code.INT6: 6, Code.INT5: 5, Code.INT4: 4, Code.TABLE4: 4}.get(self, 8)

    @property
    def lowest(self) -> int:
        """The lowest value of an integer code."""
        return -(1 << (self.bits - 1))

    @property
    def is_nibble(self) -> bool:
        """Whether a plain layout keeps two values in a byte. It gives each of the wider ones a whole byte."""
        return self.bits == NIBBLE_BITS


@dataclass(frozen=True)
class Scaling:
    """What turns a packed matrix's values into weights: value * scale + offset. Its tensors are in the same layout."""

    code: Code
    columns: int
    group: int  # columns that share a scale
    scales: Tensor
    offsets: Tensor | None
    order: Tensor | None  # [columns] int32: the input that each column multiplies, or PADDING
    table: Tensor | None = None  # [16] float32, for TABLE4: the numbers that its values stand for

    def ordered(self, x: Tensor) -> Tensor:
        """Returns the inputs in the order of the packed matrix's columns."""
        if self.order is None:
            return x
        return _take_columns(x, self.order)

    def apply(self, values: Tensor, scales: Tensor, offsets: Tensor | None) -> Tensor:
        """Returns float32 rows, from [n, columns] values and their [n, groups] scales and offsets."""
        groups = torch.arange(self.columns, device=values.device) // self.group
        rows = Quantized(self.code, values=values, scales=scales, groups=groups, table=self.table).widen()
        if offsets is not None:
            rows += offsets[:, groups]
        return rows


class Regular(NamedTuple):
    """A quantized matrix in which each group's columns lie together, and all groups but the last have one size."""

    matrix: "Quantized"
    group: int
    order: Tensor | None  # as in Scaling

    def scaling(self) -> Scaling:
        matrix = self.matrix
        return Scaling(
            matrix.code,
            columns=len(matrix.groups),
            group=self.group,
            scales=matrix.scales,
            offsets=matrix.offsets(),
            order=self.order,
            table=None if matrix.table is None else matrix.table.clone(),  # It may lie in a mapped file.
        )


@dataclass(frozen=True)
class Quantized:
    """A matrix in which weight[o, i] = (values[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]].

    With a table, each value is first looked up in it. With minimums, the values count up from their code's lowest:
    weight[o, i] = (values[o, i] - code.lowest) * scales[o, groups[i]] + minimums[o, groups[i]].

    A K-quant stores each scale and minimum as a small integer, times a float16 unit that a super-block of 256
    columns shares. The units change no weight. They only let a back end store the scales as compactly.
    """

    code: Code
    values: Tensor  # [outputs, inputs] int8, one to a byte
    scales: Tensor  # [outputs, number of groups] float32
    groups: Tensor  # [inputs] int64
    zeros: Tensor | None = None
    table: Tensor | None = None  # as in Scaling
    minimums: Tensor | None = None  # as `scales`, and never with `zeros`
    scale_units: Tensor | None = None  # [outputs, super-blocks] float16
    minimum_units: Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, cut: tuple[Tensor | slice, Tensor | slice]) -> "Quantized":
        outputs, inputs = cut
        factors: dict[str, Any] = {name: tensor[outputs] for name, tensor in self._factors().items()}
        return replace(self, values=self.values[outputs][:, inputs], groups=self.groups[inputs], **factors)

    def widen(self) -> Tensor:
        """Returns the weights as float32. It works on a few rows at a time, so no other copy of the whole is made."""
        rows_at_once = ceil_div(WIDENED_AT_ONCE, len(self.groups))
        if len(self) <= rows_at_once:
            return self._widen_at_once()
        wide = torch.empty(self.values.shape, device=self.values.device)
        for first in range(0, len(self), rows_at_once):
            rows = slice(first, first + rows_at_once)
            wide[rows] = self[rows, :]._widen_at_once()
        return wide

    def is_like(self, other: object) -> bool:
        """Returns whether this matrix and `other` can be stacked."""
        if not isinstance(other, Quantized):
            return False
        if self.code != other.code:
            return False
        if self.scales.shape[1] != other.scales.shape[1]:
            return False
        if self._factors().keys() - {"zeros"} != other._factors().keys() - {"zeros"}:
            return False
        if self.table is not None and other.table is not None and not self.table.equal(other.table):
            return False
        return self.groups.equal(other.groups)

    @staticmethod
    def stack(parts: Sequence["Quantized"]) -> "Quantized":
        """Returns one matrix with the rows of all the parts, which must be alike."""
        values = torch.cat([part.values for part in parts])
        if any(part.zeros is not None for part in parts):
            parts = [part._with_explicit_zeros() for part in parts]
        factors = parts[0]._factors()
        for name in factors:
            factors[name] = torch.cat([part._factors()[name] for part in parts])
        return replace(parts[0], values=values, **factors)

    def regular(self) -> Regular:
        """Returns the form that back ends pack. It drops the groups that no column is in."""
        used_groups, groups, group_sizes = self.groups.unique(return_inverse=True, return_counts=True)
        size = int(group_sizes.max())
        order = None
        values = self.values
        if not groups.equal(torch.arange(len(groups)) // size):
            order = _order_by_group(groups, group_sizes)
            values = _take_columns(values, order)
        matrix = replace(self._only_groups(used_groups), values=values, groups=torch.arange(values.shape[1]) // size)
        return Regular(matrix, group=size, order=order)

    def lowest_weights(self) -> Tensor | None:
        """Returns what the code's lowest value stands for in each group, unless the scales alone tell."""
        if self.zeros is not None and self.zeros.any():
            return (self.code.lowest - self.zeros) * self.scales
        return self.minimums

    def offsets(self) -> Tensor | None:
        """Returns what a value of 0 stands for in each group, unless that is 0 in all of them."""
        if self.minimums is not None:
            return self.minimums - self.code.lowest * self.scales
        if self.zeros is not None and self.zeros.any():
            return -self.zeros * self.scales
        return None

    def _widen_at_once(self) -> Tensor:
        wide = widen_values(self.values, self.code) if self.table is None else _look_up(self.values, self.table)
        if self.zeros is not None:
            wide -= self.zeros[:, self.groups]
        if self.minimums is not None:
            wide -= self.code.lowest
        wide *= self.scales[:, self.groups]
        if self.minimums is not None:
            wide += self.minimums[:, self.groups]
        return wide

    def _only_groups(self, kept: Tensor) -> "Quantized":
        """Drops the other groups' factors. The units stay only if what is left are whole super-blocks."""
        group_count = self.scales.shape[1]
        if len(kept) == group_count:
            return self
        factors = self._factors()
        for name in factors.keys() - UNITS:
            factors[name] = factors[name][:, kept]
        for name in factors.keys() & UNITS:
            sharing = group_count // factors[name].shape[1]
            super_blocks, kept_in_each = (kept // sharing).unique(return_counts=True)
            factors[name] = factors[name][:, super_blocks] if (kept_in_each == sharing).all() else None
        return replace(self, **factors)

    def _factors(self) -> dict[str, Any]:
        """Returns the fields besides the values that have a row for each output, if this matrix has them."""
        names = ("scales", "zeros", "minimums", *UNITS)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _with_explicit_zeros(self) -> "Quantized":
        return replace(self, zeros=torch.zeros_like(self.scales)) if self.zeros is None else self


def quantize_int8(matrix: Tensor, group: int = 64, rows_at_once: int = 512) -> Quantized:
    """Rounds to the nearest step. It works on a few rows at a time, so no float32 copy of the whole is made."""
    outputs, inputs = matrix.shape
    group_count = ceil_div(inputs, group)
    padding = group_count * group - inputs
    values = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, group_count)
    for first in range(0, outputs, rows_at_once):
        rows = slice(first, first + rows_at_once)
        grouped = functional.pad(matrix[rows].float(), (0, padding)).unflatten(1, (group_count, group))
        largest = grouped.abs().amax(2).clamp(min=1e-30)  # A group of zeros must not divide by 0.
        scales[rows] = largest / INT8_MAX
        steps = (grouped / scales[rows, :, None]).round_()
        values[rows] = steps.flatten(1)[:, :inputs]
    return Quantized(Code.INT8, values=values, scales=scales, groups=torch.arange(inputs) // group)


def widen_values(values: Tensor, code: Code) -> Tensor:
    """Returns the numbers that stored bytes stand for, as float32 and unscaled."""
    if code is Code.FP8:
        return values.view(torch.float8_e4m3fn).float()
    return values.float()


def narrow_to_fp8(values: Tensor) -> Tensor:
    """Returns the bits of the nearest float8_e4m3fn values. It saturates."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.int8)


def join_nibbles(low: Tensor, high: Tensor) -> Tensor:
    """Returns bytes that each hold two 4-bit values."""
    return (low & LOW_NIBBLE) | (high << NIBBLE_BITS)


def pick_nibbles(joined: Tensor, high: Tensor) -> Tensor:
    """Returns the high value of each byte where `high` is true, and the low value elsewhere."""
    at_top = torch.where(high, joined, joined << NIBBLE_BITS)
    return at_top >> NIBBLE_BITS  # The shift extends the sign.


def _look_up(values: Tensor, table: Tensor) -> Tensor:
    places = (values & LOW_NIBBLE).int()  # pick_nibbles gives them a sign.
    return table.index_select(0, places.flatten()).view(values.shape)


def _order_by_group(groups: Tensor, group_sizes: Tensor) -> Tensor:
    """Returns Scaling.order: the columns of each group in turn, padded to the size of the largest group."""
    size = int(group_sizes.max())
    sorted_groups, columns = groups.sort(stable=True)
    group_starts = group_sizes.cumsum(0) - group_sizes
    places_in_group = torch.arange(len(groups)) - group_starts[sorted_groups]
    order = torch.full((len(group_sizes) * size,), PADDING, dtype=torch.int32)
    order[sorted_groups * size + places_in_group] = columns.int()
    return order


def _take_columns(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix[:, order].masked_fill_(order == PADDING, 0)
