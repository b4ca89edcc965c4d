"""gpt-oss, whose attention has sinks and slides in every other layer, and whose experts have biases and a clamp."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from lorakeet.kernels.mixture import Clamp, Routing
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import DecoderConfig, Windows
from lorakeet.models.family import Family, Gguf
from lorakeet.models.mixture_config import ChosenCount, MixtureConfig
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, Experts, Layer, Residual, Router

DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class Config(MixtureConfig, DecoderConfig):
    default_rope_theta: ClassVar[float] = 150_000
    default_experts: ClassVar[int] = 128

    vocab_size: Size = 201_088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: HeadCount = 64
    num_key_value_heads: NonNegativeInt | None = 8
    head_dim: NonNegativeInt | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: NonNegativeFloat = 1e-5
    sliding_window: Windows = 128
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = True
    num_experts_per_tok: ChosenCount = 4
    swiglu_limit: PositiveFloat = 7
    swiglu_alpha: PositiveFloat = 1.702

    @property
    def given_rope(self) -> dict[str, Any]:
        return super().given_rope or DEFAULT_ROPE

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0


def layer(config: Config, index: int) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.rope(),
        window=config.window(index),
        sinks_name="sinks",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    experts = Experts(
        "mlp",
        config.experts,
        config.intermediate_size,
        Router("router", Routing(chosen=config.num_experts_per_tok), bias=True),
        bias=True,
        clamp=Clamp(config.swiglu_limit, config.swiglu_alpha),
        interleaved=True,
        stored_transposed=True,
    )
    return [
        Residual(config.norm("input_layernorm"), attention),
        Residual(config.norm("post_attention_layernorm"), experts),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(
    model_types=("gpt_oss",), class_prefixes=("GptOss",), config=Config, describe=describe, gguf=Gguf("gpt-oss")
)
