"""AWQ: 4-bit integers packed along the outputs, with a scale and a zero point for each group of inputs."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import AliasChoices, Field, model_validator
from torch import Tensor

from lorakeet.kernels.quantized import LOW_NIBBLE, NIBBLE_BITS, Code, Quantized
from lorakeet.kernels.sizes import ceil_div
from lorakeet.loading.schemes.scheme import Scheme, ShapeError
from lorakeet.loading.tensors import Index, bytes_per_value
from lorakeet.models.modules import Module

WORD_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the outputs that a word holds, from its lowest bits up
MIDDLE = 8  # INT4 is signed, so values and zero points are both lowered by this.


class Awq(Scheme):
    markers: ClassVar = ("qweight",)
    tensor_names: ClassVar = ("qweight", "qzeros", "scales")

    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True  # If not, every zero point is the middle value, and none is kept.
    version: str = Field("gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format"))
    backend: str = "auto"
    rotation: Any = None
    adapter: Any = None

    def join(self, tensors: Mapping[str, Tensor], module: Module) -> Quantized:
        group_size = self._group_size(module)
        scales = tensors["scales"].T.float()
        zeros = _unpack_outputs(tensors["qzeros"]).float()
        if scales.shape != zeros.shape or scales.shape[1] != ceil_div(module.inputs, group_size):
            raise ShapeError
        return Quantized(
            code=Code.INT4,
            values=_unpack_outputs(tensors["qweight"]),
            scales=scales,
            groups=torch.arange(module.inputs) // group_size,
            zeros=zeros,
        )

    def quantized_bytes(self, tensors: Index, module: Module) -> float:
        return bytes_per_value(Code.INT4, self._group_size(module), has_offsets=self.zero_point)

    def _group_size(self, module: Module) -> int:
        return self.group_size if self.group_size > 0 else module.inputs

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.version.lower() != "gemm":
            raise ValueError(f"AWQ's version {self.version!r} is not supported; supported: gemm")
        if self.backend == "llm-awq":  # It has a packing of its own, whatever the version says.
            raise ValueError("AWQ's backend 'llm-awq' is not supported; supported: the version gemm of other back ends")
        if self.bits != NIBBLE_BITS:
            raise ValueError(f"AWQ with bits={self.bits} is not supported; supported: {NIBBLE_BITS}")
        for option, value in (("rotation", self.rotation), ("adapter", self.adapter)):
            if value:
                raise ValueError(f"AWQ's option {option} is not supported")
        return self


def _unpack_outputs(words: Tensor) -> Tensor:
    """[outputs, count] signed int8, from [count, outputs / 8] words."""
    if words.dtype != torch.int32 or words.dim() != 2:
        raise ShapeError
    by_output = words.T.contiguous()  # Transposing words is far quicker than transposing their values.
    word_count, count = by_output.shape
    values = torch.empty(word_count, len(WORD_ORDER), count, dtype=torch.int8)
    for place, output in enumerate(WORD_ORDER):
        values[:, output] = (by_output >> (place * NIBBLE_BITS)) & LOW_NIBBLE
    values -= MIDDLE
    return values.flatten(0, 1)
