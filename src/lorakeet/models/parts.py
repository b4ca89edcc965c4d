"""The parts that families build their layers from.

A part is one kind of arithmetic. It holds no tensors: it states its options, and lists its modules with their names,
shapes, fusions and splits. `executor/model/` has the class that runs each part.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from lorakeet.kernels.interface import Activation
from lorakeet.models.modules import Fused, Kind, Module, Scope, Section, Split, Unit
from lorakeet.models.rope import Rope


@dataclass(frozen=True)
class RMSNorm:
    name: str
    eps: float
    offset: float = 0  # It multiplies by the stored weight plus this.

    def module(self, scope: Scope) -> Module:
        return scope.module(self.name, Kind.NORM, outputs=scope.width)


@dataclass(frozen=True)
class LayerNorm:
    name: str
    eps: float

    def module(self, scope: Scope) -> Module:
        return scope.module(self.name, Kind.NORM, outputs=scope.width, bias=True)


Norm = RMSNorm | LayerNorm


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        """How many query heads share each KV head."""
        return self.query // self.kv

    def of_one_rank(self, ranks: int) -> "Heads":
        return Heads(self.query // ranks, max(1, self.kv // ranks), self.dim)

    def divide_among(self, ranks: int) -> bool:
        """With fewer KV heads than ranks, several ranks repeat each one."""
        if self.query % ranks:
            return False
        return self.kv % ranks == 0 or ranks % self.kv == 0


@dataclass(frozen=True)
class Attention:
    name: str
    heads: Heads
    _: KW_ONLY
    rope: Rope | None
    causal: bool = True
    window: int | None = None
    scale: float | None = None  # of q·k, in place of 1 / sqrt(heads.dim)
    softcap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    q_norm: RMSNorm | None = None  # of each head, before RoPE
    k_norm: RMSNorm | None = None
    qkv_names: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    fused_name: str = "qkv_proj"
    output_name: str = "o_proj"

    @property
    def softmax_scale(self) -> float:
        if self.scale is None:
            return float(self.heads.dim**-0.5)
        return self.scale

    def qkv(self, scope: Scope) -> Fused:
        scope = scope.inside(self.name)
        q_name, k_name, v_name = self.qkv_names
        q = scope.column_parallel(q_name, self._query_heads, bias=self.qkv_bias)
        k = scope.column_parallel(k_name, self._kv_heads, bias=self.qkv_bias)
        v = scope.column_parallel(v_name, self._kv_heads, bias=self.qkv_bias)
        q = replace(q, rotary_head_dim=self.heads.dim)
        k = replace(k, rotary_head_dim=self.heads.dim)
        return scope.fused(self.fused_name, q, k, v)

    def output(self, scope: Scope) -> Module:
        return scope.inside(self.name).row_parallel(self.output_name, self._query_heads, bias=self.output_bias)

    def head_scope(self, scope: Scope) -> Scope:
        """Where `q_norm` and `k_norm` stand."""
        return scope.inside(self.name).with_width(self.heads.dim)

    def units(self, scope: Scope) -> list[Unit]:
        norms = [norm.module(self.head_scope(scope)) for norm in (self.q_norm, self.k_norm) if norm]
        return [self.qkv(scope), self.output(scope), *norms]

    @property
    def _query_heads(self) -> Section:
        return Section(self.heads.query, self.heads.dim)

    @property
    def _kv_heads(self) -> Section:
        return Section(self.heads.kv, self.heads.dim)


@dataclass(frozen=True)
class ShortConv:
    """output(C * convolution(B * x)), where one projection of the input gives B, C and x."""

    name: str
    conv_width: int  # in tokens
    _: KW_ONLY
    bias: bool = False
    input_name: str = "in_proj"
    convolution_name: str = "conv"
    output_name: str = "out_proj"

    def input(self, scope: Scope) -> Module:
        channels = Section(scope.width)
        # A rank needs the same channels of B, C and x.
        return scope.inside(self.name).column_parallel(self.input_name, channels, channels, channels, bias=self.bias)

    def convolution(self, scope: Scope) -> Module:
        split = Split.outputs(Section(scope.width))
        window = scope.inside(self.name).with_width(self.conv_width)
        return window.module(self.convolution_name, Kind.CONVOLUTION, outputs=scope.width, bias=self.bias, split=split)

    def output(self, scope: Scope) -> Module:
        return scope.inside(self.name).row_parallel(self.output_name, Section(scope.width), bias=self.bias)

    def units(self, scope: Scope) -> list[Unit]:
        return [self.input(scope), self.convolution(scope), self.output(scope)]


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
    down_name: str = "down_proj"

    def gate_up(self, scope: Scope) -> Fused:
        scope = scope.inside(self.name)
        gate = scope.column_parallel(self.gate_name, Section(self.inner_size), bias=self.bias)
        up = scope.column_parallel(self.up_name, Section(self.inner_size), bias=self.bias)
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


Branch = Attention | ShortConv | GatedMLP | MLP


@dataclass(frozen=True)
class Residual:
    """x + post_norm(branch(norm(x)))"""

    norm: Norm
    branch: Branch
    post_norm: Norm | None = None

    def units(self, scope: Scope) -> list[Unit]:
        units = [self.norm.module(scope), *self.branch.units(scope)]
        if self.post_norm:
            units.append(self.post_norm.module(scope))
        return units


Layer = Sequence[Residual]


@dataclass(frozen=True)
class Stack:
    """Numbered layers, each a sequence of residual blocks."""

    scope: Scope
    layers: Sequence[Layer]

    def scope_of(self, index: int) -> Scope:
        return self.scope.inside(str(index))

    def units_of(self, index: int) -> list[Unit]:
        scope = self.scope_of(index)
        return [unit for residual in self.layers[index] for unit in residual.units(scope)]

    def units(self) -> list[Unit]:
        return [unit for index in range(len(self.layers)) for unit in self.units_of(index)]

    def attentions(self) -> list[tuple[Attention, Scope]]:
        return [
            (residual.branch, self.scope_of(index))
            for index, layer in enumerate(self.layers)
            for residual in layer
            if isinstance(residual.branch, Attention)
        ]
