"""Quantization schemes. Each keeps a matrix in several tensors, which are joined here into one entry of the index.

The tensors say which modules are quantized, so a checkpoint's list of those left out is honoured by itself.
"""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.schemes.awq import Awq
from lorakeet.loading.schemes.bitsandbytes import BitsAndBytes
from lorakeet.loading.schemes.gptq import Gptq
from lorakeet.loading.schemes.mxfp4 import Mxfp4
from lorakeet.loading.schemes.scaled import CompressedTensors, Fp8, Scaled
from lorakeet.loading.schemes.scheme import Scheme, ShapeError
from lorakeet.loading.tensors import QUANTIZED, Index, Stored
from lorakeet.models.modules import Module

log = logging.getLogger(__name__)

SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "fp8": Fp8,
    "fbgemm-fp8": Fp8,
    "mxfp4": Mxfp4,
}
ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "activation_scale")
FP8_NAN = 0x7F  # without its sign


def join_quantized(index: Index, config: Mapping[str, Any], modules: Iterable[Module]) -> None:
    """Replaces the tensors of each quantized module in `index` by one weight."""
    scheme = _read_scheme(config)
    if scheme.quantizes_activations:
        log.info("The checkpoint's activation quantization is left out: only its weights are quantized.")
    for module in modules:
        if not any(f"{module.name}.{marker}" in index for marker in scheme.markers):
            continue
        tensors = _take(index, module, scheme.tensor_names)
        _take(index, module, ACTIVATION_TENSORS)
        if scheme.adds_biases and not module.has_bias:
            _take(index, module, ["bias"])
        index[module.weight_name] = Stored(
            module.weight_shape,
            QUANTIZED,
            read=partial(_join, scheme, tensors, module),
            quantized_bytes=scheme.quantized_bytes(tensors, module),
            is_nf4=scheme.is_nf4(tensors),
            compact_bytes=scheme.compact_bytes,
        )


def quantization_method(config: Mapping[str, Any]) -> str:
    """The scheme that a quantization_config names, spelled as in SCHEMES."""
    if "quant_method" not in config and config.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"  # Its configs are older than the field.
    return str(config.get("quant_method", "")).lower().replace("_", "-")


def _read_scheme(config: Mapping[str, Any]) -> Scheme:
    if not config:
        return Scaled()  # A weight with a scale beside it explains itself.
    method = quantization_method(config)
    if method not in SCHEMES:
        raise ValueError(f"its quantization scheme is {method or config!r}; supported: {', '.join(SCHEMES)}")
    return SCHEMES[method].read(config, subject="quantization_config")


def _take(index: Index, module: Module, names: Iterable[str]) -> Index:
    return {name: index.pop(f"{module.name}.{name}") for name in names if f"{module.name}.{name}" in index}


def _join(scheme: Scheme, tensors: Index, module: Module) -> Quantized:
    try:
        matrix = scheme.join({name: stored.tensor() for name, stored in tensors.items()}, module)
    except KeyError as error:
        raise ValueError(f"it lacks the tensor {module.name}.{error.args[0]}") from error
    except (ShapeError, RuntimeError, IndexError) as error:
        shapes = {name: list(stored.shape) for name, stored in tensors.items()}
        raise ValueError(f"the tensors of {module.name} do not fit each other or the config: {shapes}") from error
    if not _has_shape(matrix, module.weight_shape):
        raise ValueError(f"{module.name} or its scales do not have the config's shape, {list(module.weight_shape)}")
    if not _is_finite(matrix):
        raise ValueError(f"{module.name} holds NaN or infinity")
    return matrix


def _has_shape(matrix: Quantized, shape: tuple[int, ...]) -> bool:
    outputs, group_count = matrix.scales.shape
    if matrix.values.shape != shape or (outputs, len(matrix.groups)) != shape:
        return False
    return bool(matrix.groups.min() >= 0 and matrix.groups.max() < group_count)


def _is_finite(matrix: Quantized) -> bool:
    if matrix.code is Code.FP8 and (matrix.values & FP8_NAN == FP8_NAN).any():
        return False
    if matrix.table is not None and not matrix.table.isfinite().all():
        return False
    return bool(matrix.scales.isfinite().all())
