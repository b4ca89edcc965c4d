"""A GGUF file's metadata, in the words of a config.json."""

from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from lorakeet.common.errors import quoted
from lorakeet.loading.gguf_file.header import Entry, Header, read_header
from lorakeet.loading.gguf_file.tensors import ROPE_DIVISORS, read_floats
from lorakeet.loading.gguf_file.tokens import Tokens
from lorakeet.models.families import FAMILIES

FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "logit_scale": "logit_scale",
    "rope.freq_base": "rope_theta",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
}
ROPE_FIELDS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
OTHER_FIELDS = {
    "vocab_size",  # The tensors' shapes say this,
    "attention.value_length",  # and this.
    "pooling_type",  # A request chooses its pooling.
    "rope.scaling.finetuned",
    "rope.dimension_count",
}
# The metadata does not say whether a layer has biases, so the tensors do.
BIAS_TENSORS = {
    "qkv_bias": "blk.0.attn_q.bias",
    "attention_bias": "blk.0.attn_output.bias",
    "mlp_bias": "blk.0.ffn_up.bias",
}
COUNT_FIELDS = ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
MAX_HEAD_DIM = 4096


def as_config(path: Path) -> dict[str, Any]:
    header = read_header(path)
    model_type = _model_type(header)
    if header.fields.get("split.count", 1) not in (0, 1):
        raise ValueError("it is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")
    metadata = _model_metadata(header)
    _check_counts(header, metadata)

    config: dict[str, Any] = {"model_type": model_type, "num_key_value_heads": None}
    config |= {FIELDS[name]: value for name, value in metadata.items() if name in FIELDS}
    config["head_dim"] = _head_dim(metadata)
    config["rope_parameters"] = _rope_parameters(path, header, metadata)
    config["vocab_size"] = header.entries["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in header.entries
    config |= {option: tensor in header.entries for option, tensor in BIAS_TENSORS.items()}
    config["dtype"] = _dtype(header)
    config["eos_token_id"] = sorted(Tokens(path).end_ids())
    return config


def _model_type(header: Header) -> str:
    model_types = {family.gguf.architecture: family.model_types[0] for family in FAMILIES if family.gguf}
    if header.architecture not in model_types:
        raise ValueError(f"its GGUF architecture is {quoted(header.architecture)}; supported: {', '.join(model_types)}")
    return model_types[header.architecture]


def _model_metadata(header: Header) -> dict[str, Any]:
    """The fields under the architecture's name."""
    prefix = f"{header.architecture}."
    metadata = {name.removeprefix(prefix): value for name, value in header.fields.items() if name.startswith(prefix)}
    known = FIELDS.keys() | ROPE_FIELDS.keys() | OTHER_FIELDS
    unknown = [name for name, value in metadata.items() if value and name not in known]
    unknown += [name.removeprefix(prefix) for name in header.long_lists if name.startswith(prefix)]
    if unknown:
        raise ValueError(f"its GGUF metadata has {quoted(unknown)}, which are not supported")
    return metadata


def _check_counts(header: Header, metadata: dict[str, Any]) -> None:
    """Checks the numbers that are computed with, or that decide how much work it is to describe the model."""
    for name in COUNT_FIELDS:
        count = metadata.get(name, 1)
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"its {name} is {quoted(count)}, which is not a positive whole number")
    layers_held = {name.split(".")[1] for name in header.entries if name.startswith("blk.")}
    if metadata["block_count"] > len(layers_held):
        raise ValueError(f"its block_count is {metadata['block_count']}, but it has tensors for {len(layers_held)}")


def _head_dim(metadata: dict[str, Any]) -> Any:
    head_dim = metadata.get("attention.key_length") or metadata["embedding_length"] // metadata["attention.head_count"]
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"its heads have {head_dim} values, past the limit of {MAX_HEAD_DIM}")
    if metadata.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rope.dimension_count covers only part of a head, which is not supported in GGUF")
    return head_dim


def _rope_parameters(path: Path, header: Header, metadata: dict[str, Any]) -> dict[str, Any]:
    for name in ROPE_FIELDS:
        if isinstance(metadata.get(name), list):
            raise ValueError(f"its {name} is a list, where one value is needed")
    parameters = {ROPE_FIELDS[name]: value for name, value in metadata.items() if name in ROPE_FIELDS and value}
    if "factor" in parameters:
        parameters.setdefault("rope_type", "linear")
    if parameters.get("rope_type", "none") == "none":
        parameters = {}
    if ROPE_DIVISORS in header.entries:
        parameters["divisors"] = _read_divisors(path, header.entries[ROPE_DIVISORS])
    return parameters


def _read_divisors(path: Path, entry: Entry) -> list[float]:
    if len(entry.shape) != 1 or entry.shape[0] > MAX_HEAD_DIM:
        raise ValueError(f"its {ROPE_DIVISORS} has the shape {list(entry.shape)}, which fits no head")
    return read_floats(path, entry).tolist()


def _dtype(header: Header) -> str:
    types = {entry.type for entry in header.entries.values()}
    if types == {Type.F32}:
        return "float32"
    if Type.F16 in types:
        return "float16"
    return "bfloat16"
