"""MXFP4: blocks of 32 four-bit floats, which share a power of two. gpt-oss keeps its experts so."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from lorakeet.kernels.quantized import LOW_NIBBLE, NIBBLE_BITS, Code, Quantized
from lorakeet.loading.schemes.scheme import Scheme, ShapeError
from lorakeet.loading.tensors import Index, bytes_per_value
from lorakeet.models.modules import Module

BLOCK = 32
# Twice the format's numbers, so that all are whole and the integer products need not round them.
DOUBLED_NUMBERS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
EXPONENT_BIAS = 128  # The format's is 127, and the numbers are doubled.
NAN_EXPONENT = 255


class Mxfp4(Scheme):
    markers: ClassVar = ("weight_blocks", "weight_scales")
    tensor_names: ClassVar = markers
    compact_bytes: ClassVar = 0.5 + torch.bfloat16.itemsize / BLOCK

    def join(self, tensors: Mapping[str, Tensor], module: Module) -> Quantized:
        blocks = tensors["weight_blocks"]
        exponents = tensors["weight_scales"]
        if blocks.dtype != torch.uint8 or exponents.dtype != torch.uint8:
            raise ValueError(f"the MXFP4 blocks and scales of {module.name} must be uint8")
        if exponents.dim() != 2 or blocks.shape != (*exponents.shape, BLOCK // 2):
            raise ShapeError
        places = torch.stack([blocks & LOW_NIBBLE, blocks >> NIBBLE_BITS], dim=-1).flatten(1)
        scales = torch.exp2(exponents.float() - EXPONENT_BIAS).masked_fill_(exponents == NAN_EXPONENT, torch.nan)
        return Quantized(
            Code.TABLE4,
            values=places.view(torch.int8),
            scales=scales,
            groups=torch.arange(places.shape[1]) // BLOCK,
            table=torch.tensor(DOUBLED_NUMBERS, dtype=torch.float32),
        )

    def quantized_bytes(self, tensors: Index, module: Module) -> float:
        return bytes_per_value(Code.TABLE4, BLOCK)
