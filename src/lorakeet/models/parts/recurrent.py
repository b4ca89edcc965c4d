"""The parts that mix tokens through a state of fixed size."""

from dataclasses import KW_ONLY, dataclass, replace

from lorakeet.models.modules import Fused, Kind, Module, Scope, Section, Split, Unit
from lorakeet.models.parts.attention import Heads
from lorakeet.models.parts.norms import RMSNorm

MAX_CONV_WIDTH = 8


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
class GatedDeltaNet:
    """output(norm(delta_rule(silu(convolution(q, k, v)), b, a)) * silu(z)), where each letter is a projection.

    Each value head keeps a matrix [key_dim, value_dim]. For each token the rule lets it decay at a rate that follows
    from `a`, and then moves what it recalls for k towards v, by a share that follows from `b`.
    """

    name: str
    _: KW_ONLY
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # in tokens
    norm: RMSNorm  # of each value head's output

    @property
    def heads(self) -> Heads:
        """Value heads share key heads as query heads share KV heads in attention, and ranks divide them alike."""
        return Heads(query=self.value_heads, kv=self.key_heads, dim=self.key_dim)

    def qkv_and_z(self, scope: Scope) -> Fused:
        scope = scope.inside(self.name)
        qkv = scope.column_parallel("in_proj_qkv", *self._channels, bias=False)
        qkv = replace(qkv, row_names=("in_proj_q", "in_proj_k", "in_proj_v"))
        z = scope.column_parallel("in_proj_z", self._values, bias=False)
        return scope.fused("in_proj_qkvz", qkv, z)

    def b_and_a(self, scope: Scope) -> Fused:
        scope = scope.inside(self.name)
        b = scope.column_parallel("in_proj_b", Section(self.value_heads), bias=False)
        a = scope.column_parallel("in_proj_a", Section(self.value_heads), bias=False)
        return scope.fused("in_proj_ba", b, a)

    def convolution(self, scope: Scope) -> Module:
        channels = sum(section.size for section in self._channels)
        window = scope.inside(self.name).with_width(self.conv_width)
        return window.module("conv1d", Kind.CONVOLUTION, outputs=channels, split=Split.outputs(*self._channels))

    def decay_log(self, scope: Scope) -> Module:
        return self._one_for_each_value_head("A_log", scope)

    def step_bias(self, scope: Scope) -> Module:
        return self._one_for_each_value_head("dt_bias", scope)

    def norm_module(self, scope: Scope) -> Module:
        return self.norm.module(scope.inside(self.name).with_width(self.value_dim))

    def output(self, scope: Scope) -> Module:
        return scope.inside(self.name).row_parallel("out_proj", self._values, bias=False)

    def units(self, scope: Scope) -> list[Unit]:
        return [
            self.qkv_and_z(scope),
            self.b_and_a(scope),
            self.convolution(scope),
            self.decay_log(scope),
            self.step_bias(scope),
            self.norm_module(scope),
            self.output(scope),
        ]

    def _one_for_each_value_head(self, name: str, scope: Scope) -> Module:
        split = Split.outputs(Section(self.value_heads))
        return scope.inside(self.name).module(name, Kind.VECTOR, outputs=self.value_heads, split=split)

    @property
    def _values(self) -> Section:
        return Section(self.value_heads, self.value_dim)

    @property
    def _channels(self) -> tuple[Section, Section, Section]:
        """Those of q, k and v."""
        keys = Section(self.key_heads, self.key_dim)
        return keys, keys, self._values
