"""An input that each layer gets from the token itself, beside the residual stream."""

from dataclasses import KW_ONLY, dataclass

from lorakeet.kernels.interface import Activation
from lorakeet.models.modules import Kind, Module, Scope, Unit
from lorakeet.models.parts.norms import RMSNorm


@dataclass(frozen=True, kw_only=True)
class PerLayerInputs:
    """(table[token] * sqrt(width) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2), for each layer.

    The table and the projection have all the layers' values side by side.
    """

    width: int  # of one layer's input
    embedding: Module
    projection: Module
    norm: RMSNorm

    @property
    def embedding_scale(self) -> float:
        return float(self.width**0.5)

    def norm_module(self, scope: Scope) -> Module:
        return self.norm.module(scope.with_width(self.width))

    def units(self, scope: Scope) -> list[Unit]:
        return [self.embedding, self.projection, self.norm_module(scope)]


@dataclass(frozen=True)
class PerLayerGate:
    """projection(activation(gate(x)) * the layer's own input). It is so small that every rank has all of it."""

    layer: int
    width: int
    activation: Activation
    _: KW_ONLY
    gate_name: str
    projection_name: str
    name: str = ""  # Its modules stand directly in the layer.

    def gate(self, scope: Scope) -> Module:
        return scope.module(self.gate_name, Kind.LINEAR, outputs=self.width)

    def projection(self, scope: Scope) -> Module:
        return scope.with_width(self.width).module(self.projection_name, Kind.LINEAR, outputs=scope.width)

    def units(self, scope: Scope) -> list[Unit]:
        return [self.gate(scope), self.projection(scope)]
