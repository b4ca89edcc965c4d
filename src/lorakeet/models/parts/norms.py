"""The norms."""

from dataclasses import dataclass, replace

from lorakeet.models.modules import Kind, Module, Scope


@dataclass(frozen=True)
class RMSNorm:
    name: str
    eps: float
    offset: float = 0  # It multiplies by the stored weight plus this.

    def module(self, scope: Scope) -> Module:
        return replace(scope.module(self.name, Kind.NORM, outputs=scope.width), offset=self.offset)


@dataclass(frozen=True)
class LayerNorm:
    name: str
    eps: float

    def module(self, scope: Scope) -> Module:
        return scope.module(self.name, Kind.NORM, outputs=scope.width, bias=True)


Norm = RMSNorm | LayerNorm
