"""Qwen3.5, which mixes tokens by a gated DeltaNet in three layers of four, and by gated attention in the fourth."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, FULL_ATTENTION, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, HeadDim, LayerCount, Size
from lorakeet.models.parts import Attention, GatedDeltaNet, GatedMLP, Layer, Residual, RMSNorm
from lorakeet.models.parts.recurrent import MAX_CONV_WIDTH

UNUSED_PATHS = ("model.visual", "model.mtp")  # the wrapper's tower, and layers that predict further tokens
# These share the frequencies out among an image's three axes, on all of which text has the same position.
IMAGE_ROPE_PARAMETERS = {"mrope_section", "mrope_interleaved"}


class Config(DecoderConfig):
    known_layer_types: ClassVar[set[str]] = {FULL_ATTENTION, "linear_attention"}
    unread_fields: ClassVar[frozenset[str]] = frozenset({"sliding_window"})

    model_type: Literal["qwen3_5_text"] = "qwen3_5_text"
    vocab_size: Size = 248_320
    hidden_size: Size = 4096
    intermediate_size: Size = 12_288
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 16
    num_key_value_heads: NonNegativeInt | None = 4
    head_dim: NonNegativeInt | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: PositiveFloat | None = 0.25
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"  # of the DeltaNet
    full_attention_interval: LayerCount = 4
    linear_conv_kernel_dim: int = Field(4, ge=1, le=MAX_CONV_WIDTH)
    linear_key_head_dim: HeadDim = 128
    linear_value_head_dim: HeadDim = 128
    linear_num_key_heads: HeadCount = 16
    linear_num_value_heads: HeadCount = 32

    def attends(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == FULL_ATTENTION
        return (index + 1) % self.full_attention_interval == 0

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.rms_norm_eps, offset=1)

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("its linear_num_value_heads is not a multiple of its linear_num_key_heads")
        return self


def attention(config: Config) -> Attention:
    rope = {name: value for name, value in config.given_rope.items() if name not in IMAGE_ROPE_PARAMETERS}
    return Attention(
        "self_attn",
        config.heads,
        rope=config.rope(rope),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        q_norm=config.norm("q_norm"),
        k_norm=config.norm("k_norm"),
        gated=True,
    )


def delta_net(config: Config) -> GatedDeltaNet:
    return GatedDeltaNet(
        "linear_attn",
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        norm=RMSNorm("norm", config.rms_norm_eps),  # This one alone has no offset.
    )


def mixer(config: Config, index: int) -> Attention | GatedDeltaNet:
    return attention(config) if config.attends(index) else delta_net(config)


def layer(config: Config, index: int) -> Layer:
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act])
    return [
        Residual(config.norm("input_layernorm"), mixer(config, index)),
        Residual(config.norm("post_attention_layernorm"), mlp),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"), unused_paths=UNUSED_PATHS)


FAMILY = Family(
    model_types=("qwen3_5_text",),
    class_prefixes=("Qwen3_5For", "Qwen3_5Text"),
    config=Config,
    describe=describe,
    gguf=Gguf("qwen35"),
)
