"""Rounds a checkpoint's matrices as they are read, which is what --quantize asks for."""

from lorakeet.kernels.quantized import Code, quantize_int8
from lorakeet.loading.tensors import QUANTIZED, Index, Stored, bytes_per_value
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind

INT8_GROUP = 64  # values that share a scale


def round_matrices(index: Index, architecture: Architecture, scheme: str) -> None:
    for module in architecture.modules.values():
        name = module.weight_name
        is_matrix = module.kind is Kind.LINEAR or architecture.is_token_table(module)
        if is_matrix and name in index and index[name].quantized_bytes is None:
            index[name] = _as_int8(index[name])


def _as_int8(stored: Stored) -> Stored:
    value_bytes = bytes_per_value(Code.INT8, INT8_GROUP)
    return Stored(stored.shape, QUANTIZED, lambda: quantize_int8(stored.tensor(), INT8_GROUP), value_bytes)
