"""The text half of Qwen3.5-MoE's multimodal checkpoints."""

from lorakeet.models.architecture import Architecture
from lorakeet.models.families import qwen3_5_moe_text
from lorakeet.models.family import Family
from lorakeet.models.multimodal import WrapperConfig


class Config(WrapperConfig):
    text_config: qwen3_5_moe_text.Config


def describe(config: Config) -> Architecture:
    return config.text_half(qwen3_5_moe_text.describe(config.applied_to(config.text_config)))


FAMILY = Family(
    model_types=("qwen3_5_moe",), class_prefixes=("Qwen3_5MoeFor", "Qwen3_5MoeModel"), config=Config, describe=describe
)
