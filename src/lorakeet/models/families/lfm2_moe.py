"""LFM2-MoE: LFM2's mixers, and experts in the place of all MLPs but the first few."""

from typing import ClassVar

from pydantic import NonNegativeInt

from lorakeet.kernels.mixture import Routing
from lorakeet.models.architecture import Architecture
from lorakeet.models.families import lfm2
from lorakeet.models.family import Family, Gguf
from lorakeet.models.mixture_config import ChosenCount, MixtureConfig
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Experts, GatedMLP, Layer, Residual, Router

SUM_EPS = 1e-6


class Config(MixtureConfig, lfm2.Config):
    default_experts: ClassVar[int] = 32

    hidden_size: Size = 2048
    intermediate_size: Size = 7168
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    moe_intermediate_size: Size = 1792
    num_dense_layers: NonNegativeInt = 2
    num_experts_per_tok: ChosenCount = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size  # transformers does not adjust it for this family.


def mlp(config: Config, index: int) -> Experts | GatedMLP:
    if index < config.num_dense_layers:
        return lfm2.mlp(config)
    routing = Routing(
        chosen=config.num_experts_per_tok,
        by_sigmoid=True,
        normalises=config.norm_topk_prob,
        eps=SUM_EPS,
        scale=config.routed_scaling_factor,
    )
    router = Router("gate", routing, choice_bias_name="expert_bias" if config.use_expert_bias else None)
    return Experts("feed_forward", config.experts, config.moe_intermediate_size, router)


def layer(config: Config, index: int) -> Layer:
    return [
        Residual(config.norm("operator_norm"), lfm2.mixer(config, index)),
        Residual(config.norm("ffn_norm"), mlp(config, index)),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("embedding_norm"), logit_scale=config.logit_scale)


FAMILY = Family(
    model_types=("lfm2_moe",), class_prefixes=("Lfm2Moe",), config=Config, describe=describe, gguf=Gguf("lfm2moe")
)
