"""What every quantization scheme provides, and the unpacking of integers that several share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.tensors import Index
from lorakeet.models.modules import Module
from lorakeet.models.options import Options

WORD_BITS = 32


class ShapeError(Exception):
    """A module's tensors do not fit each other or the config."""


class Scheme(Options, ABC):
    """A checkpoint's quantization_config. Tensors are named by what follows their module's name."""

    markers: ClassVar[tuple[str, ...]]  # A module that has any of these tensors is quantized.
    tensor_names: ClassVar[tuple[str, ...]]  # all that such a module may have
    adds_biases: ClassVar[bool] = False  # whether its tools save a bias even for a module that has none
    compact_bytes: ClassVar[float | None] = None  # as in Stored

    @property
    def quantizes_activations(self) -> bool:
        return False

    def is_nf4(self, tensors: Index) -> bool:
        return False

    @abstractmethod
    def join(self, tensors: Mapping[str, Tensor], module: Module) -> Quantized:
        """Raises KeyError for a tensor that is missing."""

    @abstractmethod
    def quantized_bytes(self, tensors: Index, module: Module) -> float:
        """What each of the module's values will take in memory. It reads no tensor, and leaves errors to `join`."""


def integer_code(bits: int) -> Code:
    return Code.INT4 if bits <= 4 else Code.INT8


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, count] signed int8, from the stream of bits in each row of int32 words."""
    if words.dtype != torch.int32 or words.shape[1] != words_for(count, bits):
        raise ShapeError
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        shifted = (data[:, :, None] >> shifts).flatten(1)[:, :count]
    else:  # A value may straddle two bytes.
        first_bits = torch.arange(count) * bits
        first_bytes = first_bits // 8
        next_bytes = (first_bytes + 1).clamp(max=data.shape[1] - 1)
        pairs = data[:, first_bytes].short() | data[:, next_bytes].short() << 8
        shifted = (pairs >> (first_bits % 8).short()).to(torch.uint8)
    unsigned = shifted & (2**bits - 1)
    signed: Tensor = unsigned - 2 ** (bits - 1)
    return signed.view(torch.int8)
