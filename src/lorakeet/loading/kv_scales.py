"""The scales that a checkpoint may hold for a KV cache in FP8."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.common.errors import StartupError
from lorakeet.loading.tensors import Index
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Scope
from lorakeet.models.parts import Attention


@dataclass(frozen=True)
class KVScales:
    stored: Index  # by the attention's path, followed by ".k" or ".v"

    @classmethod
    def take_from(cls, index: Index, architecture: Architecture) -> "KVScales":
        """Moves the scales out of `index`."""
        attentions = architecture.stack.attentions()
        if architecture.vision:  # A quantizer calibrates the tower too, which keeps no cache.
            attentions += architecture.vision.stack.attentions()
        stored: Index = {}
        for attention, scope in attentions:
            path = scope.inside(attention.name).path
            for name, halves in _spellings(attention, scope):
                if name in index:
                    scale = index.pop(name)
                    stored |= {f"{path}.{half}": scale for half in halves}
        return cls(stored)

    def read(self, path: str, kv_heads: int) -> Tensor:
        """[2, KV heads], for the keys and values of the attention at `path`. A scale that it lacks is 1."""
        scales = torch.ones(2, kv_heads)
        for row, half in zip(scales, "kv", strict=True):
            stored = self.stored.get(f"{path}.{half}")
            if stored is None:
                continue
            given = stored.tensor().flatten().float()
            is_positive = (given.isfinite() & (given > 0)).all()
            if len(given) not in (1, len(row)) or not is_positive:
                raise StartupError(f"{path}.{half}_scale must be positive: one value, or one for each KV head")
            row.copy_(given)
        return scales


def _spellings(attention: Attention, scope: Scope) -> Iterator[tuple[str, str]]:
    """Each name that quantizers give a scale, and whether it is for "k", "v" or both."""
    path = scope.inside(attention.name).path
    _, keys, values = (f"{path}.{name}" for name in attention.qkv_names)
    for owner in (path, f"{path}.attn", keys, values, f"{path}.{attention.fused_name}"):
        for halves in ("kv", "k", "v"):
            yield f"{owner}.{halves}_scale", halves
    yield f"{keys}.output_scale", "k"
    yield f"{values}.output_scale", "v"
