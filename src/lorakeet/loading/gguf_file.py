"""GGUF: one file with the config, the tokenizer and the tensors."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from lorakeet.common.errors import first_line
from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.loading.tensors import Stored

log = logging.getLogger(__name__)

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
# The tensors' shapes say the first two, and a request chooses its pooling.
OTHER_FIELDS = (
    "vocab_size",
    "attention.value_length",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.dimension_count",
)
MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "blk": "layers",
}
FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
BLOCK = 32
ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    kind: Type
    offset: int
    size: int


@dataclass(frozen=True)
class Header:
    fields: dict[str, Any]  # without the tokenizer's long lists
    entries: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.fields["general.architecture"])


@lru_cache(maxsize=1)
def _read_header(path: Path, _changed: int) -> Header:
    """The reader takes seconds, and holds an object for each token, so only this is kept of it."""
    try:
        reader = gguf.GGUFReader(path)
    except Exception as error:  # A damaged file can raise anything.
        raise ValueError(f"{path.name} is truncated, damaged or not GGUF: {first_line(error)}") from error
    if reader.byte_order != "I":
        raise ValueError(f"{path.name} has the byte order of another kind of processor")
    fields = {name: field.contents() for name, field in reader.fields.items() if len(field.data) <= 1024}
    entries = {
        tensor.name: Entry(tuple(map(int, tensor.shape[::-1])), tensor.tensor_type, tensor.data_offset, tensor.n_bytes)
        for tensor in reader.tensors
    }
    return Header(fields, entries)


def read_header(path: Path) -> Header:
    return _read_header(path, path.stat().st_mtime_ns)


def as_config(path: Path) -> dict[str, Any]:
    header = read_header(path)
    if (architecture := header.architecture) not in ("llama", "qwen2"):
        raise ValueError(f"its GGUF architecture is {architecture!r}; supported: llama, qwen2")
    if header.fields.get("split.count", 1) > 1:
        raise ValueError("it is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")
    prefix, entries = f"{architecture}.", header.entries
    own = {name.removeprefix(prefix): value for name, value in header.fields.items() if name.startswith(prefix)}
    if unknown := [name for name, value in own.items() if value and name not in (*FIELDS, *ROPE_FIELDS, *OTHER_FIELDS)]:
        raise ValueError(f"its GGUF metadata has {unknown}, which are not supported")
    config = {FIELDS[name]: value for name, value in own.items() if name in FIELDS}
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rope.dimension_count covers only part of a head, which is not supported in GGUF")
    rope = {ROPE_FIELDS[name]: value for name, value in own.items() if name in ROPE_FIELDS and value}
    rope = {} if rope.setdefault("rope_type", "linear" if "factor" in rope else "none") == "none" else rope
    if ROPE_DIVISORS in entries:
        rope["divisors"] = _read_floats(path, entries[ROPE_DIVISORS]).tolist()
    kinds = {entry.kind for entry in entries.values()}
    ends = (header.fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return config | {
        "model_type": "llama",
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "qkv_bias": "blk.0.attn_q.bias" in entries,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
        "rope_parameters": rope,
        "dtype": "float32" if kinds == {Type.F32} else "float16" if Type.F16 in kinds else "bfloat16",
        "eos_token_id": [token for token in ends if token is not None],
    }


def index(path: Path) -> Iterator[tuple[str, Stored]]:
    entries = read_header(path).entries
    if others := {entry.kind for entry in entries.values()} - {*FLOATS, Type.Q8_0, Type.Q4_0}:
        names = ", ".join(sorted(kind.name for kind in others))
        log.info("GGUF's %s tensors are widened at load: only Q8_0 and Q4_0 stay small.", names)
    for name, entry in entries.items():
        if name != ROPE_DIVISORS:
            renamed = ".".join(MODULES.get(segment, segment) for segment in name.split("."))
            read = _read_blocks if entry.kind in (Type.Q8_0, Type.Q4_0) and len(entry.shape) == 2 else _read_floats
            yield renamed, Stored(entry.shape, FLOATS.get(entry.kind, "quantized"), partial(read, path, entry))


def _read_bytes(path: Path, entry: Entry) -> Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, entry.size, offset=entry.offset))


def _read_floats(path: Path, entry: Entry) -> Tensor:
    data = _read_bytes(path, entry)
    if entry.kind in FLOATS:
        return data.view(getattr(torch, FLOATS[entry.kind])).view(entry.shape)
    wide = torch.empty(entry.shape).view(-1, entry.shape[-1])
    for rows, stored in zip(wide.split(256), data.view(len(wide), -1).split(256), strict=True):
        try:
            rows.copy_(torch.from_numpy(gguf.dequantize(stored.numpy(), entry.kind)))
        except NotImplementedError as error:
            raise ValueError(f"the GGUF type {entry.kind.name} is not supported") from error
    return wide.view(entry.shape)


def _read_blocks(path: Path, entry: Entry) -> Quantized:
    """A block is a float16 scale and 32 values. Q4_0 has its first 16 in the low halves of its bytes."""
    outputs, inputs = entry.shape
    blocks = _read_bytes(path, entry).view(outputs, inputs // BLOCK, -1)
    scales, values = blocks[..., :2].contiguous().view(torch.float16)[..., 0].float(), blocks[..., 2:]
    if entry.kind == Type.Q4_0:
        values = torch.cat([values & 15, values >> 4], 2).sub_(8)
    code = Code.INT4 if entry.kind == Type.Q4_0 else Code.INT8
    return Quantized(code, values.view(torch.int8).reshape(outputs, inputs), scales, torch.arange(inputs) // BLOCK)
