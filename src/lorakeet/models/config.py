"""The fields that decoders' configs share, with transformers' names and defaults.

transformers' own classes are not used: they drop some options silently, and are slow to import.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from lorakeet.common.errors import quoted
from lorakeet.kernels.interface import Activation
from lorakeet.models.options import MAX_HEAD_DIM, HeadCount, LayerCount, Options, Size
from lorakeet.models.parts import Heads, RMSNorm
from lorakeet.models.rope import Rope
from lorakeet.models.rope_types import read_rope

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

# One size for every layer, or a list that repeats over the layers.
Windows = NonNegativeInt | list[NonNegativeInt | None] | None

ActivationName = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"]
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}

# Options that change some models' output, each with the value that does not. A family that does not declare one
# refuses every other value but null.
NEUTRAL_OPTIONS: dict[str, object] = {
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "block_use_swiglu": True,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "num_experts": None,
    "num_local_experts": None,
    "per_layer_config": None,
    "qk_norm": False,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
    "use_parallel_residual": False,
    "use_pos_enc": True,
    "use_qk_norm": False,
}


class DecoderConfig(Options):
    """A family's subclass adds its own fields, and changes the defaults that differ."""

    default_rope_theta: ClassVar[float] = 10_000
    known_layer_types: ClassVar[set[str]] = {FULL_ATTENTION, SLIDING_ATTENTION}

    architectures: tuple[str, ...] = ()
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: HeadCount
    num_key_value_heads: NonNegativeInt | None = None
    head_dim: NonNegativeInt | None = None
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False

    layer_types: tuple[str, ...] = ()
    sliding_window: Windows = None
    use_sliding_window: bool = True

    max_position_embeddings: Size = 2048
    rope_parameters: Mapping[str, Any] = {}
    # transformers 4 keeps these four outside `rope_parameters`.
    rope_scaling: Mapping[str, Any] = {}
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None
    original_max_position_embeddings: Size | None = None

    @property
    def heads(self) -> Heads:
        return Heads(
            query=self.num_attention_heads,
            kv=self.num_key_value_heads or self.num_attention_heads,
            dim=self.head_dim or self.hidden_size // self.num_attention_heads,
        )

    @property
    def is_bare_decoder(self) -> bool:
        """Whether it was saved from the class that has no head."""
        return any(name.endswith("Model") for name in self.architectures)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.rms_norm_eps)

    @property
    def given_rope(self) -> dict[str, Any]:
        """The RoPE parameters, under either name."""
        return {**self.rope_parameters, **self.rope_scaling}

    def rope(self, parameters: Mapping[str, Any] | None = None, head_dim: int | None = None) -> Rope:
        """A family with several tables passes each one's `parameters`."""
        if parameters is None:
            parameters = self.given_rope
        given = {name: value for name, value in parameters.items() if value is not None}
        given.setdefault("rope_theta", self.rope_theta or self.default_rope_theta)
        given.setdefault("partial_rotary_factor", self.partial_rotary_factor)
        if self.original_max_position_embeddings:
            given["original_max_position_embeddings"] = self.original_max_position_embeddings
        return read_rope(given, head_dim or self.heads.dim, self.max_position_embeddings)

    def rope_parameters_of(self, layer_type: str) -> dict[str, Any]:
        """For a family with a table for each type of layer. Parameters that name no type are the full layers'."""
        by_type = {name: value for name, value in self.rope_parameters.items() if name in self.known_layer_types}
        untyped = {name: value for name, value in self.rope_parameters.items() if name not in by_type}
        if by_type and untyped:
            raise ValueError(f"its rope_parameters are given by layer type, but also include {sorted(untyped)}")
        parameters = by_type.get(layer_type) or {}
        if not isinstance(parameters, Mapping):
            raise ValueError(f"its rope_parameters for {layer_type} are not a JSON object")
        if layer_type == FULL_ATTENTION:
            return {**parameters, **untyped, **self.rope_scaling}
        return dict(parameters)

    def layer_rope(self, index: int, sliding_theta: float) -> Rope:
        """The table of a layer's type. Sliding layers that name no `rope_theta` of their own take `sliding_theta`."""
        layer_type = self.layer_type(index)
        parameters = self.rope_parameters_of(layer_type)
        if layer_type == SLIDING_ATTENTION:
            parameters.setdefault("rope_theta", sliding_theta)
        return self.rope(parameters)

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        return SLIDING_ATTENTION if self.slides_by_default(index) else FULL_ATTENTION

    def window(self, index: int) -> int | None:
        """The sliding window of a layer, if it has one."""
        size = self._window_size(index)
        if not self.layer_types:
            return size if self.slides_by_default(index) else None
        if self.layer_types[index] != SLIDING_ATTENTION:
            return None
        if size is None:
            raise ValueError(f"its layer_types include {SLIDING_ATTENTION}, but it has no sliding_window")
        return size

    def slides_by_default(self, index: int) -> bool:
        """Whether a layer uses the window, in a config that has no `layer_types`."""
        return True

    def _window_size(self, index: int) -> int | None:
        if not self.use_sliding_window or not self.sliding_window:
            return None
        if isinstance(self.sliding_window, list):
            return self.sliding_window[index % len(self.sliding_window)] or None
        return self.sliding_window

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option, value in (self.model_extra or {}).items():
            if option in self.unread_fields:
                continue
            if option in NEUTRAL_OPTIONS and value != NEUTRAL_OPTIONS[option]:
                raise ValueError(f"its config has {option}={value!r}, which is not supported")
        return self

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        check_heads(self.heads)
        return self

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        unknown = set(self.layer_types) - self.known_layer_types
        if unknown:
            raise ValueError(f"its layer_types include {sorted(unknown)}, which are not supported")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"it has {len(self.layer_types)} layer_types for {self.num_hidden_layers} layers")
        return self


def check_heads(heads: Heads) -> None:
    if heads.query % heads.kv:
        raise ValueError(f"its {heads.query} heads cannot be shared among {heads.kv} KV heads")
    if not 0 < heads.dim <= MAX_HEAD_DIM:
        raise ValueError(f"its heads have {quoted(heads.dim)} values each, where 1 to {MAX_HEAD_DIM} are supported")
