"""Quantized copies of a checkpoint, each beside its oracle: the same model with the dequantized weights."""

import json
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from safetensors.torch import load_file
from torch.nn import functional

from lorakeet.kernels.sizes import ceil_div
from tests.support import exports, packers, tiny

# In a checkpoint's names, the matrices that belong to no linear layer.
TABLES = ("embed_tokens", "position")
CALIBRATION_TOKENS = 256


def compressed(base, root, weights, ignore=("lm_head",), **scheme):
    """Written by compressed-tensors itself, with random scales."""
    model, oracle = tiny.load_model(base), tiny.load_model(base)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    top = 448 if weights.get("type") == "float" else 2 ** (weights["num_bits"] - 1)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            with torch.no_grad():
                module.weight_scale.uniform_(0.7, 1.3).mul_(module.weight.abs().max() / top)
                zeros = getattr(module, "weight_zero_point", None)
                if weights.get("symmetric") is False:
                    zeros.random_(-3, 4)
                rounded = fake_quantize(module.weight, module.weight_scale, zeros, module.quantization_scheme.weights)
                oracle.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folders = [exports.with_tensors(base, root / name, {}) for name in ("quantized", "oracle")]
    for folder, which in zip(folders, (model, oracle), strict=True):
        which.save_pretrained(folder)
    compressor.update_config(folders[0])
    return folders


def gptq(base, root, bits=4, group=32, shuffled=False, version="gptq", skip=("lm_head",), any_zeros=False):
    """Rounded and packed by GPTQModel, on random inputs, and widened by it for the oracle.

    With `any_zeros`, the zero points take every value, and not only those near the middle.
    """
    generator = torch.Generator().manual_seed(0)
    with packers.importable():
        from gptqmodel.quantization import GPTQ, QuantizeConfig
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        config = QuantizeConfig(
            bits=bits,
            group_size=group,
            desc_act=shuffled,
            act_group_aware=False,
            sym=False,
            format=version,
            offload_to_disk=False,
        )

        def convert(linear):
            solver = GPTQ(linear, config)
            solver.quantizer.configure(perchannel=True)
            solver.add_batch(torch.randn(1, CALIBRATION_TOKENS, linear.in_features, generator=generator), None)
            rounded, scales, zeros, groups, *_ = solver.quantize()
            if any_zeros:
                zeros = torch.randint(2**bits, zeros.shape, generator=generator).float()
            packed = _pack_gptq(rounded, scales, zeros, groups, bits)
            widened = packed.float().dequantize_weight().T[: linear.out_features, : linear.in_features]
            if version == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, config)
            return _gptq_tensors(packed.half(), linear, bits), widened

        folders = _converted(base, root, convert, skip)
    tiny.edit_json(folders[0] / "config.json", quantization_config=json.loads(json.dumps(config.to_dict())))
    return folders


def _pack_gptq(weight, scales, zeros, groups, bits):
    """GPTQModel packs 3 bits only in runs of 32 values, so every matrix is padded to those."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    more_outputs = -weight.shape[0] % 32
    more_inputs = -weight.shape[1] % 32
    linear = _linear(functional.pad(weight, (0, more_inputs, 0, more_outputs)))
    packed = TorchLinear(
        bits=bits,
        group_size=-1,  # It takes the groups from g_idx, whatever their size.
        sym=False,
        desc_act=True,
        in_features=linear.in_features,
        out_features=linear.out_features,
    )
    packed.pack_original(
        linear,
        scales=functional.pad(scales, (0, 0, 0, more_outputs), value=1),
        zeros=functional.pad(zeros, (0, 0, 0, more_outputs)),
        g_idx=functional.pad(groups, (0, more_inputs)),
    )
    return packed


def _gptq_tensors(packed, linear, bits):
    """Without the padding, and with the bias of zeros that older tools save for a module that has none."""
    outputs, inputs = linear.weight.shape
    return {
        "qweight": packed.qweight[: ceil_div(inputs * bits, 32), :outputs],
        "qzeros": packed.qzeros[:, : ceil_div(outputs * bits, 32)],
        "scales": packed.scales[:, :outputs],
        "g_idx": packed.g_idx[:inputs],
        "bias": torch.zeros(outputs),
    }


def awq(base, root, group=8, skip=()):
    """Rounded and packed by AutoAWQ, without its search for scales, and widened by it for the oracle.

    It takes only layers whose inputs are a multiple of `group`, and whose outputs are one of 8.
    """
    with packers.importable():
        from awq.modules.linear import WQLinear_GEMM
        from awq.quantize.quantizer import AwqQuantizer
        from awq.utils.packing_utils import dequantize_gemm

        def convert(linear):
            size = group if group > 0 else linear.in_features
            settings = SimpleNamespace(w_bit=4, group_size=size, zero_point=True)
            outputs = linear.out_features
            padded = functional.pad(linear.weight.half(), (0, 0, 0, -outputs % 32))  # It packs 32 outputs at a time.
            rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, padded)
            packed = WQLinear_GEMM.from_linear(_linear(rounded), 4, size, scales=scales.T, zeros=zeros.T)
            widened = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T
            tensors = {
                "qweight": packed.qweight[:, : outputs // 8],
                "qzeros": packed.qzeros[:, : outputs // 8],
                "scales": packed.scales[:, :outputs],
            }
            return tensors, widened[:outputs]

        folders = _converted(base, root, convert, ("lm_head", *skip))
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    tiny.edit_json(folders[0] / "config.json", quantization_config=config | {"modules_to_not_convert": list(skip)})
    return folders


def _converted(base, root, convert, skip):
    """`convert` takes a linear layer, and returns the tensors that stand for its weight, and that weight widened."""
    tensors = load_file(base / "model.safetensors")
    widened = dict(tensors)
    for key, weight in widened.items():
        if weight.dim() != 2 or any(word in key for word in (*TABLES, *skip)):
            continue
        packed, matrix = convert(_linear(tensors.pop(key).clone()))
        widened[key] = matrix.contiguous()
        for name, tensor in packed.items():
            tensors.setdefault(key.removesuffix("weight") + name, tensor.contiguous())
    return exports.with_tensors(base, root / "quantized", tensors), exports.with_tensors(base, root / "oracle", widened)


def _linear(weight):
    outputs, inputs = weight.shape
    linear = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear
