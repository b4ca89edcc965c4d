"""OLMo 2, which normalises a branch's output and not its input, and all heads of q, and of k, together."""

from typing import ClassVar

from pydantic import NonNegativeFloat

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual
from lorakeet.models.rope import Rope


class Config(DecoderConfig):
    unread_fields: ClassVar[frozenset[str]] = frozenset({"sliding_window", "layer_types"})

    vocab_size: Size = 50_304
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    rms_norm_eps: NonNegativeFloat = 1e-5
    hidden_act: ActivationName = "silu"
    attention_bias: bool = False


def layer(config: Config, rope: Rope, window: int | None) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=rope,
        window=window,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        q_norm=config.norm("q_norm"),
        k_norm=config.norm("k_norm"),
        norms_span_heads=True,
    )
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act])
    return [
        Residual(None, attention, config.norm("post_attention_layernorm")),
        Residual(None, mlp, config.norm("post_feedforward_layernorm")),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, config.rope(), window=None)] * config.num_hidden_layers
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(model_types=("olmo2",), class_prefixes=("Olmo2",), config=Config, describe=describe, gguf=Gguf("olmo2"))
