"""LFM2, which mixes tokens by a short convolution in most layers, and by attention in the others."""

from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt, model_validator

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, FULL_ATTENTION, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import MAX_SIZE, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual, RMSNorm, ShortConv
from lorakeet.models.parts.recurrent import MAX_CONV_WIDTH


class Config(DecoderConfig):
    default_rope_theta: ClassVar[float] = 1_000_000
    known_layer_types: ClassVar[set[str]] = {FULL_ATTENTION, "conv"}

    vocab_size: Size = 65_536
    intermediate_size: Size = Field(12_288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    num_key_value_heads: NonNegativeInt | None = 8
    max_position_embeddings: Size = 128_000
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    hidden_act: Literal["silu", "swish"] = "silu"
    norm_eps: NonNegativeFloat = 1e-5
    logit_scale: float = 1
    full_attn_idxs: list[int] | None = None
    conv_width: int = Field(3, ge=1, le=MAX_CONV_WIDTH, validation_alias="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = Field(1, gt=0, le=MAX_SIZE)
    block_multiple_of: Size = 256

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of

    def attends(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == FULL_ATTENTION
        return self.full_attn_idxs is None or index in self.full_attn_idxs

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.norm_eps)

    @model_validator(mode="after")
    def _check_mlp_size(self) -> Self:
        if not self.mlp_size:
            raise ValueError("its intermediate_size and block_ffn_dim_multiplier leave its MLPs no width")
        return self


def mixer(config: Config, index: int) -> Attention | ShortConv:
    if not config.attends(index):
        return ShortConv("conv", config.conv_width, bias=config.conv_bias)
    return Attention(
        "self_attn",
        config.heads,
        rope=config.rope(),
        q_norm=config.norm("q_layernorm"),
        k_norm=config.norm("k_layernorm"),
        output_name="out_proj",
    )


def mlp(config: Config) -> GatedMLP:
    return GatedMLP(
        "feed_forward",
        config.mlp_size,
        ACTIVATIONS[config.hidden_act],
        gate_name="w1",
        up_name="w3",
        fused_name="w13",
        down_name="w2",
    )


def layer(config: Config, index: int) -> Layer:
    return [
        Residual(config.norm("operator_norm"), mixer(config, index)),
        Residual(config.norm("ffn_norm"), mlp(config)),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("embedding_norm"), logit_scale=config.logit_scale)


FAMILY = Family(model_types=("lfm2",), class_prefixes=("Lfm2",), config=Config, describe=describe, gguf=Gguf("lfm2"))
