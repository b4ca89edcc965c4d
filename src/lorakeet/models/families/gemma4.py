"""The text half of Gemma 4's multimodal checkpoints."""

from lorakeet.models.architecture import Architecture
from lorakeet.models.families import gemma4_text
from lorakeet.models.family import Family
from lorakeet.models.multimodal import WrapperConfig


class Config(WrapperConfig):
    text_config: gemma4_text.Config
    tie_word_embeddings: bool = True


def describe(config: Config) -> Architecture:
    return config.text_half(gemma4_text.describe(config.applied_to(config.text_config)))


FAMILY = Family(
    model_types=("gemma4", "gemma4_unified"),
    class_prefixes=("Gemma4For", "Gemma4Model", "Gemma4UnifiedFor", "Gemma4UnifiedModel"),
    config=Config,
    describe=describe,
)
