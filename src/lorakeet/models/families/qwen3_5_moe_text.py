"""Qwen3.5-MoE: Qwen3.5's mixers, and in every layer routed experts beside a shared one."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt

from lorakeet.kernels.mixture import Routing
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS
from lorakeet.models.families import qwen3_5_text
from lorakeet.models.family import Family, Gguf
from lorakeet.models.mixture_config import ChosenCount, MixtureConfig
from lorakeet.models.options import LayerCount, Size
from lorakeet.models.parts import Experts, GatedMLP, Layer, Residual, Router


class Config(MixtureConfig, qwen3_5_text.Config):
    default_experts: ClassVar[int] = 256
    unread_fields: ClassVar[frozenset[str]] = qwen3_5_text.Config.unread_fields

    model_type: Literal["qwen3_5_moe_text"] = "qwen3_5_moe_text"  # type: ignore[assignment]
    hidden_size: Size = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: NonNegativeInt | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts_per_tok: ChosenCount = 8


def layer(config: Config, index: int) -> Layer:
    experts = Experts(
        "mlp",
        config.experts,
        config.moe_intermediate_size,
        Router("gate", Routing(chosen=config.num_experts_per_tok)),
        shared=GatedMLP("shared_expert", config.shared_expert_intermediate_size, ACTIVATIONS[config.hidden_act]),
    )
    return [
        Residual(config.norm("input_layernorm"), qwen3_5_text.mixer(config, index)),
        Residual(config.norm("post_attention_layernorm"), experts),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"), unused_paths=qwen3_5_text.UNUSED_PATHS)


FAMILY = Family(
    model_types=("qwen3_5_moe_text",),
    class_prefixes=("Qwen3_5MoeFor", "Qwen3_5MoeText"),
    config=Config,
    describe=describe,
    gguf=Gguf("qwen35moe"),
)
