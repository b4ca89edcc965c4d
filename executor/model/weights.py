"""Hands layers their weights, cut for this rank and packed for the back end."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.common.errors import StartupError
from lorakeet.executor.model.parallel import Parallel
from lorakeet.kernels.interface import FP8_CACHE, Convolution, Kernels, Norm, Slices, Unpacked, Weight
from lorakeet.kernels.mixture import Stack
from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.models import parts
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind, Module, Unit, members
from lorakeet.models.sharding import Shard

Matrix = Tensor | Quantized


class Product(NamedTuple):
    """The arguments of one call of `Kernels.linear`."""

    weight: Weight
    slices: Slices


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    kernels: Kernels
    parallel: Parallel
    _: KW_ONLY
    fp8_cache: bool = False
    draft_tokens: int = 0
    on_module: Callable[[], object] = lambda: None  # It is called before each module is read.

    @property
    def shard(self) -> Shard:
        return self.parallel.shard

    @property
    def architecture(self) -> Architecture:
        return self.shard.architecture

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8_CACHE if self.fp8_cache else self.kernels.dtype

    def directory_index(self, module: Module) -> int:
        return self.architecture.directory_index[module.name]

    def linear(self, unit: Unit) -> list[Product]:
        """A fused layer's modules are stacked into one product, but for neighbours that are stored differently."""
        runs: list[dict[Module, Matrix]] = []
        for module in members(unit):
            matrix = self._own_share(module)
            if runs and _are_alike(matrix, next(iter(runs[-1].values()))):
                runs[-1][module] = matrix
            else:
                runs.append({module: matrix})
        return [self._product(list(run), list(run.values())) for run in runs]

    def stack(self, module: Module) -> Stack:
        """This rank's share of its own experts."""
        experts = (Unpacked(self._own_share(one), self._own_bias(one)) for one in self.shard.stored_modules(module))
        try:
            return self.kernels.pack_stack(experts, self.directory_index(module))
        except ValueError as error:
            raise StartupError(
                f"the {self.kernels.name} kernels cannot hold {module.name} together: {error}"
            ) from error

    def token_table(self, module: Module) -> Weight:
        """This rank's rows of an embedding or of the head."""
        matrix = self._matrix(module)
        ids = self.shard.token_ids(len(matrix))
        matrix = matrix[ids.start : ids.stop, :]
        if module.kind is not Kind.EMBEDDING:
            return self.kernels.pack(matrix)
        if isinstance(matrix, Quantized) and _is_shuffled(matrix):
            matrix = matrix.widen()  # Its rows are looked up, which needs their columns in order.
        return self.kernels.pack_table(matrix)

    def norm(self, module: Module, eps: float) -> Norm:
        weight = self.vector(module) + module.offset
        return Norm(weight, self._float_bias(module), eps, self.directory_index(module))

    def vector(self, module: Module) -> Tensor:
        """This rank's share of a weight with one axis, as float32."""
        return self.float_weight(module)[self.shard.cut(module).outputs].clone()

    def convolution(self, module: Module) -> Convolution:
        channels = self.shard.cut(module).outputs
        weight = self.float_weight(module)[channels, 0].T.contiguous()
        bias = self._float_bias(module)
        if bias is not None:
            bias = bias[channels]
        return Convolution(weight, bias, self.directory_index(module))

    def kv_scales(self, attention: parts.Attention, cache_name: str) -> Tensor | None:
        if not self.fp8_cache:
            return None
        scales = self.checkpoint.kv_scales.read(cache_name, attention.heads.kv)
        return scales[:, self.shard.units_of(attention.heads.kv)].to(self.kernels.device).contiguous()

    def float_weight(self, module: Module) -> Tensor:
        """A whole weight, as a float32 copy on the device."""
        self.on_module()
        return self.checkpoint.weight(module).to(self.kernels.device, torch.float32, copy=True)

    def _float_bias(self, module: Module) -> Tensor | None:
        if not module.has_bias:
            return None
        return self.checkpoint.bias(module).to(self.kernels.device, torch.float32, copy=True)

    def _matrix(self, module: Module) -> Matrix:
        self.on_module()
        return self.checkpoint.matrix(module)

    def _own_share(self, module: Module) -> Matrix:
        cut = self.shard.cut(module)
        return self._matrix(module)[cut.outputs, cut.inputs]

    def _own_bias(self, module: Module) -> Tensor | None:
        if not module.has_bias or not self.shard.adds_bias(module):
            return None
        return self.checkpoint.bias(module)[self.shard.cut(module).outputs]

    def _product(self, modules: Sequence[Module], matrices: Sequence[Matrix]) -> Product:
        biases = [bias for bias in map(self._own_bias, modules) if bias is not None]
        pack = self.kernels.pack_exactly if modules[0].exact else self.kernels.pack
        weight = pack(_stack(matrices), torch.cat(biases) if biases else None)
        widths = tuple(len(matrix) for matrix in matrices)
        return Product(weight, Slices(self.directory_index(modules[0]), widths))


def _is_shuffled(matrix: Quantized) -> bool:
    return not matrix.groups.equal(matrix.groups.sort().values)


def _are_alike(one: Matrix, other: Matrix) -> bool:
    return one.is_like(other) if isinstance(one, Quantized) else isinstance(other, Tensor)


def _stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with all their rows. They must be alike."""
    if len(matrices) == 1:
        return matrices[0]
    quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if quantized:
        return Quantized.stack(quantized)
    return torch.cat([matrix for matrix in matrices if isinstance(matrix, Tensor)])
