"""Hands layers their weights, cut for this rank and packed for the back end."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lorakeet.executor.model.parallel import Parallel
from lorakeet.kernels.interface import FP8_CACHE, Convolution, Kernels, Norm, Slices, Weight
from lorakeet.kernels.quantized import Quantized, quantize_int8
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import Module


class Weights:
    def __init__(
        self,
        kernels: Kernels,
        parallel: Parallel,
        *,
        quantize: bool = False,
        fp8_cache: bool = False,
        draft_tokens: int = 0,
        on_module: Callable[[], object] = lambda: None,
    ) -> None:
        self.spec, self._shard = parallel.shard.spec, parallel.shard
        self.draft_tokens = draft_tokens
        self.kernels = kernels
        self.parallel = parallel
        self.kv_dtype = FP8_CACHE if fp8_cache else kernels.dtype
        self.checkpoint = Checkpoint(self.spec)
        self._quantize, self._on_module = quantize, on_module

    def linear(self, name: str) -> list[tuple[Weight, Slices]]:
        """A fused layer's parts are stacked into one product, unless they are quantized in different ways."""
        parts = self.spec.parts_of(name)
        matrices = [self._matrix(part)[self._shard.cut(part)] for part in parts]
        quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
        if len(parts) > 1 and not quantized:
            return [self._pack(torch.cat([m for m in matrices if isinstance(m, Tensor)]), parts, matrices)]
        if len(parts) > 1 and all(map(quantized[0].is_like, matrices)):
            return [self._pack(Quantized.stack(quantized), parts, matrices)]
        return [self._pack(matrix, [part], [matrix]) for part, matrix in zip(parts, matrices, strict=True)]

    def table(self, name: str) -> Weight:
        matrix = self._matrix(self.spec.modules[name])[self._shard.vocabulary, :]
        if isinstance(matrix, Quantized) and not matrix.groups.equal(matrix.groups.sort().values):
            matrix = matrix.widen()  # Its rows are looked up, which needs their columns in order.
        return self.kernels.pack(matrix)

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.floats(f"{name}.weight"), self._float_bias(name), eps, self.spec.modules[name].part)

    def taps(self, name: str) -> Convolution:
        module, bias = self.spec.modules[name], self._float_bias(name)
        channels, _ = self._shard.cut(module)
        weight = self.floats(f"{name}.weight")[channels, 0].T.contiguous()
        return Convolution(weight, None if bias is None else bias[channels], module.part)

    def kv_scales(self, attention: str) -> Tensor | None:
        if self.kv_dtype != FP8_CACHE:
            return None
        return self.checkpoint.kv_scales(attention)[:, self._shard.kv_heads].to(self.kernels.device).contiguous()

    def floats(self, name: str) -> Tensor:
        if name.endswith(".weight"):
            self._on_module()
        return self.checkpoint.tensor(name).to(self.kernels.device, torch.float32, copy=True)

    def _float_bias(self, name: str) -> Tensor | None:
        return self.floats(f"{name}.bias") if self.spec.modules[name].has_bias else None

    def _matrix(self, module: Module) -> Tensor | Quantized:
        self._on_module()
        matrix = self.checkpoint.matrix(f"{module.name}.weight")
        return quantize_int8(matrix) if self._quantize and isinstance(matrix, Tensor) else matrix

    def _pack(
        self, matrix: Tensor | Quantized, parts: Sequence[Module], pieces: Sequence[Tensor | Quantized]
    ) -> tuple[Weight, Slices]:
        biases = [
            self.checkpoint.tensor(f"{part.name}.bias")[self._shard.cut(part)[0]]
            for part in parts
            if part.has_bias and self._shard.adds_bias(part)
        ]
        weight = self.kernels.pack(matrix, torch.cat(biases) if biases else None)
        return weight, Slices(parts[0].part, tuple(map(len, pieces)))
