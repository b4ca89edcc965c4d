"""Hands layers their weights, cut for this rank and packed for the back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from lorakeet.checkpoint import Checkpoint
from lorakeet.executor.parallel import Parallel
from lorakeet.kernels.interface import Kernels, Slices, Weight
from lorakeet.spec import ModelSpec


class Weights:
    def __init__(self, spec: ModelSpec, kernels: Kernels, parallel: Parallel, on_module: Callable[[], object]) -> None:
        self.spec = spec
        self.kernels = kernels
        self.parallel = parallel
        self._checkpoint = Checkpoint(spec)
        self._on_module = on_module

    def linear(self, name: str) -> tuple[Weight, Slices]:
        """A fused layer's name gives its parts, stacked."""
        parts = self.spec.parts_of(name)
        matrices, biases = [], []
        for part in parts:
            outputs, inputs = part.shard(self.parallel.rank, self.parallel.size)
            matrices.append(self._read(f"{part.name}.weight")[outputs, inputs])
            if part.has_bias:
                biases.append(self._checkpoint.tensor(f"{part.name}.bias")[outputs])
        matrix = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        slices = Slices(parts[0].part, tuple(len(matrix) for matrix in matrices))
        return self.kernels.pack(matrix, torch.cat(biases) if biases else None), slices

    def table(self, name: str) -> Weight:
        return self.kernels.pack(self._read(f"{name}.weight"))

    def norm(self, name: str) -> Tensor:
        return self._read(f"{name}.weight").to(self.kernels.device, torch.float32, copy=True)

    def _read(self, name: str) -> Tensor:
        self._on_module()
        return self._checkpoint.tensor(name)
