"""The load format `mistral`: a params.json, and weights in consolidated.safetensors."""

import re
from collections.abc import Mapping
from typing import Any

from lorakeet.common.config import DTYPES
from lorakeet.common.errors import quoted
from lorakeet.loading.source import Source, weight_files
from lorakeet.loading.tensors import index_files
from lorakeet.models.families import FAMILIES

# A params.json names no model type, so its fields choose among these families, which all name their tensors alike.
CANDIDATES = [family for family in FAMILIES if family.consolidated_names]
QUERY_SCALING = "llama_4_scaling"

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": None,
    "sliding_window": None,
    "rope_scaling": {"rope_type": "default"},
}
RENAMED_FIELDS = {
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
SAME_FIELDS = {
    "vocab_size",
    "head_dim",
    "rope_theta",
    "rope_scaling",
    "sliding_window",
    "max_position_embeddings",
    "quantization_config",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    QUERY_SCALING,
}
TRANSLATED_FIELDS = {"yarn", "quantization", "vision_encoder"}
HARMLESS_FIELDS = {"model_type", "max_batch_size", "model_parallel", "_sliding_window", "bos_token_id"}
YARN_FIELDS = {"beta": "beta_fast", "alpha": "beta_slow"}
SCALE_NAMES = {r"\.qscale_weight$": ".weight_scale", r"\.qscale_act$": ".input_scale"}


def as_config(params: Mapping[str, Any], source: Source) -> dict[str, Any]:
    known = RENAMED_FIELDS.keys() | SAME_FIELDS | TRANSLATED_FIELDS | HARMLESS_FIELDS
    unknown = sorted(name for name, value in params.items() if value and name not in known)
    if unknown:
        raise ValueError(f"its params.json has {unknown}, which are not supported")

    given = {name: value for name, value in params.items() if value is not None}
    model_type = _model_type_with({QUERY_SCALING} & given.keys())
    config: dict[str, Any] = {"model_type": model_type, "dtype": _stored_dtype(source), **DEFAULTS}
    config |= {RENAMED_FIELDS[name]: value for name, value in given.items() if name in RENAMED_FIELDS}
    config |= {name: value for name, value in given.items() if name in SAME_FIELDS}
    if given.get("yarn"):
        config["rope_scaling"] = _yarn(_object(given, "yarn"))
    if given.get("quantization"):
        config["quantization_config"] = _quantization(_object(given, "quantization"))
    if given.get("vision_encoder"):
        tied = config.get("tie_word_embeddings", False)
        return {"model_type": _model_type_with({"text_config"}), "text_config": config, "tie_word_embeddings": tied}
    return config


def tensor_name(name: str) -> str:
    """The name that a tensor of this format has in transformers."""
    for pattern, replacement in {**(CANDIDATES[0].consolidated_names or {}), **SCALE_NAMES}.items():
        name = re.sub(pattern, replacement, name)
    return name


def _model_type_with(fields: set[str]) -> str:
    return next(family.model_types[0] for family in CANDIDATES if fields <= family.config.model_fields.keys())


def _stored_dtype(source: Source) -> str:
    for _, stored in index_files(weight_files(source)):
        if len(stored.shape) == 2 and stored.dtype in DTYPES:
            return stored.dtype
    return "bfloat16"


def _object(params: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = params[name]
    if not isinstance(value, dict):
        raise ValueError(f"its params.json has {name}={quoted(value)}, which is not a JSON object")
    return value


def _yarn(fields: Mapping[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = {"rope_type": "yarn"}
    if not fields.get("apply_scale", True):
        parameters["attention_factor"] = 1.0
    for name, value in fields.items():
        if name != "apply_scale":
            parameters[YARN_FIELDS.get(name, name)] = value
    return parameters


def _quantization(fields: Mapping[str, Any]) -> dict[str, Any]:
    scheme = fields.get("qformat_weight")
    if scheme == "fp8_e4m3":
        return {"quant_method": "fp8"}
    return {"quant_method": scheme or fields}  # It is refused, under whichever name it has.
