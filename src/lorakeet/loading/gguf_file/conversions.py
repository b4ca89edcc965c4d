"""Undoes what llama.cpp's converter does to a module's values. The order of q's and k's rows is undone elsewhere."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.gguf_file.names import delta_nets
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Scope
from lorakeet.models.parts import GatedDeltaNet


@dataclass(frozen=True)
class Conversion:
    """How a file holds one module's weight."""

    rows: Tensor | None = None  # where the file has each of transformers' rows
    columns: Tensor | None = None
    offset: float = 0  # It has added this.
    is_negative_exponential: bool = False  # It has -exp(weight).

    @property
    def changes_values(self) -> bool:
        return bool(self.offset) or self.is_negative_exponential

    def undo(self, weight: Tensor) -> Tensor:
        weight = self.ordered_columns(self.ordered_rows(weight))
        if self.offset:
            return weight.float() - self.offset
        if self.is_negative_exponential:
            if (weight > 0).any():
                raise ValueError("its ssm_a has a value above 0, which is no rate of decay")
            return weight.float().neg().log()
        return weight

    def undo_quantized(self, matrix: Quantized) -> Quantized:
        if self.rows is not None:
            matrix = matrix[self.rows, :]
        if self.columns is not None and not self.columns.equal(torch.arange(len(self.columns))):
            matrix = _with_groups_in_order(matrix[:, self.columns])
        return matrix

    def ordered_rows(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]

    def ordered_columns(self, tensor: Tensor) -> Tensor:
        return tensor if self.columns is None else tensor[:, self.columns]


def conversions(architecture: Architecture) -> dict[str, Conversion]:
    """By module name, for the modules that the converter changes."""
    found = {name: Conversion(offset=module.offset) for name, module in architecture.modules.items() if module.offset}
    for _, delta_net, scope in delta_nets(architecture):
        found |= _delta_net_conversions(delta_net, scope)
    return found


def _delta_net_conversions(net: GatedDeltaNet, scope: Scope) -> dict[str, Conversion]:
    """transformers has each key head's value heads together. A file has every key head's first, then their second."""
    heads = torch.arange(net.value_heads).view(-1, net.key_heads).T.flatten()
    values = torch.arange(net.value_heads * net.value_dim).view(net.value_heads, -1)[heads].flatten()
    q_and_k = 2 * net.key_heads * net.key_dim
    channels = torch.cat([torch.arange(q_and_k), q_and_k + values])

    qkv, z = net.qkv_and_z(scope).modules
    b, a = net.b_and_a(scope).modules
    return {
        qkv.name: Conversion(rows=channels),
        z.name: Conversion(rows=values),
        b.name: Conversion(rows=heads),
        a.name: Conversion(rows=heads),
        net.convolution(scope).name: Conversion(rows=channels),
        net.decay_log(scope).name: Conversion(rows=heads, is_negative_exponential=True),
        net.step_bias(scope).name: Conversion(rows=heads),
        net.output(scope).name: Conversion(columns=values),
    }


def _with_groups_in_order(matrix: Quantized) -> Quantized:
    """If whole groups of columns have moved, their scales follow, so that kernels need not reorder their inputs."""
    matrix = replace(matrix, scale_units=None, minimum_units=None)  # Groups have left their super-blocks.
    moved_groups, groups = matrix.groups.unique_consecutive(return_inverse=True)
    if len(moved_groups) != matrix.scales.shape[1]:
        return matrix
    minimums = None if matrix.minimums is None else matrix.minimums[:, moved_groups]
    return replace(matrix, scales=matrix.scales[:, moved_groups], minimums=minimums, groups=groups)
