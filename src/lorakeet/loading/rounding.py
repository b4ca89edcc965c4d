"""Rounds a checkpoint's matrices as they are read, which is what --quantize asks for."""

import logging

from lorakeet.common.config import NF4_ROUNDINGS
from lorakeet.kernels.quantized import Code, Quantized, quantize_int8
from lorakeet.loading import nf4
from lorakeet.loading.schemes.bitsandbytes import bytes_per_blocked_value
from lorakeet.loading.tensors import QUANTIZED, Index, Stored, bytes_per_value
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind, Module

log = logging.getLogger(__name__)

INT8_GROUP = 64  # values that share a scale


def round_matrices(index: Index, architecture: Architecture, scheme: str) -> None:
    if scheme in NF4_ROUNDINGS:
        _round_to_nf4(index, architecture, scheme)
    else:
        _round_to_int8(index, architecture)


def rounding_under_adapters(scheme: str) -> str:
    """The rounding of the base from which an adapter's differences and DoRA's norms are taken.

    NF4 is the base that an adapter was trained on. int8 only stands in for the stored one, and it rounds the token
    tables too, so an adapter's unchanged copies of them would become differences as large as they are.
    """
    return scheme if scheme in NF4_ROUNDINGS else ""


def _round_to_int8(index: Index, architecture: Architecture) -> None:
    for module in architecture.stored_modules:
        name = module.weight_name
        is_matrix = _is_rounded_linear(module) or architecture.is_token_table(module)
        if is_matrix and name in index and index[name].quantized_bytes is None:
            index[name] = _as_int8(index[name])


def _round_to_nf4(index: Index, architecture: Architecture, scheme: str) -> None:
    """As transformers does, it rounds every linear layer but the head, and leaves an NF4 checkpoint as it is."""
    names = [
        module.weight_name
        for module in architecture.stored_modules
        if _is_rounded_linear(module) and not architecture.is_token_table(module) and module.weight_name in index
    ]
    quantized = [name for name in names if index[name].dtype == QUANTIZED]
    for name in quantized:
        if not index[name].is_nf4:
            raise ValueError(f"--quantize {scheme} needs 16-bit or float32 weights, but {name} is already quantized")
    if quantized:
        log.info("The checkpoint is already in NF4, so --quantize %s leaves it as it is.", scheme)
        return
    for name in names:
        index[name] = _as_nf4(index[name], double_quantization=scheme == "nf4-double")


def _is_rounded_linear(module: Module) -> bool:
    return module.kind is Kind.LINEAR and not module.exact


def _as_int8(stored: Stored) -> Stored:
    value_bytes = bytes_per_value(Code.INT8, INT8_GROUP)
    return Stored(stored.shape, QUANTIZED, lambda: quantize_int8(stored.tensor(), INT8_GROUP), value_bytes)


def _as_nf4(stored: Stored, double_quantization: bool) -> Stored:
    def read() -> Quantized:
        return nf4.round_to_nf4(stored.tensor(), double_quantization)

    _, inputs = stored.shape
    return Stored(stored.shape, QUANTIZED, read, bytes_per_blocked_value(inputs, nf4.BLOCK), is_nf4=True)
