"""An image encoder: a tower of layers over a tile's patches, and a projector into the decoder's width."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet.models.modules import Kind, Module, Scope, Unit
from lorakeet.models.parts import MLP, Layer, LayerNorm, Stack
from lorakeet.models.tiling import Tiling

COLOURS = 3


@dataclass(frozen=True, kw_only=True)
class Vision:
    """Every rank of the first stage has all of it, and the ranks share the tiles out."""

    tiling: Tiling

    tower_path: str
    width: int
    patch_embedding_name: str
    position_embedding_name: str
    positions: int  # They form a square, which is resized to each tile's grid.
    layers_name: str
    layers: Sequence[Layer]
    final_norm: LayerNorm
    unused_names: Sequence[str]  # of modules in the tower that a checkpoint has, and no output depends on

    projector_path: str
    projector_norm: LayerNorm | None
    projector: MLP

    @property
    def tower_scope(self) -> Scope:
        return Scope(self.tower_path, self.width, sharded=False)

    @property
    def projector_scope(self) -> Scope:
        """The projector reads a square of neighbouring patches as one token."""
        return Scope(self.projector_path, self.width * self.tiling.downsample_factor**2, sharded=False)

    @property
    def stack(self) -> Stack:
        return Stack(self.tower_scope.inside(self.layers_name), self.layers)

    @property
    def patch_embedding(self) -> Module:
        patch = self.tower_scope.with_width(COLOURS * self.tiling.encoder_patch_size**2)
        return patch.module(self.patch_embedding_name, Kind.LINEAR, outputs=self.width, bias=True)

    @property
    def position_embedding(self) -> Module:
        table = self.tower_scope.with_width(self.positions)
        return table.module(self.position_embedding_name, Kind.EMBEDDING, outputs=self.width)

    def units(self) -> list[Unit]:
        units = [self.patch_embedding, self.position_embedding, *self.stack.units()]
        units.append(self.final_norm.module(self.tower_scope))
        if self.projector_norm:
            units.append(self.projector_norm.module(self.projector_scope))
        return units + self.projector.units(self.projector_scope)
