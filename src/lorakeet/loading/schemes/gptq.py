"""GPTQ: integers packed along the inputs, with a scale and a zero point for each group of them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import AliasChoices, Field, model_validator
from torch import Tensor

from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.schemes.scheme import WORD_BITS, Scheme, integer_code, unpack
from lorakeet.loading.tensors import Index, bytes_per_value
from lorakeet.models.modules import Module

EXCLUDES = "-:"  # A rule of `dynamic` that begins so only leaves modules unquantized.


class Gptq(Scheme):
    markers: ClassVar = ("qweight",)
    tensor_names: ClassVar = ("qweight", "qzeros", "scales", "g_idx")
    adds_biases: ClassVar = True

    bits: int
    group_size: int = -1
    sym: bool = True  # If so, every zero point is the middle value, and none is kept.
    layout: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    dynamic: Mapping[str, Any] = {}
    rotation: Any = None
    adapter: Any = None

    def join(self, tensors: Mapping[str, Tensor], module: Module) -> Quantized:
        return Quantized(
            code=integer_code(self.bits),
            values=unpack(tensors["qweight"].T, self.bits, module.inputs),
            scales=tensors["scales"].T.float(),
            groups=self._groups(tensors, module),
            zeros=self._zero_points(tensors["qzeros"], module).T.float(),
        )

    def quantized_bytes(self, tensors: Index, module: Module) -> float:
        return bytes_per_value(integer_code(self.bits), self._group_size(module), has_offsets=not self.sym)

    def _group_size(self, module: Module) -> int:
        return self.group_size if self.group_size > 0 else module.inputs

    def _groups(self, tensors: Mapping[str, Tensor], module: Module) -> Tensor:
        if "g_idx" in tensors:
            return tensors["g_idx"].long()
        return torch.arange(module.inputs) // self._group_size(module)

    def _zero_points(self, packed: Tensor, module: Module) -> Tensor:
        """The first version of the format stores one less than each. GPTQModel takes it off in one of two ways."""
        if self.layout == "gptq_v2":
            return unpack(packed, self.bits, module.outputs)
        if WORD_BITS % self.bits == 0:  # It lowers a whole word at a time, so a 0 borrows from its neighbour.
            one_in_each_field = sum(1 << shift for shift in range(0, WORD_BITS, self.bits))
            return unpack(packed + one_in_each_field, self.bits, module.outputs)
        # Fields straddle words, so it lowers each by itself, and a 0 wraps around.
        lowered = unpack(packed, self.bits, module.outputs)
        half = 2 ** (self.bits - 1)
        wrapped: Tensor = (lowered + 1 + half) % (2 * half) - half
        return wrapped

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bits not in (2, 3, 4, 8) or self.layout not in ("gptq", "gptq_v2") or self.is_marlin_format:
            raise ValueError(f"GPTQ with bits={self.bits} in the format {self.layout!r} is not supported")
        overrides = [rule for rule in self.dynamic if not rule.startswith(EXCLUDES)]
        for option, value in (("dynamic", overrides), ("rotation", self.rotation), ("adapter", self.adapter)):
            if value:
                raise ValueError(f"GPTQ's option {option} is not supported")
        return self
