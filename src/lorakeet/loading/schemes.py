"""Quantization schemes. Each keeps a matrix in several tensors, which are joined here into one entry of the index.

The tensors say which modules are quantized, so a checkpoint's list of those left out is honoured by itself.
"""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.spec import ModelSpec, Module
from lorakeet.loading.tensors import Index, Stored

log = logging.getLogger(__name__)

Config = Mapping[str, Any]
Parts = dict[str, Tensor]
FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "dense", "mixed-precision")
GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
SCALES = ("weight_scale", "weight_scale_inv")
SCALED_PARTS = ("weight", "weight_packed", *SCALES, "weight_zero_point", "weight_g_idx", "weight_shape")
ACTIVATION_PARTS = ("input_scale", "input_zero_point", "activation_scale")


def join_quantized(index: Index, spec: ModelSpec) -> None:
    config = spec.quantization
    method = str(config.get("quant_method", "")).lower().replace("_", "-")
    if method == "gptq":
        _check_gptq(config)
    elif method == "compressed-tensors":
        _check_compressed(config)
    elif config and method not in ("fp8", "fbgemm-fp8"):
        raise ValueError(f"its quantization scheme is {method or config!r}; supported: compressed-tensors, gptq, fp8")
    schemes = (config.get("config_groups") or {}).values()
    rounds_activations = "fp8" in method or any(isinstance(s, dict) and s.get("input_activations") for s in schemes)
    if rounds_activations:
        log.info("The checkpoint's activation quantization is left out: only its weights are quantized.")

    for name, module in spec.modules.items():
        read: Callable[[Parts, Module, Config], Quantized]
        if method == "gptq" and f"{name}.qweight" in index:
            names, read = GPTQ_PARTS, _read_gptq
            if not module.has_bias:  # GPTQ's tools give every layer one.
                index.pop(f"{name}.bias", None)
        elif method != "gptq" and any(f"{name}.{scale}" in index for scale in SCALES):
            names, read = SCALED_PARTS, _read_scaled  # type: ignore[assignment]
        else:
            continue
        parts = {part: index.pop(f"{name}.{part}") for part in names if f"{name}.{part}" in index}
        for part in ACTIVATION_PARTS:
            index.pop(f"{name}.{part}", None)
        index[f"{name}.weight"] = Stored(module.weight_shape, "quantized", partial(_join, read, parts, module, config))


def _join(
    read: Callable[[Parts, Module, Config], Quantized], parts: Index, module: Module, config: Config
) -> Quantized:
    try:
        matrix = read({name: stored.tensor() for name, stored in parts.items()}, module, config)
    except KeyError as error:
        raise ValueError(f"it lacks the tensor {module.name}.{error.args[0]}") from error
    except (RuntimeError, IndexError) as error:
        shapes = {name: list(stored.shape) for name, stored in parts.items()}
        raise ValueError(f"the tensors of {module.name} do not fit each other or the config: {shapes}") from error
    outputs, groups = matrix.scales.shape
    fits = matrix.values.shape == module.weight_shape == (outputs, len(matrix.groups))
    if not fits or not 0 <= matrix.groups.min() <= matrix.groups.max() < groups:
        raise ValueError(f"{module.name} or its scales do not have the config's shape, {list(module.weight_shape)}")
    if not matrix.scales.isfinite().all() or (matrix.code is Code.FP8 and (matrix.values & 127 == 127).any()):
        raise ValueError(f"{module.name} holds NaN or infinity")
    return matrix


def _check_gptq(config: Config) -> None:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if config.get("bits") not in (2, 3, 4, 8) or layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise ValueError(f"GPTQ with bits={config.get('bits')} in the format {layout!r} is not supported")
    for option in ("dynamic", "rotation", "adapter"):
        if (value := config.get(option)) and not (option == "dynamic" and all(rule[:2] == "-:" for rule in value)):
            raise ValueError(f"GPTQ's option {option} is not supported")


def _check_compressed(config: Config) -> None:
    schemes = [scheme for scheme in (config.get("config_groups") or {}).values() if isinstance(scheme, dict)]
    for layout in {part.get("format") for part in (config, *schemes)} - {None, *FORMATS}:
        raise ValueError(f"the compressed-tensors format {layout!r} is not supported")
    for weights in filter(None, (scheme.get("weights") for scheme in schemes)):
        kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
        if bits > 8 or (kind != "int" and (kind, bits) != ("float", 8)):
            raise ValueError(f"compressed-tensors weights of type {kind} with num_bits={bits} are not supported")
        if strategy not in (None, "tensor", "channel", "group", "block"):
            raise ValueError(f"the compressed-tensors strategy {strategy!r} is not supported")
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("compressed-tensors with a transform_config or a sparse format is not supported")


def _read_gptq(parts: Parts, module: Module, config: Config) -> Quantized:
    (outputs, inputs), bits = module.weight_shape, config["bits"]
    size = config.get("group_size", -1)
    groups = parts["g_idx"].long() if "g_idx" in parts else torch.arange(inputs) // (size if size > 0 else inputs)
    zeros = _unpack(parts["qzeros"], bits, outputs).int()
    if (config.get("checkpoint_format") or config.get("format")) != "gptq_v2":  # The first version stores one less.
        zeros = (zeros + 1 + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    code, values = Code.INT4 if bits <= 4 else Code.INT8, _unpack(parts["qweight"].T, bits, inputs)
    return Quantized(code, values, parts["scales"].T.float(), groups, zeros.T.float())


def _read_scaled(parts: Parts, module: Module, config: Config) -> Quantized:
    outputs, inputs = module.weight_shape
    scales, zeros = parts.get(SCALES[1], parts.get(SCALES[0])), parts.get("weight_zero_point")
    assert scales is not None
    scales = scales.float().view(-1, 1) if scales.dim() < 2 else scales.float()
    weights = [scheme.get("weights") or {} for scheme in (config.get("config_groups") or {}).values() if scheme]
    if "weight_packed" in parts:
        packed = parts["weight_packed"]
        stated = [scheme.get("num_bits", 8) for scheme in weights] + [4, 8]
        bits = next((bits for bits in stated if -(-inputs * bits // 32) == packed.shape[1]), 0)
        code, values = Code.INT4 if bits <= 4 else Code.INT8, _unpack(packed, bits, inputs)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits, outputs).T
    elif (values := parts["weight"]).dtype in (torch.int8, torch.float8_e4m3fn):
        code, values = Code.INT8 if values.dtype == torch.int8 else Code.FP8, values.view(torch.int8)
    else:
        raise ValueError(f"{module.name} has scales, but its weight is {values.dtype}; save the model compressed")

    blocks = [scheme.get("block_structure") or (1, scheme.get("group_size") or 0) for scheme in weights]
    blocks.append(config.get("weight_block_size") or (0, 0))
    rows, columns = (_block_size(module.weight_shape[at], scales.shape[at], [b[at] for b in blocks]) for at in (0, 1))
    groups = parts.get("weight_g_idx")
    groups = torch.arange(inputs) // columns if groups is None or (groups < 0).all() else groups.long()
    by_row = torch.arange(outputs) // rows
    zeros = None if zeros is None else zeros.float().reshape(scales.shape)[by_row]
    return Quantized(code, values, scales[by_row], groups, zeros)


def _block_size(length: int, count: int, stated: list[int]) -> int:
    """The last block may be short, so the config's sizes come before division."""
    if sizes := [size for size in (*stated, length // count) if size > 0 and math.ceil(length / size) == count]:
        return sizes[0]
    raise IndexError


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, count] int8, from a stream of bits in each row of int32 words. They are stored with an offset."""
    if words.dtype != torch.int32 or words.shape[1] != -(-count * bits // 32):
        raise IndexError
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        values = (data[:, :, None] >> torch.arange(0, 8, bits, dtype=torch.uint8)).flatten(1)[:, :count]
    else:
        starts = torch.arange(count) * bits
        low, high = data[:, starts // 8], data[:, (starts // 8 + 1).clamp(max=data.shape[1] - 1)]
        values = ((low.short() | high.short() << 8) >> (starts % 8).short()).to(torch.uint8)
    return ((values & (1 << bits) - 1) - (1 << bits - 1)).view(torch.int8)
