"""Seeded checkpoints that GGUF can hold, and files with the keys and tensors that llama.cpp's converters write."""

import json
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.support import exports, families
from tests.support.families import FULL, LINEAR, SLIDING

ARCHITECTURES = {
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen35",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "phi3": "phi3",
    "granite": "granite",
    "smollm3": "smollm3",
    "ministral3": "mistral3",
    "olmo2": "olmo2",
    "olmo3": "olmo2",
}
INTERLEAVED = ("granite", "smollm3", "mistral3")
ADDS_ONE_TO_NORMS = ("gemma2", "gemma3", "qwen35")

BLOCKS = {"hidden_size": 96, "intermediate_size": 160}  # GGUF's blocks have 32 values.
# Where each type's block has a float16, and a size for it that gives weights near 0.05 and centred on 0.
HALVES = {
    "Q4_0": {0: -1e-2},
    "Q4_1": {0: 1e-2, 2: -7.5e-2},
    "Q5_0": {0: 5e-3},
    "Q5_1": {0: 5e-3, 2: -7.75e-2},
    "Q8_0": {0: 7e-4},
    "Q2_K": {80: 3e-3, 82: 4.5e-3},
    "Q3_K": {108: -1e-3},
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q5_K": {0: 1e-4, 2: 1.55e-3},
    "Q6_K": {208: -4e-5},
    "IQ4_NL": {0: 7e-4},
    "IQ4_XS": {0: 4e-5},
    "MXFP4": {},  # Its scale is a power of two, in the first byte.
}
# These replace the options that no key can say.
CHANGES = {
    "qwen3": {"rope_parameters": families.YARN | {"truncate": False, "attention_factor": 1.1, "beta_fast": 4.0}},
    "qwen3_5_text": {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3_text": {
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": None,
        "num_hidden_layers": 7,
        "layer_types": None,
    },
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "phi3": {
        "head_dim": 24,
        "original_max_position_embeddings": 32,
        "rope_parameters": families.PHI3["rope_parameters"] | {"partial_rotary_factor": 0.75},
    },
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "ministral3": {"sliding_window": None},
}


def save(family, folder, **changes):
    return families.save(family, folder, **BLOCKS | CHANGES.get(family, {}) | changes)


class Blocks(NamedTuple):
    """A matrix that is written as it is."""

    kind: str
    data: np.ndarray


@dataclass
class Contents:
    architecture: str
    fields: dict  # under the architecture's name
    tensors: dict
    other_fields: dict = field(default_factory=dict)

    def write(self, file, kind="F32", **splitting):
        """`kind` is the type of every matrix that can have it. A field of None is left out."""
        writer = gguf.GGUFWriter(file, self.architecture, **splitting)
        named = {f"{self.architecture}.{name}": value for name, value in self.fields.items()} | self.other_fields
        for name, value in named.items():
            if value is not None:
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            if isinstance(tensor, Blocks):
                writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.kind])
                continue
            stored_type = gguf.GGMLQuantizationType[kind if _is_quantized(name, tensor) else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), stored_type), raw_dtype=stored_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file

    def write_parts(self, folder, kind="F32", tensors_in_each=10, **splitting):
        """Returns the files, in order."""
        folder.mkdir(parents=True, exist_ok=True)
        self.write(folder / "model.gguf", kind, split_max_tensors=tensors_in_each, **splitting)
        return sorted(folder.glob("model-*.gguf"))

    def join(self, joined, *parts):
        """Makes one tensor of several, in each block that has them all."""
        for block in range(self.fields["block_count"]):
            for ending in ("weight", "bias"):
                names = [f"blk.{block}.{part}.{ending}" for part in parts]
                if all(name in self.tensors for name in names):
                    self.tensors[f"blk.{block}.{joined}.{ending}"] = torch.cat(list(map(self.tensors.pop, names)))


def convert(base):
    config = _read_config(base)
    architecture = ARCHITECTURES[config["model_type"]]
    tensors = {
        _gguf_name(name, config): converted(name, tensor, config)
        for name, tensor in load_file(base / "model.safetensors").items()
    }
    contents = Contents(architecture, common_fields(config), tensors)
    if architecture in OWN_STEPS:
        OWN_STEPS[architecture](contents, config)
    return contents


def convert_adapter(base, peft):
    config = _read_config(base)
    tensors = {}
    for key, tensor in load_file(peft / "adapter_model.safetensors").items():
        module, _, half = key.removeprefix("base_model.model.").removesuffix(".weight").partition(".lora_")
        name = _gguf_name(f"{module}.weight", config)
        if half == "":
            tensors[name] = converted(f"{module}.weight", tensor, config)
        elif half.endswith("B"):
            tensors[f"{name}.lora_b"] = _with_rows_moved(module, tensor, config)
        else:
            tensors[f"{name}.lora_a"] = (
                tensor.T if "token_embd" in name else _with_columns_moved(module, tensor, config)
            )
    alpha = float(json.loads((peft / "adapter_config.json").read_text())["lora_alpha"])
    fields = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    return Contents(ARCHITECTURES[config["model_type"]], {}, tensors, fields)


def rounded(base, folder, kind):
    """A copy of the checkpoint with the values that a file of this type holds, if blocks of columns move whole."""
    stored_type = gguf.GGMLQuantizationType[kind]
    tensors = load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        if _is_quantized(name, tensor):
            tensors[name] = torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), stored_type), stored_type))
    return exports.with_tensors(base, folder, tensors)


def with_random_blocks(base, folder, kinds):
    """Replaces each matrix whose module `kinds` names with blocks of that type.

    Returns the contents of a file, and a copy of the checkpoint with the values that the gguf package reads in them.
    """
    config = _read_config(base)
    contents = convert(base)
    tensors = load_file(base / "model.safetensors")
    for seed, (name, tensor) in enumerate(sorted(tensors.items())):
        kind = kinds.get(name.split(".")[-2])
        if kind and tensor.dim() == 2:
            data = random_blocks(kind, tensor.shape, seed)
            tensors[name] = torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
            moved = _with_rows_moved(name, torch.from_numpy(data), config)
            contents.tensors[_gguf_name(name, config)] = Blocks(kind, moved.contiguous().numpy())
    return contents, exports.with_tensors(base, folder, tensors)


def random_blocks(kind, shape, seed):
    """The bytes of a matrix of any block type, with weights near 0.05. The gguf package cannot quantize to them all."""
    stored_type = gguf.GGMLQuantizationType[kind]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (math.prod(shape) // block_values, block_bytes), np.uint8)
    for offset, size in HALVES[kind].items():
        halves = (size * generator.uniform(0.5, 1.5, (len(blocks), 1))).astype(np.float16)
        blocks[:, offset : offset + 2] = halves.view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = generator.integers(119, 123, len(blocks))
    return blocks.reshape(shape[0], -1)


def _is_quantized(name, tensor):
    return tensor.dim() == 2 and tensor.shape[1] % 32 == 0 and "conv1d" not in name


def _read_config(base):
    return transformers.AutoConfig.from_pretrained(base).to_dict()


def _gguf_name(name, config):
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[config["model_type"]].upper()]
    name = name.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
    return gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]).get_name(name, [".weight", ".bias"])


def converted(name, tensor, config):
    architecture = ARCHITECTURES[config["model_type"]]
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    elif "conv1d" in name:
        tensor = tensor.squeeze()
    elif architecture in ADDS_ONE_TO_NORMS and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    return _with_columns_moved(name, _with_rows_moved(name, tensor, config), config)


def _with_rows_moved(name, tensor, config):
    if ARCHITECTURES[config["model_type"]] in INTERLEAVED:
        return exports.interleaved(name, tensor, config["head_dim"])
    if "in_proj_qkv" in name or "conv1d" in name:
        q_and_k = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return torch.cat([tensor[:q_and_k], _tiled(tensor[q_and_k:], config)])
    if any(part in name for part in ("in_proj_", "A_log", "dt_bias")):
        return _tiled(tensor, config)
    return tensor


def _with_columns_moved(name, tensor, config):
    return _tiled(tensor.T, config).T if "out_proj" in name else tensor


def _tiled(rows, config):
    """From each key head's value heads together, to every key head's first, and then every key head's second."""
    heads = rows.chunk(config["linear_num_value_heads"])
    group = len(heads) // config["linear_num_key_heads"]
    return torch.cat([head for place in range(group) for head in heads[place::group]])


def common_fields(config):
    ropes = config["rope_parameters"]
    rope = ropes.get(FULL, ropes)
    fields = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get(SLIDING, {}).get("rope_theta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        fields["rope.scaling.type"] = rope["rope_type"]
        fields["rope.scaling.factor"] = rope["factor"]
    if rope["rope_type"] == "yarn":
        fields["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        fields["rope.scaling.yarn_attn_factor"] = rope.get("attention_factor")
        fields |= {f"rope.scaling.yarn_{name}": rope.get(name) for name in ("truncate", "beta_fast", "beta_slow")}
    return fields


def _layers_of_type(layer_type, config):
    return [each == layer_type for each in config["layer_types"]]


def delta_net_fields(config):
    rope = config["rope_parameters"]
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": _layers_of_type(LINEAR, config),
        "full_attention_interval": 4,
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
    }


def _qwen35(contents, config):
    contents.fields |= delta_net_fields(config)
    contents.join("attn_qkv_gate", "attn_qkv", "attn_gate")
    contents.join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def _gemma3(contents, config):
    contents.fields["attention.sliding_window"] = config["sliding_window"]
    contents.fields["final_logit_softcapping"] = config["final_logit_softcapping"]


def _gemma2(contents, config):
    _gemma3(contents, config)
    contents.fields["attn_logit_softcapping"] = config["attn_logit_softcapping"]
    del contents.fields["rope.freq_base"]


def _gemma4(contents, config):
    _gemma3(contents, config)
    full = next(iter(config["per_layer_config"].values()))
    sliding_layers = _layers_of_type(SLIDING, config)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        contents.fields[key] = full["head_dim"]
        contents.fields[f"{key}_swa"] = config["head_dim"]
    contents.fields |= {
        "attention.sliding_window_pattern": sliding_layers,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
    }
    if "num_key_value_heads" in full:
        kv_heads = [(config if slides else full)["num_key_value_heads"] for slides in sliding_layers]
        contents.fields["attention.head_count_kv"] = kv_heads
    if config["use_double_wide_mlp"]:
        sharing = config["num_kv_shared_layers"]
        size = config["intermediate_size"]
        contents.fields["feed_forward_length"] = [size] * (len(sliding_layers) - sharing) + [2 * size] * sharing
    divisors = torch.ones(full["head_dim"] // 2)
    divisors[int(len(divisors) * config["rope_parameters"][FULL]["partial_rotary_factor"]) :] = 1e30
    contents.tensors["rope_freqs.weight"] = divisors


def _without_head_dim(contents):
    del contents.fields["attention.key_length"]
    del contents.fields["attention.value_length"]


def _phi3(contents, config):
    _without_head_dim(contents)
    rope = config["rope_parameters"]
    trained_length = config["original_max_position_embeddings"]
    contents.fields |= {
        "attention.sliding_window": config["sliding_window"] or 0,
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        "rope.scaling.original_context_length": trained_length,
    }
    if rope["rope_type"] == "longrope":
        stretch = config["max_position_embeddings"] / trained_length
        contents.fields["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, trained_length))
        for length in ("short", "long"):
            contents.tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"])


def _like_llama(contents, config):
    contents.fields["vocab_size"] = config["vocab_size"]
    contents.fields["rope.dimension_count"] = config["head_dim"]


def _granite(contents, config):
    _like_llama(contents, config)
    _without_head_dim(contents)
    contents.fields |= {
        "attention.scale": config["attention_multiplier"],
        "embedding_scale": config["embedding_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
    }


def _smollm3(contents, config):
    _like_llama(contents, config)
    contents.fields["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))


def _mistral3(contents, config):
    _like_llama(contents, config)
    contents.fields["rope.scaling.yarn_log_multiplier"] = config["rope_parameters"].get("mscale_all_dim")
    contents.fields["attention.temperature_scale"] = config["rope_parameters"].get("llama_4_scaling_beta")


def _olmo2(contents, config):
    if "sliding_window" in config:
        contents.fields["attention.sliding_window"] = config["sliding_window"]
        contents.fields["attention.sliding_window_pattern"] = _layers_of_type(SLIDING, config)


OWN_STEPS = {
    "qwen35": _qwen35,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "granite": _granite,
    "smollm3": _smollm3,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
}
