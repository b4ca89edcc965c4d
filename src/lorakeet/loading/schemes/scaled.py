"""compressed-tensors and FP8: a weight, plain or packed, with a scale for each block of it."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.schemes.scheme import Scheme, ShapeError, integer_code, unpack, words_for
from lorakeet.loading.tensors import Index, bytes_per_value
from lorakeet.models.modules import Module
from lorakeet.models.options import Options

FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "dense", "mixed-precision")
STRATEGIES = ("tensor", "channel", "group", "block")
PLAIN_CODES = {torch.int8: Code.INT8, torch.float8_e4m3fn: Code.FP8}

BlockShape = tuple[int, int]  # outputs and inputs that share a scale


class Scaled(Scheme):
    """The tensors' shapes give the bits and the blocks. A config only settles what they leave open."""

    markers: ClassVar = ("weight_scale", "weight_scale_inv")
    tensor_names: ClassVar = (*markers, "weight", "weight_packed", "weight_zero_point", "weight_g_idx", "weight_shape")

    def stated_bits(self) -> list[int]:
        return []

    def stated_blocks(self) -> list[BlockShape]:
        return []

    def join(self, tensors: Mapping[str, Tensor], module: Module) -> Quantized:
        scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"].float()
        if scales.dim() < 2:
            scales = scales.view(-1, 1)
        zeros = tensors.get("weight_zero_point")

        if "weight_packed" in tensors:
            bits = self._bits(tensors["weight_packed"], module)
            code = integer_code(bits)
            values = unpack(tensors["weight_packed"], bits, module.inputs)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = unpack(zeros.T, bits, module.outputs).T
        else:
            code = _plain_code(tensors["weight"], module)
            values = tensors["weight"].view(torch.int8)

        stated = self.stated_blocks()
        block_outputs = _block_length(module.outputs, scales.shape[0], [outputs for outputs, _ in stated])
        block_inputs = _block_length(module.inputs, scales.shape[1], [inputs for _, inputs in stated])
        block_of_row = torch.arange(module.outputs) // block_outputs
        if zeros is not None:
            zeros = zeros.float().reshape(scales.shape)[block_of_row]
        groups = tensors.get("weight_g_idx")
        if groups is None or (groups < 0).all():
            groups = torch.arange(module.inputs) // block_inputs
        return Quantized(code, values, scales[block_of_row], groups.long(), zeros)

    def quantized_bytes(self, tensors: Index, module: Module) -> float:
        scales = next(tensors[marker] for marker in self.markers if marker in tensors)
        group_count = max(1, math.prod(scales.shape[1:]))
        packed = tensors.get("weight_packed")
        fits_four_bits = packed is not None and math.prod(packed.shape[1:]) <= words_for(module.inputs, 4)
        code = Code.INT4 if fits_four_bits else Code.INT8
        return bytes_per_value(code, module.inputs / group_count, has_offsets="weight_zero_point" in tensors)

    def _bits(self, packed: Tensor, module: Module) -> int:
        for bits in (*self.stated_bits(), 4, 8):
            if words_for(module.inputs, bits) == packed.shape[1]:
                return bits
        raise ShapeError


class Fp8(Scaled):
    weight_block_size: BlockShape | None = None

    @property
    def quantizes_activations(self) -> bool:
        return True

    def stated_blocks(self) -> list[BlockShape]:
        return [self.weight_block_size] if self.weight_block_size else []


class WeightArguments(Options):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    group_size: int = 0
    block_structure: BlockShape | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_fp8 = self.type == "float" and self.num_bits == 8
        is_small_integer = self.type == "int" and self.num_bits <= 8
        if not (is_fp8 or is_small_integer):
            raise ValueError(
                f"compressed-tensors weights of type {self.type} with num_bits={self.num_bits} are not supported"
            )
        if self.strategy is not None and self.strategy not in STRATEGIES:
            raise ValueError(f"the compressed-tensors strategy {self.strategy!r} is not supported")
        return self


class Group(Options):
    format: str | None = None
    weights: WeightArguments | None = None
    input_activations: Any = None


class CompressedTensors(Scaled):
    format: str | None = None
    config_groups: Mapping[str, Group | list[str] | None] = {}  # A list holds the targets of a preset.
    transform_config: Any = None
    sparsity_config: Mapping[str, Any] = {}

    @property
    def quantizes_activations(self) -> bool:
        return any(group.input_activations for group in self._groups)

    def stated_bits(self) -> list[int]:
        return [weights.num_bits for weights in self._weights]

    def stated_blocks(self) -> list[BlockShape]:
        return [weights.block_structure or (1, weights.group_size) for weights in self._weights]

    @property
    def _groups(self) -> list[Group]:
        return [group for group in self.config_groups.values() if isinstance(group, Group)]

    @property
    def _weights(self) -> list[WeightArguments]:
        return [group.weights for group in self._groups if group.weights]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for layout in (self.format, *(group.format for group in self._groups)):
            if layout is not None and layout not in FORMATS:
                raise ValueError(f"the compressed-tensors format {layout!r} is not supported")
        if self.transform_config or self.sparsity_config.get("format", "dense") != "dense":
            raise ValueError("compressed-tensors with a transform_config or a sparse format is not supported")
        return self


def _plain_code(weight: Tensor, module: Module) -> Code:
    if weight.dtype not in PLAIN_CODES:
        raise ValueError(f"{module.name} has scales, but its weight is {weight.dtype}; save the model compressed")
    return PLAIN_CODES[weight.dtype]


def _block_length(length: int, blocks: int, stated_lengths: list[int]) -> int:
    """The last block may be short, so the config's lengths are tried before division."""
    for candidate in (*stated_lengths, length // blocks):
        if candidate > 0 and math.ceil(length / candidate) == blocks:
            return candidate
    raise ShapeError
