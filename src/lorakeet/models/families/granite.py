"""Granite: Llama's layers, with a multiplier on the embedding, the scores, each branch and the logits."""

from typing import ClassVar

from pydantic import PositiveFloat

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual


class Config(DecoderConfig):
    unread_fields: ClassVar[frozenset[str]] = frozenset({"sliding_window", "layer_types"})

    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    hidden_act: ActivationName = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1  # It divides.


def layer(config: Config) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.rope(),
        scale=config.attention_multiplier,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act], bias=config.mlp_bias)
    return [
        Residual(config.norm("input_layernorm"), attention, scale=config.residual_multiplier),
        Residual(config.norm("post_attention_layernorm"), mlp, scale=config.residual_multiplier),
    ]


def describe(config: Config) -> Architecture:
    return Architecture(
        config,
        [layer(config)] * config.num_hidden_layers,
        final_norm=config.norm("norm"),
        embedding_scale=config.embedding_multiplier,
        scales_given_embeddings=True,
        logit_scale=1 / config.logits_scaling,
    )


FAMILY = Family(
    model_types=("granite",),
    class_prefixes=("GraniteFor", "GraniteModel"),
    config=Config,
    describe=describe,
    gguf=Gguf("granite", interleaved=True),
)
