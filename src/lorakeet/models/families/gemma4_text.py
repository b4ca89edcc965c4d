"""Gemma 4: larger heads in its full layers, keys and values that late layers share, and an input for each layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, model_validator

from lorakeet.models.architecture import Architecture, token_embedding
from lorakeet.models.config import ACTIVATIONS, FULL_ATTENTION, SLIDING_ATTENTION, Windows, check_heads
from lorakeet.models.families import gemma2
from lorakeet.models.family import Family, Gguf
from lorakeet.models.modules import Kind, Module
from lorakeet.models.options import MAX_SIZE, HeadCount, HeadDim, LayerCount, Options, Size
from lorakeet.models.parts import Attention, Heads, Layer, PerLayerGate, PerLayerInputs, Residual, RMSNorm

# Those of the checkpoints that wrap it.
TOWERS = ("model.vision_tower", "model.audio_tower", "model.embed_vision", "model.embed_audio", "model.vision_embedder")
FULL_LAYER_INTERVAL = 6
DEFAULT_ROPES = {
    SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": 10_000},
    FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}
# The decoder of the checkpoints that have no towers is the same, but for these defaults.
UNIFIED = "gemma4_unified_text"
UNIFIED_DEFAULTS = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144}


class LayerOverrides(Options):
    model_config = ConfigDict(extra="forbid")

    head_dim: HeadDim | None = None
    num_key_value_heads: HeadCount | None = None


class Config(gemma2.GemmaConfig):
    model_type: Literal["gemma4_text", "gemma4_unified_text"] = "gemma4_text"
    vocab_size: Size = 262_144
    num_hidden_layers: LayerCount = 30
    max_position_embeddings: Size = 131_072
    sliding_window: Windows = 512
    rope_parameters: Mapping[str, Any] = DEFAULT_ROPES
    use_bidirectional_attention: Literal["vision"] | None = None  # Text stays causal.
    enable_moe_block: Literal[False] = False

    attention_k_eq_v: bool = False
    per_layer_config: Mapping[int, LayerOverrides] | None = None
    # Configs from before `per_layer_config` have these two, for the full layers.
    global_head_dim: HeadDim = 512
    num_global_key_value_heads: HeadCount | None = None

    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int = Field(256, ge=0, le=MAX_SIZE)
    vocab_size_per_layer_input: int = Field(262_144, ge=0, le=MAX_SIZE)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.rms_norm_eps)

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % FULL_LAYER_INTERVAL != 0

    def layer_type(self, index: int) -> str:
        if index == self.num_hidden_layers - 1:  # whatever the config says
            return FULL_ATTENTION
        return super().layer_type(index)

    def layer_heads(self, index: int) -> Heads:
        overrides = self._overrides(index)
        heads = self.heads
        return Heads(heads.query, overrides.num_key_value_heads or heads.kv, overrides.head_dim or heads.dim)

    def kv_source(self, index: int) -> int | None:
        """Each of the last layers reads the keys and values of the last layer of its type that has its own."""
        first_sharing = self.num_hidden_layers - self.num_kv_shared_layers
        if index < first_sharing:
            return None
        layer_type = self.layer_type(index)
        for source in reversed(range(first_sharing)):
            if self.layer_type(source) == layer_type:
                return source
        raise ValueError(f"its num_kv_shared_layers leaves no {layer_type} layer with keys and values of its own")

    def _overrides(self, index: int) -> LayerOverrides:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(index, LayerOverrides())
        if self.layer_type(index) != FULL_ATTENTION:
            return LayerOverrides()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)

    @model_validator(mode="before")
    @classmethod
    def _with_unified_defaults(cls, fields: Any) -> Any:
        if isinstance(fields, Mapping) and fields.get("model_type") == UNIFIED:
            return {**UNIFIED_DEFAULTS, **fields}
        return fields

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        for index in self.per_layer_config or {}:
            if not 0 <= index < self.num_hidden_layers:
                raise ValueError(f"its per_layer_config names the layer {index}, which it does not have")
        for index in range(self.num_hidden_layers):
            check_heads(self.layer_heads(index))
            source = self.kv_source(index)
            if source is not None and self.layer_heads(source) != self.layer_heads(index):
                raise ValueError(f"its layer {index} reads the keys and values of layer {source}, but has other heads")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("its vocab_size_per_layer_input is less than its vocab_size")
        return self


def attention(config: Config, index: int) -> Attention:
    layer_type = config.layer_type(index)
    is_full = layer_type == FULL_ATTENTION
    heads = config.layer_heads(index)
    return Attention(
        "self_attn",
        heads,
        rope=config.rope(config.rope_parameters_of(layer_type), heads.dim),
        window=None if is_full else config.window(index),
        scale=1,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        q_norm=config.norm("q_norm"),
        k_norm=config.norm("k_norm"),
        v_norm_eps=config.rms_norm_eps,
        values_are_keys=config.attention_k_eq_v and is_full,
        kv_source=config.kv_source(index),
    )


def layer(config: Config, index: int) -> Layer:
    mlp_size = config.intermediate_size
    if config.use_double_wide_mlp and config.kv_source(index) is not None:
        mlp_size *= 2
    blocks = gemma2.blocks(config, attention(config, index), mlp_size)

    if config.hidden_size_per_layer_input:
        gate = PerLayerGate(
            index,
            config.hidden_size_per_layer_input,
            ACTIVATIONS[config.hidden_activation],
            gate_name="per_layer_input_gate",
            projection_name="per_layer_projection",
        )
        blocks.append(Residual(None, gate, config.norm("post_per_layer_input_norm")))
    blocks[-1] = replace(blocks[-1], sum_scale_name="layer_scalar")
    return blocks


def per_layer_inputs(config: Config) -> PerLayerInputs | None:
    width = config.hidden_size_per_layer_input
    if not width:
        return None
    all_layers = config.num_hidden_layers * width
    rows = config.vocab_size_per_layer_input
    return PerLayerInputs(
        width=width,
        embedding=token_embedding("model.embed_tokens_per_layer", config.vocab_size, rows=rows, width=all_layers),
        projection=Module("model.per_layer_model_projection", Kind.LINEAR, config.hidden_size, all_layers),
        norm=config.norm("per_layer_projection_norm"),
    )


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return replace(
        gemma2.decoder(config, layers),
        embedding_scales_itself=True,
        per_layer_inputs=per_layer_inputs(config),
        unused_paths=TOWERS,
    )


FAMILY = Family(
    model_types=("gemma4_text", UNIFIED),
    class_prefixes=("Gemma4For", "Gemma4Text", "Gemma4UnifiedFor", "Gemma4UnifiedText"),
    config=Config,
    describe=describe,
    gguf=Gguf("gemma4"),
)
