"""Ministral 3: Mistral's layers, with queries that grow with the logarithm of their position."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from lorakeet.models.families import mistral
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Options, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, QueryScale, Residual

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class QueryScaling(Options):
    beta: float = Field(0, validation_alias=AliasChoices("beta", "llama_4_scaling_beta"))
    original_max_position_embeddings: Size


class Config(DecoderConfig):
    model_type: Literal["ministral3"] = "ministral3"
    vocab_size: Size = 131_072
    hidden_size: Size = 4096
    intermediate_size: Size = 14_336
    num_hidden_layers: LayerCount = 34
    num_attention_heads: HeadCount = 32
    num_key_value_heads: NonNegativeInt | None = 8
    head_dim: NonNegativeInt | None = 128
    rms_norm_eps: NonNegativeFloat = 1e-5
    max_position_embeddings: Size = 262_144
    hidden_act: ActivationName = "silu"
    llama_4_scaling: QueryScaling | None = None


def query_scale(config: Config, rope: Mapping[str, Any]) -> QueryScale | None:
    """transformers keeps it among the RoPE parameters, and Mistral's own format apart from them."""
    scaling = config.llama_4_scaling or QueryScaling.read(
        {"original_max_position_embeddings": config.max_position_embeddings, **rope}, subject="RoPE"
    )
    if not scaling.beta:
        return None
    return QueryScale(scaling.beta, period=scaling.original_max_position_embeddings)


def layer(config: Config, index: int) -> Layer:
    given = config.given_rope or DEFAULT_ROPE
    rope = {name: value for name, value in given.items() if name != "llama_4_scaling_beta"}
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.rope(rope),
        window=config.window(index),
        query_scale=query_scale(config, given),
    )
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act])
    return [
        Residual(config.norm("input_layernorm"), attention),
        Residual(config.norm("post_attention_layernorm"), mlp),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"), unused_paths=mistral.TOWERS)


FAMILY = Family(
    model_types=("ministral3",),
    class_prefixes=("Ministral3",),
    config=Config,
    describe=describe,
    gguf=Gguf("mistral3", interleaved=True),
    consolidated_names=mistral.CONSOLIDATED_NAMES,
)
