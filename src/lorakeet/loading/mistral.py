"""Mistral's own format: params.json and consolidated.safetensors."""

import re
from collections.abc import Mapping
from typing import Any

from lorakeet.common.config import DTYPES
from lorakeet.loading.source import weight_files
from lorakeet.loading.spec import Source
from lorakeet.loading.tensors import index_files

FIELDS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "max_seq_len": "max_position_embeddings",
    "activation": "hidden_act",
    "use_biases": "bias",
    "causal": "is_causal",
}
SAME_FIELDS = """vocab_size head_dim rope_theta rope_scaling sliding_window max_position_embeddings quantization_config
    dtype torch_dtype eos_token_id"""
READ_APART = "yarn quantization"
HARMLESS = "model_type max_batch_size model_parallel _sliding_window bos_token_id"
YARN = {"beta": "beta_fast", "alpha": "beta_slow"}
NAMES = {
    r"^tok_embeddings\.": "embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.(attention\.)?(k|v|kv|q)_fake_quantizer\.qscale_act$": r".self_attn.\2_scale",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.qscale_weight$": ".weight_scale",
    r"\.qscale_act$": ".input_scale",
}


def as_config(params: Mapping[str, Any], source: Source) -> dict[str, Any]:
    known = {*FIELDS, *f"{SAME_FIELDS} {READ_APART} {HARMLESS}".split()}
    if unknown := sorted(name for name, value in params.items() if value and name not in known):
        raise ValueError(f"its params.json has {unknown}, which are not supported")
    embeddings = (stored.dtype for _, stored in index_files(weight_files(source)) if len(stored.shape) == 2)
    config = {"model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 32768}
    config["dtype"] = next((dtype for dtype in embeddings if dtype in DTYPES), "bfloat16")
    given = {name: value for name, value in params.items() if value is not None}
    config |= {FIELDS[name]: value for name, value in given.items() if name in FIELDS}
    config |= {name: given[name] for name in SAME_FIELDS.split() if name in given}
    if yarn := dict(params.get("yarn") or {}):
        gain = {} if yarn.pop("apply_scale", True) else {"attention_factor": 1.0}
        config["rope_scaling"] = {"rope_type": "yarn", **gain} | {YARN.get(key, key): yarn[key] for key in yarn}
    if quantization := params.get("quantization"):
        scheme = quantization.get("qformat_weight")
        config["quantization_config"] = {"quant_method": "fp8" if scheme == "fp8_e4m3" else scheme or quantization}
    return config


def tensor_name(name: str) -> str:
    for pattern, replacement in NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
