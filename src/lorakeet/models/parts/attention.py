"""Softmax attention over a cache of keys and values."""

from dataclasses import KW_ONLY, dataclass, replace

from lorakeet.models.modules import Axis, Kind, Module, Scope, Section, Split, Unit
from lorakeet.models.parts.norms import RMSNorm
from lorakeet.models.rope import Rope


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
class QueryScale:
    """Multiplies a query by 1 + beta * ln(1 + floor(position / period))."""

    beta: float
    period: int


@dataclass(frozen=True)
class Attention:
    name: str
    heads: Heads
    _: KW_ONLY
    rope: Rope | None
    causal: bool = True
    window: int | None = None
    scale: float | None = None  # of q·k, in place of 1 / sqrt(heads.dim)
    query_scale: QueryScale | None = None
    softcap: float | None = None
    sinks_name: str | None = None  # of each head's one more logit in the softmax, which has no value
    qkv_bias: bool = False
    output_bias: bool = False

    q_norm: RMSNorm | None = None  # of each head, before RoPE
    k_norm: RMSNorm | None = None
    norms_span_heads: bool = False  # If so, those two normalise all of a token's heads as one vector.
    v_norm_eps: float | None = None  # If set, each head of v is normalised, with no weight.

    gated: bool = False  # Each head of q is followed by a gate, whose sigmoid multiplies that head's output.
    values_are_keys: bool = False  # There is no module for v, which is k as it was before its norm.
    kv_source: int | None = None  # An earlier layer whose keys and values it reads, having none of its own.

    qkv_names: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    fused_name: str = "qkv_proj"
    stored_fused: bool = False  # The checkpoint has one module for q, k and v, under the fused name.
    output_name: str = "o_proj"

    @property
    def softmax_scale(self) -> float:
        if self.scale is None:
            return float(self.heads.dim**-0.5)
        return self.scale

    def qkv(self, scope: Scope) -> Unit:
        """The product that gives q, and whichever of k and v the layer computes."""
        scope = scope.inside(self.name)
        if self.stored_fused:
            sections = (self._query_heads, self._kv_heads, self._kv_heads)
            whole = scope.column_parallel(self.fused_name, *sections, bias=self.qkv_bias)
            return replace(whole, row_names=self.qkv_names)

        _, k_name, v_name = self.qkv_names
        q = self._q(scope)
        if self.kv_source is not None:
            return q
        k = scope.column_parallel(k_name, self._kv_heads, bias=self.qkv_bias)
        k = replace(k, rotary_head_dim=self.heads.dim)
        if self.values_are_keys:
            return scope.fused(self.fused_name, q, k)
        v = scope.column_parallel(v_name, self._kv_heads, bias=self.qkv_bias)
        return scope.fused(self.fused_name, q, k, v)

    def output(self, scope: Scope) -> Module:
        return scope.inside(self.name).row_parallel(self.output_name, self._query_heads, bias=self.output_bias)

    def q_norm_module(self, scope: Scope) -> Module | None:
        return self._norm_module(self.q_norm, self._query_heads, scope)

    def k_norm_module(self, scope: Scope) -> Module | None:
        if self.kv_source is not None:
            return None
        return self._norm_module(self.k_norm, self._kv_heads, scope)

    def sinks(self, scope: Scope) -> Module | None:
        if self.sinks_name is None:
            return None
        split = Split.outputs(Section(self.heads.query))
        sinks = scope.inside(self.name).module(self.sinks_name, Kind.VECTOR, outputs=self.heads.query, split=split)
        return replace(sinks, adaptable=False)

    def units(self, scope: Scope) -> list[Unit]:
        optional = (self.q_norm_module(scope), self.k_norm_module(scope), self.sinks(scope))
        return [self.qkv(scope), self.output(scope), *filter(None, optional)]

    def unused_paths(self, scope: Scope) -> list[str]:
        """A layer that reads another's keys and values may still have been saved with modules for its own."""
        if self.kv_source is None:
            return []
        _, *names = self.qkv_names
        if self.k_norm:
            names.append(self.k_norm.name)
        return [scope.inside(self.name).inside(name).path for name in names]

    def _q(self, scope: Scope) -> Module:
        q_name, _, _ = self.qkv_names
        if not self.gated:
            q = scope.column_parallel(q_name, self._query_heads, bias=self.qkv_bias)
            return replace(q, rotary_head_dim=self.heads.dim)
        with_gates = Section(self.heads.query, 2 * self.heads.dim)
        split = Split(Axis.OUTPUTS, (with_gates,), gates_first=True)
        return scope.module(q_name, Kind.LINEAR, outputs=with_gates.size, bias=self.qkv_bias, split=split)

    def _norm_module(self, norm: RMSNorm | None, heads: Section, scope: Scope) -> Module | None:
        if norm is None:
            return None
        scope = scope.inside(self.name)
        if not self.norms_span_heads:
            return norm.module(scope.with_width(heads.width))
        return replace(norm.module(scope.with_width(heads.size)), split=Split.outputs(heads))

    @property
    def _query_heads(self) -> Section:
        return Section(self.heads.query, self.heads.dim)

    @property
    def _kv_heads(self) -> Section:
        return Section(self.heads.kv, self.heads.dim)
