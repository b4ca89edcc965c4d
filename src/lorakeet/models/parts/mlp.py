"""The parts that work on each token by itself."""

from dataclasses import KW_ONLY, dataclass, replace

from lorakeet.kernels.interface import Activation
from lorakeet.models.modules import Module, Scope, Section, Unit


@dataclass(frozen=True)
class GatedMLP:
    """down(activation(gate(x)) * up(x))"""

    name: str
    inner_size: int
    activation: Activation
    _: KW_ONLY
    bias: bool = False
    gate_name: str = "gate_proj"
    up_name: str = "up_proj"
    fused_name: str = "gate_up_proj"
    stored_fused: bool = False  # The checkpoint has one module for gate and up, under the fused name.
    down_name: str = "down_proj"

    def gate_up(self, scope: Scope) -> Unit:
        scope = scope.inside(self.name)
        inner = Section(self.inner_size)
        if self.stored_fused:
            whole = scope.column_parallel(self.fused_name, inner, inner, bias=self.bias)
            return replace(whole, row_names=(self.gate_name, self.up_name))
        gate = scope.column_parallel(self.gate_name, inner, bias=self.bias)
        up = scope.column_parallel(self.up_name, inner, bias=self.bias)
        return scope.fused(self.fused_name, gate, up)

    def down(self, scope: Scope) -> Module:
        return scope.inside(self.name).row_parallel(self.down_name, Section(self.inner_size), bias=self.bias)

    def units(self, scope: Scope) -> list[Unit]:
        return [self.gate_up(scope), self.down(scope)]


@dataclass(frozen=True)
class MLP:
    """down(activation(up(x)))"""

    name: str
    inner_size: int
    activation: Activation
    _: KW_ONLY
    up_name: str
    down_name: str
    bias: bool = False
    output_size: int | None = None  # if it is not the input's

    def up(self, scope: Scope) -> Module:
        return scope.inside(self.name).column_parallel(self.up_name, Section(self.inner_size), bias=self.bias)

    def down(self, scope: Scope) -> Module:
        scope = scope.inside(self.name).with_width(self.output_size or scope.width)
        return scope.row_parallel(self.down_name, Section(self.inner_size), bias=self.bias)

    def units(self, scope: Scope) -> list[Unit]:
        return [self.up(scope), self.down(scope)]
