"""Phi-3 and Phi-4, which store q, k and v as one module, and gate and up as another."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeFloat

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual
from lorakeet.models.rope import Rope

OLDER_NAMES_OF_LONGROPE = ("su", "yarn")


class Config(DecoderConfig):
    vocab_size: Size = 32_064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    rms_norm_eps: NonNegativeFloat = 1e-5
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    hidden_act: ActivationName = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False


def rope(config: Config) -> Rope:
    parameters = config.given_rope
    if (parameters.get("rope_type") or parameters.get("type")) in OLDER_NAMES_OF_LONGROPE:
        parameters["rope_type"] = "longrope"
    table = config.rope(parameters)
    return replace(table, restarts=table.long_divisors is not None)


def layer(config: Config, index: int) -> Layer:
    attention = Attention("self_attn", config.heads, rope=rope(config), window=config.window(index), stored_fused=True)
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act], stored_fused=True)
    return [
        Residual(config.norm("input_layernorm"), attention),
        Residual(config.norm("post_attention_layernorm"), mlp),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(model_types=("phi3",), class_prefixes=("Phi3",), config=Config, describe=describe, gguf=Gguf("phi3"))
