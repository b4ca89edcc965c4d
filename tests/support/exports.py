"""A transformers checkpoint, written again in Mistral's format or as GGUF."""

import json
import shutil

import gguf
import torch
from safetensors.torch import load_file, save_file

MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{number}" for number, name in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "weight_scale": "qscale_weight",
}


def interleaved(name, tensor, head_dim):
    if "q_proj" not in name and "k_proj" not in name:
        return tensor
    return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2).contiguous()


def read(base):
    config = json.loads((base / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.setdefault("rope_theta", config.get("rope_parameters", {}).get("rope_theta"))
    return config, load_file(base / "model.safetensors")


def to_mistral(base, folder, tensors=None, **more):
    config, original = read(base)
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    renamed = {}
    for name, tensor in (tensors or original).items():
        tensor = interleaved(name, tensor, config["head_dim"])
        for old, new in MISTRAL_NAMES.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    save_file(renamed, folder / "consolidated.safetensors")
    params = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}
    params |= {"n_kv_heads": "num_key_value_heads", "hidden_dim": "intermediate_size", "norm_eps": "rms_norm_eps"}
    params |= {"tied_embeddings": "tie_word_embeddings"} | {
        key: key for key in ("head_dim", "vocab_size", "rope_theta")
    }
    (folder / "params.json").write_text(json.dumps({key: config[source] for key, source in params.items()} | more))
    return folder


def to_gguf(base, file, kind_of, extra=None):
    """`kind_of` gives each matrix's type. Returns the tensors as the gguf package widens them."""
    config, tensors = read(base)
    architecture = config["model_type"]
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    widened = {}
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[kind_of(name) if tensor.dim() == 2 else "F32"]
        widened[name] = torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))
        stored = interleaved(name, tensor, config["head_dim"]) if architecture == "llama" else tensor
        writer.add_tensor(
            names.get_name(name, [".weight", ".bias"]), gguf.quantize(stored.numpy(), kind), raw_dtype=kind
        )
    for name, tensor in (extra or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return widened


def with_tensors(base, folder, tensors):
    save_file(tensors, shutil.copytree(base, folder) / "model.safetensors", {"format": "pt"})
    return folder
