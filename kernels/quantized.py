"""Quantized matrices: one form for every checkpoint format, and the regular form that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

FP8_MAX = 448.0


class Code(IntEnum):
    """How a value is stored. The numbers continue the native kernels' list of types."""

    FP8 = 3  # the bits of a float8_e4m3fn
    INT8 = 4
    INT4 = 5  # from -8 to 7


@dataclass(frozen=True)
class Quantized:
    """weight[o, i] = (values[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]]"""

    code: Code
    values: Tensor  # [outputs, inputs] int8, one to a byte
    scales: Tensor  # [outputs, number of groups] float32
    groups: Tensor  # [inputs] int64
    zeros: Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, cut: tuple[Tensor | slice, Tensor | slice]) -> "Quantized":
        outputs, inputs = cut
        zeros = None if self.zeros is None else self.zeros[outputs]
        return Quantized(self.code, self.values[outputs][:, inputs], self.scales[outputs], self.groups[inputs], zeros)

    def widen(self) -> Tensor:
        wide = widen_values(self.values, self.code)
        if self.zeros is not None:
            wide -= self.zeros[:, self.groups]
        return wide.mul_(self.scales[:, self.groups])

    def is_like(self, other: object) -> bool:
        """Whether the two can be stacked."""
        if not isinstance(other, Quantized) or self.scales.shape[1] != other.scales.shape[1]:
            return False
        return self.code == other.code and self.groups.equal(other.groups)

    @staticmethod
    def stack(parts: Sequence["Quantized"]) -> "Quantized":
        values, scales = torch.cat([part.values for part in parts]), torch.cat([part.scales for part in parts])
        zeros = torch.cat([torch.zeros_like(part.scales) if part.zeros is None else part.zeros for part in parts])
        return replace(parts[0], values=values, scales=scales, zeros=zeros if zeros.any() else None)

    def regular(self) -> tuple[Tensor, "Scaling"]:
        """Its values with each group's columns together, and all groups but the last of one size."""
        used, groups, counts = self.groups.unique(return_inverse=True, return_counts=True)
        size, columns = int(counts.max()), torch.arange(len(groups))
        zeros = self.zeros[:, used] if self.zeros is not None and self.zeros.any() else None
        if groups.equal(columns // size):
            return self.values, Scaling(self.code, len(groups), size, self.scales[:, used], zeros, None)
        ordered, sources = groups.sort(stable=True)
        order = torch.full((len(used) * size,), -1, dtype=torch.int32)
        order[ordered * size + columns - (counts.cumsum(0) - counts)[ordered]] = sources.int()
        values = self.values[:, order] * (order >= 0)
        return values, Scaling(self.code, len(order), size, self.scales[:, used], zeros, order)


@dataclass(frozen=True)
class Scaling:
    """What turns a packed matrix's values into weights. Its tensors are in the back end's layout."""

    code: Code
    columns: int
    group: int  # columns that share a scale
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None  # [columns] int32: the input that each column multiplies, or -1 for padding

    def ordered(self, x: Tensor) -> Tensor:
        return x if self.order is None else x[:, self.order] * (self.order >= 0)

    def apply(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Float32 rows, from [n, columns] values and their [n, groups] scales."""
        groups = torch.arange(self.columns, device=values.device) // self.group
        return Quantized(self.code, values, scales, groups, zeros).widen()


def quantize_int8(matrix: Tensor, group: int = 64, rows_at_once: int = 512) -> Quantized:
    """Rounds to the nearest step. It works on a few rows at a time, so no float32 copy of the whole is made."""
    outputs, inputs = matrix.shape
    values, scales = torch.empty(outputs, inputs, dtype=torch.int8), torch.empty(outputs, -(-inputs // group))
    for first in range(0, outputs, rows_at_once):
        rows = slice(first, first + rows_at_once)
        grouped = functional.pad(matrix[rows].float(), (0, -inputs % group)).unflatten(1, (-1, group))
        scales[rows] = grouped.abs().amax(2).clamp(min=1e-30) / 127
        values[rows] = (grouped / scales[rows, :, None]).round_().flatten(1)[:, :inputs]
    return Quantized(Code.INT8, values, scales, torch.arange(inputs) // group)


def widen_values(values: Tensor, code: Code) -> Tensor:
    return (values.view(torch.float8_e4m3fn) if code is Code.FP8 else values).float()


def narrow_to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.int8)


def join_nibbles(low: Tensor, high: Tensor) -> Tensor:
    return low & 15 | high << 4


def pick_nibbles(joined: Tensor, high: Tensor) -> Tensor:
    return torch.where(high, joined, joined << 4) >> 4
