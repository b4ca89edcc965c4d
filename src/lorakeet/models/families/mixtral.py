"""Mixtral: Mistral's attention, and experts in the place of every MLP."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt

from lorakeet.kernels.mixture import Routing
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.mixture_config import ChosenCount, MixtureConfig
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, Experts, Layer, Residual, Router


class Config(MixtureConfig, DecoderConfig):
    default_rope_theta: ClassVar[float] = 1_000_000
    default_experts: ClassVar[int] = 8

    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 14_336
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    num_key_value_heads: NonNegativeInt | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: NonNegativeFloat = 1e-5
    hidden_act: Literal["silu", "swish"] = "silu"
    num_experts_per_tok: ChosenCount = 2


def layer(config: Config, index: int) -> Layer:
    attention = Attention("self_attn", config.heads, rope=config.rope(), window=config.window(index))
    router = Router("gate", Routing(chosen=config.num_experts_per_tok))
    experts = Experts("mlp", config.experts, config.intermediate_size, router)
    return [
        Residual(config.norm("input_layernorm"), attention),
        Residual(config.norm("post_attention_layernorm"), experts),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(
    model_types=("mixtral",),
    class_prefixes=("Mixtral",),
    config=Config,
    describe=describe,
    gguf=Gguf("llama", interleaved=True),
)
