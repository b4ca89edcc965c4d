"""Quantized matrices: one form for every checkpoint format, and the regular form that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.sizes import ceil_div

FP8_MAX = 448.0
INT8_MAX = 127
NIBBLE_BITS = 4
LOW_NIBBLE = 0x0F
TABLE_LENGTH = 16
PADDING = -1  # in Scaling.order, a column that multiplies no input


class Code(Enum):
    """How a value is stored."""

    FP8 = auto()  # the bits of a float8_e4m3fn
    INT8 = auto()
    INT4 = auto()  # from -8 to 7
    TABLE4 = auto()  # from 0 to 15: a place in a table of numbers

    @property
    def is_nibble(self) -> bool:
        """Whether back ends keep two values in a byte."""
        return self in (Code.INT4, Code.TABLE4)


@dataclass(frozen=True)
class Scaling:
    """What turns a packed matrix's values into weights. Its tensors are in the back end's layout."""

    code: Code
    columns: int
    group: int  # columns that share a scale
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None  # [columns] int32: the input that each column multiplies, or PADDING
    table: Tensor | None = None  # [16] float32, for TABLE4: the numbers that its values stand for

    def ordered(self, x: Tensor) -> Tensor:
        """Returns the inputs in the order of the packed matrix's columns."""
        if self.order is None:
            return x
        return _take_columns(x, self.order)

    def apply(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Returns float32 rows, from [n, columns] values and their [n, groups] scales and zeros."""
        groups = torch.arange(self.columns, device=values.device) // self.group
        return Quantized(self.code, values=values, scales=scales, groups=groups, zeros=zeros, table=self.table).widen()


class Regular(NamedTuple):
    """A quantized matrix in which each group's columns lie together, and all groups but the last have one size."""

    values: Tensor  # [outputs, scaling.columns] int8
    scaling: Scaling


@dataclass(frozen=True)
class Quantized:
    """A matrix in which weight[o, i] = (values[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]].

    With a table, each value is first looked up in it.
    """

    code: Code
    values: Tensor  # [outputs, inputs] int8, one to a byte
    scales: Tensor  # [outputs, number of groups] float32
    groups: Tensor  # [inputs] int64
    zeros: Tensor | None = None
    table: Tensor | None = None  # as in Scaling

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, cut: tuple[Tensor | slice, Tensor | slice]) -> "Quantized":
        outputs, inputs = cut
        return replace(
            self,
            values=self.values[outputs][:, inputs],
            scales=self.scales[outputs],
            groups=self.groups[inputs],
            zeros=None if self.zeros is None else self.zeros[outputs],
        )

    def widen(self) -> Tensor:
        """Returns the weights as float32."""
        wide = widen_values(self.values, self.code) if self.table is None else _look_up(self.values, self.table)
        if self.zeros is not None:
            wide -= self.zeros[:, self.groups]
        wide *= self.scales[:, self.groups]
        return wide

    def is_like(self, other: object) -> bool:
        """Returns whether this matrix and `other` can be stacked."""
        if not isinstance(other, Quantized):
            return False
        if self.code != other.code:
            return False
        if self.scales.shape[1] != other.scales.shape[1]:
            return False
        if self.table is not None and other.table is not None and not self.table.equal(other.table):
            return False
        return self.groups.equal(other.groups)

    @staticmethod
    def stack(parts: Sequence["Quantized"]) -> "Quantized":
        """Returns one matrix with the rows of all the parts, which must be alike."""
        values = torch.cat([part.values for part in parts])
        scales = torch.cat([part.scales for part in parts])
        zeros = torch.cat([part._explicit_zeros() for part in parts])
        return replace(parts[0], values=values, scales=scales, zeros=zeros if zeros.any() else None)

    def regular(self) -> Regular:
        """Returns the form that kernels read. It drops the groups that no column is in."""
        used_groups, groups, group_sizes = self.groups.unique(return_inverse=True, return_counts=True)
        size = int(group_sizes.max())
        scales = self.scales[:, used_groups]
        zeros = None
        if self.zeros is not None and self.zeros.any():
            zeros = self.zeros[:, used_groups]

        if groups.equal(torch.arange(len(groups)) // size):
            order = None
            values = self.values
        else:
            order = _order_by_group(groups, group_sizes)
            values = _take_columns(self.values, order)
        table = None if self.table is None else self.table.clone()  # It may lie in a mapped file.
        scaling = Scaling(
            self.code, columns=values.shape[1], group=size, scales=scales, zeros=zeros, order=order, table=table
        )
        return Regular(values, scaling)

    def _explicit_zeros(self) -> Tensor:
        return torch.zeros_like(self.scales) if self.zeros is None else self.zeros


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
