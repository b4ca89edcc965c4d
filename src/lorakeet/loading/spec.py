"""What both processes know about the model: its sizes, its modules, and how they are fused."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from lorakeet.models.rope import Rope
from lorakeet.models.tiling import Tiling

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
TOWER, PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
POSITIONS = f"{TOWER}.embeddings.position_embedding"
# Layers that run as one product, and the checkpoint's modules that make them up.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj"), "w13": ("w1", "w3")}
WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "module"}
PREFIXES = {"base_model", "model", "language_model"}


class Kind(Enum):
    EMBEDDING = auto()
    NORM = auto()
    CONVOLUTION = auto()  # its `inputs` are its taps
    COLUMN = auto()  # a linear layer whose outputs are split across tensor-parallel ranks
    ROW = auto()  # one whose inputs are
    WHOLE = auto()  # one that every rank has whole


LINEAR = (Kind.COLUMN, Kind.ROW, Kind.WHOLE)
Description = Iterator[tuple[str, Kind, int, int, bool]]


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
        shapes = {
            Kind.NORM: (self.outputs,),
            Kind.EMBEDDING: (self.inputs, self.outputs),
            Kind.CONVOLUTION: (self.outputs, 1, self.inputs),
        }
        return shapes.get(self.kind, (self.outputs, self.inputs))


@dataclass(frozen=True)
class Vision:
    """A SigLIP2 tower and its projector."""

    hidden_size: int
    intermediate_size: int
    layers: int
    unused_layers: int  # that the checkpoint has after those
    heads: int
    norm_eps: float
    activation: str
    positions: int  # a square table
    projector_size: int
    projector_activation: str
    projector_bias: bool
    projector_norm: bool
    tiling: Tiling

    def describe(self, text_size: int) -> Description:
        hidden, inner = self.hidden_size, self.intermediate_size
        yield f"{TOWER}.embeddings.patch_embedding", Kind.WHOLE, 3 * self.tiling.encoder_patch_size**2, hidden, True
        yield POSITIONS, Kind.EMBEDDING, self.positions, hidden, False
        for layer in (f"{TOWER}.encoder.layers.{index}" for index in range(self.layers)):
            yield f"{layer}.layer_norm1", Kind.NORM, hidden, hidden, True
            for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
                yield f"{layer}.self_attn.{projection}", Kind.WHOLE, hidden, hidden, True
            yield f"{layer}.layer_norm2", Kind.NORM, hidden, hidden, True
            yield f"{layer}.mlp.fc1", Kind.WHOLE, hidden, inner, True
            yield f"{layer}.mlp.fc2", Kind.WHOLE, inner, hidden, True
        yield f"{TOWER}.post_layernorm", Kind.NORM, hidden, hidden, True
        joined = hidden * self.tiling.downsample_factor**2
        if self.projector_norm:
            yield f"{PROJECTOR}.layer_norm", Kind.NORM, joined, joined, True
        yield f"{PROJECTOR}.linear_1", Kind.WHOLE, joined, self.projector_size, self.projector_bias
        yield f"{PROJECTOR}.linear_2", Kind.WHOLE, self.projector_size, text_size, self.projector_bias


@dataclass(frozen=True)
class Source:
    """Where a model's files are."""

    format: str
    folder: Path
    file: Path | None = None  # of a GGUF model

    @property
    def path(self) -> Path:
        return self.file or self.folder


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A base model's shape. Only `from_pretrained` is public."""

    family: str  # "llama" or "lfm2"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    max_positions: int
    tied: bool
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    causal: bool = True
    generates: bool = True  # An embedding model has no use for a head.
    logit_scale: float = 1.0
    conv_layers: tuple[int, ...] = ()
    conv_taps: int = 0
    conv_bias: bool = False
    vision: Vision | None = None
    # These say where the model is and how it is stored and prompted, so an executor's may differ.
    name: str = field(repr=False)
    source: Source = field(repr=False)
    dtype: str = field(repr=False)
    quantization: Mapping[str, Any] = field(repr=False)
    eos_token_ids: frozenset[int] = field(repr=False)
    generation_config: Mapping[str, Any] = field(repr=False)

    @classmethod
    def from_pretrained(cls, model: str | Path, load_format: str = "auto") -> "ModelSpec":
        """Reads the config of a folder, a GGUF file or a Hugging Face id."""
        from lorakeet.loading.config import read_spec

        return read_spec(str(model), load_format)

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def final_norm(self) -> str:
        return "model.embedding_norm" if self.family == "lfm2" else "model.norm"

    def serving_dtype(self, choice: str) -> str:
        return self.dtype if choice == "auto" else choice

    @cached_property
    def modules(self) -> dict[str, Module]:
        """By `module_name`. The parts of a fused layer are neighbours."""
        return {row[0]: Module(row[0], part, *row[1:]) for part, row in enumerate(self._describe())}

    def parts_of(self, name: str) -> list[Module]:
        """The modules behind a fused layer's name, or the one module of any other. KeyError if there are none."""
        parent, _, leaf = name.rpartition(".")
        return [self.modules[f"{parent}.{part}"] for part in FUSED[leaf]] if leaf in FUSED else [self.modules[name]]

    def never_runs(self, name: str) -> bool:
        """Whether a tensor belongs to a part of the model that no output depends on."""
        if self.vision and (layer := re.match(rf"{TOWER}\.encoder\.layers\.(\d+)\.", name)):
            return self.vision.layers <= int(layer[1]) < self.vision.layers + self.vision.unused_layers
        is_pooler = self.vision is not None and name.startswith(f"{TOWER}.head.")
        return is_pooler or (not self.generates and name.startswith(f"{HEAD}."))

    def _describe(self) -> Description:
        hidden = self.hidden_size
        yield EMBEDDING, Kind.EMBEDDING, self.vocab_size, hidden, False
        for index in range(self.layers):
            layer = self._lfm2_layer(index in self.conv_layers) if self.family == "lfm2" else self._llama_layer()
            yield from ((f"model.layers.{index}.{row[0]}", *row[1:]) for row in layer)
        yield self.final_norm, Kind.NORM, hidden, hidden, False
        yield HEAD, Kind.COLUMN, hidden, self.vocab_size, False
        if self.vision:
            yield from self.vision.describe(hidden)

    def _attention(self, out: str) -> Description:
        hidden, query, key = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        for name, width in (("q_proj", query), ("k_proj", key), ("v_proj", key)):
            yield f"self_attn.{name}", Kind.COLUMN, hidden, width, self.qkv_bias
        yield f"self_attn.{out}", Kind.ROW, query, hidden, self.out_bias

    def _llama_layer(self) -> Description:
        hidden, inner = self.hidden_size, self.intermediate_size
        yield "input_layernorm", Kind.NORM, hidden, hidden, False
        yield from self._attention("o_proj")
        yield "post_attention_layernorm", Kind.NORM, hidden, hidden, False
        yield "mlp.gate_proj", Kind.COLUMN, hidden, inner, self.mlp_bias
        yield "mlp.up_proj", Kind.COLUMN, hidden, inner, self.mlp_bias
        yield "mlp.down_proj", Kind.ROW, inner, hidden, self.mlp_bias

    def _lfm2_layer(self, convolves: bool) -> Description:
        hidden, inner = self.hidden_size, self.intermediate_size
        yield "operator_norm", Kind.NORM, hidden, hidden, False
        if convolves:
            yield "conv.in_proj", Kind.COLUMN, hidden, 3 * hidden, self.conv_bias
            yield "conv.conv", Kind.CONVOLUTION, self.conv_taps, hidden, self.conv_bias
            yield "conv.out_proj", Kind.ROW, hidden, hidden, self.conv_bias
        else:
            yield from self._attention("out_proj")
            yield "self_attn.q_layernorm", Kind.NORM, self.head_dim, self.head_dim, False
            yield "self_attn.k_layernorm", Kind.NORM, self.head_dim, self.head_dim, False
        yield "ffn_norm", Kind.NORM, hidden, hidden, False
        yield "feed_forward.w1", Kind.COLUMN, hidden, inner, False
        yield "feed_forward.w3", Kind.COLUMN, hidden, inner, False
        yield "feed_forward.w2", Kind.ROW, inner, hidden, False


def module_name(path: str) -> str:
    """One name for a module or its tensor, with or without the wrappers that tools put around a model."""
    segments = [segment for segment in path.split(".") if segment not in WRAPPERS and segment != "vision_model"]
    while segments and segments[0] in PREFIXES:
        del segments[0]
    return ".".join(segments if segments[:1] == [HEAD] else ["model", *segments])


def is_visual(module: str) -> bool:
    return module.startswith((TOWER, PROJECTOR))


def token_ids(value: Any) -> frozenset[int]:
    """Configs give no id, one, or a list."""
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ValueError("eos_token_id is not a token id or a list of them")
    return frozenset(ids)
