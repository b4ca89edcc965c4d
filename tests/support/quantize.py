"""Quantized copies of a checkpoint, each beside its oracle: the same model with the dequantized weights."""

import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from safetensors.torch import load_file

from tests.support import exports, tiny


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
    """With `any_zeros`, the zero points take every value, and not only those near the middle."""
    tensors, generator = load_file(base / "model.safetensors"), torch.Generator().manual_seed(0)
    widened = dict(tensors)
    for key, weight in widened.items():
        if weight.dim() != 2 or any(word in key for word in ("embed_tokens", "position", *skip)):
            continue
        outputs, inputs = weight.shape
        groups = torch.arange(inputs) // (group if group > 0 else inputs)
        groups = groups[torch.randperm(inputs, generator=generator)] if shuffled else groups
        shape = outputs, int(groups.max()) + 1
        scales = (torch.rand(shape, generator=generator) + 1).mul(weight.abs().max() / 2**bits).half()
        zeros = torch.randint(-1, 2, shape, generator=generator) + 2 ** (bits - 1)
        if any_zeros:
            zeros = torch.randint(2**bits, shape, generator=generator)
        values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
        widened[key] = (values - zeros[:, groups]) * scales[:, groups]
        name = key.removesuffix("weight")
        del tensors[key]
        tensors[f"{name}qweight"], tensors[f"{name}scales"] = _words(values, bits).T.contiguous(), scales.T.contiguous()
        tensors[f"{name}qzeros"] = _zero_words(zeros.T, bits, version)
        tensors[f"{name}g_idx"] = groups.int()
        tensors.setdefault(f"{name}bias", torch.zeros(outputs))
    folder = exports.with_tensors(base, root / "quantized", tensors)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    tiny.edit_json(folder / "config.json", quantization_config=config | {"desc_act": shuffled, "sym": False})
    return folder, exports.with_tensors(base, root / "oracle", widened)


def _zero_words(zeros, bits, version):
    """GPTQModel lowers the first format's zero points by whole words, but at 3 bits one by one."""
    if version == "gptq_v2":
        return _words(zeros, bits)
    if bits == 3:
        return _words(zeros - 1, bits)
    return _words(zeros, bits) - {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]


def _words(values, bits):
    """Each row as a stream of bits, lowest first."""
    stream = (values.long().numpy()[:, :, None] >> np.arange(bits) & 1).reshape(len(values), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, 1, bitorder="little")).view("<i4"))
