"""Qwen3, whose attention normalises each head of q and k before RoPE."""

from typing import Literal

from pydantic import NonNegativeInt

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, DecoderConfig, Windows
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual


class Config(DecoderConfig):
    vocab_size: Size = 151_936
    hidden_size: Size = 4096
    intermediate_size: Size = 22_016
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    num_key_value_heads: NonNegativeInt | None = 32
    head_dim: NonNegativeInt | None = 128
    max_position_embeddings: Size = 32_768
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    is_causal: bool = True
    use_sliding_window: bool = False
    sliding_window: Windows = 4096
    max_window_layers: int = 28

    def slides_by_default(self, index: int) -> bool:
        return index >= self.max_window_layers


def attention(config: Config, index: int) -> Attention:
    return Attention(
        "self_attn",
        config.heads,
        rope=config.rope(),
        causal=config.is_causal,
        window=config.window(index),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        q_norm=config.norm("q_norm"),
        k_norm=config.norm("k_norm"),
    )


def layer(config: Config, index: int) -> Layer:
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act])
    return [
        Residual(config.norm("input_layernorm"), attention(config, index)),
        Residual(config.norm("post_attention_layernorm"), mlp),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(
    model_types=("qwen3",),
    class_prefixes=("Qwen3For", "Qwen3Model"),
    config=Config,
    describe=describe,
    gguf=Gguf("qwen3"),
)
