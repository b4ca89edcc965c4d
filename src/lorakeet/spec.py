"""What both processes know about the model: its sizes, its modules, and how they are fused and sharded."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from lorakeet.config import DTYPES
from lorakeet.errors import StartupError, first_line
from lorakeet.hub import find_model

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"
# Layers that run as one product, and the checkpoint's modules that make them up.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# Options that change the output, with the one value of each that is served.
NEUTRAL_OPTIONS = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "logit_scale": 1,
    "is_causal": True,
    "bias": False,
    "qkv_bias": False,
    "sliding_window": None,
    "interleaved_sliding_window": None,
    "quantization_config": None,
}


class Kind(Enum):
    EMBEDDING = auto()
    NORM = auto()
    COLUMN = auto()  # a linear layer whose outputs are split across tensor-parallel ranks
    ROW = auto()  # one whose inputs are


@dataclass(frozen=True)
class Module:
    name: str
    part: int  # its place in an adapter's directory
    kind: Kind
    inputs: int
    outputs: int
    has_bias: bool

    @property
    def weight_shape(self) -> tuple[int, ...]:
        shapes = {Kind.NORM: (self.outputs,), Kind.EMBEDDING: (self.inputs, self.outputs)}
        return shapes.get(self.kind, (self.outputs, self.inputs))

    def shard(self, rank: int, size: int) -> tuple[slice, slice]:
        """One rank's outputs and inputs. They cut W on both axes, B by outputs and A by inputs."""
        if size == 1 or self.kind is Kind.NORM:
            return slice(None), slice(None)
        width = self.outputs if self.kind is Kind.COLUMN else self.inputs
        mine = slice(width * rank // size, width * (rank + 1) // size)
        return (mine, slice(None)) if self.kind is Kind.COLUMN else (slice(None), mine)


@dataclass(frozen=True)
class ModelSpec:
    """A base model's shape. Only `from_pretrained` is public."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Mapping[str, Any]
    max_positions: int
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    # These say where the model is and how it is prompted, so the fingerprint leaves them out.
    name: str = field(repr=False)
    folder: Path = field(repr=False)
    dtype: str = field(repr=False)
    eos_token_ids: frozenset[int] = field(repr=False)
    generation_config: Mapping[str, Any] = field(repr=False)

    @classmethod
    def from_pretrained(cls, model: str | Path) -> "ModelSpec":
        """Reads the config of a folder or a Hugging Face id."""
        folder = find_model(str(model))
        try:
            config = json.loads((folder / "config.json").read_bytes())
            generation = folder / "generation_config.json"
            return _parse(
                str(model), folder, config, json.loads(generation.read_bytes()) if generation.exists() else {}
            )
        except KeyError as error:
            raise StartupError(f"cannot load the model {model}: its config.json lacks {error}") from error
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise StartupError(f"cannot load the model {model}: {first_line(error)}") from error

    def serving_dtype(self, choice: str) -> str:
        return self.dtype if choice == "auto" else choice

    def fingerprint(self, dtype: str) -> str:
        return f"{dtype}:{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    @cached_property
    def modules(self) -> dict[str, Module]:
        """By checkpoint name. The parts of a fused layer are neighbours."""
        return {row[0]: Module(row[0], part, *row[1:]) for part, row in enumerate(self._describe())}

    def parts_of(self, name: str) -> list[Module]:
        """The modules behind a fused layer's name, or the one module of any other. KeyError if there are none."""
        parent, _, leaf = name.rpartition(".")
        return [self.modules[f"{parent}.{part}"] for part in FUSED[leaf]] if leaf in FUSED else [self.modules[name]]

    def _describe(self) -> Iterator[tuple[str, Kind, int, int, bool]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield EMBEDDING, Kind.EMBEDDING, self.vocab_size, hidden, False
        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            yield f"{layer}.input_layernorm", Kind.NORM, hidden, hidden, False
            yield f"{layer}.self_attn.q_proj", Kind.COLUMN, hidden, query, self.attention_bias
            yield f"{layer}.self_attn.k_proj", Kind.COLUMN, hidden, key, self.attention_bias
            yield f"{layer}.self_attn.v_proj", Kind.COLUMN, hidden, key, self.attention_bias
            yield f"{layer}.self_attn.o_proj", Kind.ROW, query, hidden, self.attention_bias
            yield f"{layer}.post_attention_layernorm", Kind.NORM, hidden, hidden, False
            yield f"{layer}.mlp.gate_proj", Kind.COLUMN, hidden, inner, self.mlp_bias
            yield f"{layer}.mlp.up_proj", Kind.COLUMN, hidden, inner, self.mlp_bias
            yield f"{layer}.mlp.down_proj", Kind.ROW, inner, hidden, self.mlp_bias
        yield FINAL_NORM, Kind.NORM, hidden, hidden, False
        yield HEAD, Kind.COLUMN, hidden, self.vocab_size, False


def token_ids(value: Any) -> frozenset[int]:
    """Configs give no id, one, or a list."""
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ValueError("eos_token_id is not a token id or a list of them")
    return frozenset(ids)


def _parse(name: str, folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    # Read here, not by transformers, whose Llama drops some options silently and takes seconds to import.
    if config.get("model_type") != "llama":
        raise ValueError(f"its model_type is {config.get('model_type')!r}, and only 'llama' is supported")
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for option, neutral in NEUTRAL_OPTIONS.items():
        if (value := scaling.get(option, config.get(option))) not in (None, neutral):
            raise ValueError(f"its config has {option}={value!r}, which is not supported")
    if other_layers := set(config.get("layer_types") or ()) - {"full_attention"}:
        raise ValueError(f"its layer_types include {sorted(other_layers)}, which are not supported")
    rope_type = scaling.get("rope_type") or scaling.get("type") or "default"
    if rope_type not in ROPE_KEYS:
        raise ValueError(f"its RoPE type is {rope_type!r}; supported: {', '.join(ROPE_KEYS)}")
    rope = {"type": rope_type, "theta": float(scaling.get("rope_theta") or config.get("rope_theta") or 10000)}
    heads = config["num_attention_heads"]
    dtype = config.get("dtype") or config.get("torch_dtype")
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=rope | {key: (config | scaling)[key] for key in ROPE_KEYS[rope_type]},
        max_positions=config.get("max_position_embeddings", 2048),
        tied=config.get("tie_word_embeddings", False),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        name=name,
        folder=folder,
        dtype=dtype if dtype in DTYPES else "float32",
        eos_token_ids=token_ids(config.get("eos_token_id")) | token_ids(generation.get("eos_token_id")),
        generation_config=generation,
    )
