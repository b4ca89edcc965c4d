"""Gemma 2, with a norm on each side of both branches, and softcaps on its scores and its logits."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, ActivationName, DecoderConfig, Windows
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual, RMSNorm


class GemmaConfig(DecoderConfig):
    """What Gemma 2, 3 and 4 have in common."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: HeadCount = 8
    num_key_value_heads: NonNegativeInt | None = 4
    head_dim: NonNegativeInt | None = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: Windows = 4096
    final_logit_softcapping: PositiveFloat | None = None

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.rms_norm_eps, offset=1)


class Config(GemmaConfig):
    vocab_size: Size = 256_000
    max_position_embeddings: Size = 8192
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30
    use_bidirectional_attention: Literal[False] = False

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0


def blocks(config: GemmaConfig, attention: Attention, mlp_size: int) -> list[Residual]:
    mlp = GatedMLP("mlp", mlp_size, ACTIVATIONS[config.hidden_activation])
    return [
        Residual(config.norm("input_layernorm"), attention, config.norm("post_attention_layernorm")),
        Residual(config.norm("pre_feedforward_layernorm"), mlp, config.norm("post_feedforward_layernorm")),
    ]


def decoder(config: GemmaConfig, layers: list[Layer]) -> Architecture:
    return Architecture(
        config,
        layers,
        final_norm=config.norm("norm"),
        embedding_scale=config.hidden_size**0.5,
        embedding_scale_is_rounded=True,
        logit_softcap=config.final_logit_softcapping,
    )


def layer(config: Config, index: int) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.rope(),
        window=config.window(index),
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    return blocks(config, attention, config.intermediate_size)


def describe(config: Config) -> Architecture:
    return decoder(config, [layer(config, index) for index in range(config.num_hidden_layers)])


FAMILY = Family(
    model_types=("gemma2",),
    class_prefixes=("Gemma2",),
    config=Config,
    describe=describe,
    gguf=Gguf("gemma2"),
)
