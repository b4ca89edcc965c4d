"""Qwen3-MoE: Qwen3's attention, and experts in the place of most MLPs."""

from typing import ClassVar

from pydantic import NonNegativeInt

from lorakeet.kernels.mixture import Routing
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS
from lorakeet.models.families import qwen3
from lorakeet.models.family import Family, Gguf
from lorakeet.models.mixture_config import ChosenCount, MixtureConfig
from lorakeet.models.options import LayerCount, Size
from lorakeet.models.parts import Experts, GatedMLP, Layer, Residual, Router


class Config(MixtureConfig, qwen3.Config):
    default_experts: ClassVar[int] = 128

    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: NonNegativeInt | None = 4
    head_dim: NonNegativeInt | None = None
    moe_intermediate_size: Size = 768
    num_experts_per_tok: ChosenCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: LayerCount = 1
    mlp_only_layers: tuple[int, ...] = ()

    def slides_by_default(self, index: int) -> bool:
        return True  # transformers reads no max_window_layers for this family.

    def is_sparse(self, index: int) -> bool:
        return index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0


def mlp(config: Config, index: int) -> Experts | GatedMLP:
    if not config.is_sparse(index):
        return GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act])
    routing = Routing(chosen=config.num_experts_per_tok, normalises=config.norm_topk_prob)
    return Experts("mlp", config.experts, config.moe_intermediate_size, Router("gate", routing))


def layer(config: Config, index: int) -> Layer:
    return [
        Residual(config.norm("input_layernorm"), qwen3.attention(config, index)),
        Residual(config.norm("post_attention_layernorm"), mlp(config, index)),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(
    model_types=("qwen3_moe",), class_prefixes=("Qwen3Moe",), config=Config, describe=describe, gguf=Gguf("qwen3moe")
)
