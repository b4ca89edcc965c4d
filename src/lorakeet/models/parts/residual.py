"""How parts make layers, and layers a stack."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from lorakeet.models.modules import Kind, Module, Scope, Unit
from lorakeet.models.parts.attention import Attention
from lorakeet.models.parts.experts import Experts
from lorakeet.models.parts.mlp import MLP, GatedMLP
from lorakeet.models.parts.norms import Norm
from lorakeet.models.parts.per_layer import PerLayerGate
from lorakeet.models.parts.recurrent import GatedDeltaNet, ShortConv

Branch = Attention | ShortConv | GatedDeltaNet | GatedMLP | MLP | Experts | PerLayerGate


@dataclass(frozen=True)
class Residual:
    """x + scale * post_norm(branch(norm(x)))"""

    norm: Norm | None
    branch: Branch
    post_norm: Norm | None = None
    _: KW_ONLY
    scale: float = 1
    sum_scale_name: str | None = None  # of a stored number that multiplies the whole sum

    def sum_scale(self, scope: Scope) -> Module | None:
        if self.sum_scale_name is None:
            return None
        return replace(scope.module(self.sum_scale_name, Kind.VECTOR, outputs=1), adaptable=False)

    def units(self, scope: Scope) -> list[Unit]:
        units: list[Unit] = []
        if self.norm:
            units.append(self.norm.module(scope))
        units += self.branch.units(scope)
        if self.post_norm:
            units.append(self.post_norm.module(scope))
        sum_scale = self.sum_scale(scope)
        if sum_scale:
            units.append(sum_scale)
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

    def attentions(self, first_layer: int = 0) -> list[tuple[Attention, Scope]]:
        return [
            (residual.branch, self.scope_of(index))
            for index in range(first_layer, len(self.layers))
            for residual in self.layers[index]
            if isinstance(residual.branch, Attention)
        ]

    def mixtures(self) -> list[tuple[Experts, Scope]]:
        return [
            (residual.branch, self.scope_of(index))
            for index, layer in enumerate(self.layers)
            for residual in layer
            if isinstance(residual.branch, Experts)
        ]

    def cache_name(self, attention: Attention, scope: Scope) -> str:
        """The path of the attention whose keys and values this one reads, which is usually its own."""
        if attention.kv_source is not None:
            scope = self.scope_of(attention.kv_source)
        return scope.inside(attention.name).path

    def borrowed_kv(self, first_layer: int) -> dict[str, tuple[Attention, Scope]]:
        """The caches of earlier layers that are read from `first_layer` on, each with the first attention that does."""
        readers: dict[str, tuple[Attention, Scope]] = {}
        for attention, scope in self.attentions(first_layer):
            if attention.kv_source is not None and attention.kv_source < first_layer:
                readers.setdefault(self.cache_name(attention, scope), (attention, scope))
        return readers
