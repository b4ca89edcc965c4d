"""The text half of Gemma 3's multimodal checkpoints."""

from dataclasses import replace
from typing import ClassVar

from lorakeet.models.architecture import Architecture
from lorakeet.models.families import gemma3_text
from lorakeet.models.family import Family
from lorakeet.models.multimodal import WrapperConfig


class TextConfig(gemma3_text.Config):
    # The head is the wrapper's, which has no softcap.
    unread_fields: ClassVar[frozenset[str]] = gemma3_text.Config.unread_fields | {"final_logit_softcapping"}


class Config(WrapperConfig):
    text_config: TextConfig
    tie_word_embeddings: bool = True


def describe(config: Config) -> Architecture:
    decoder = gemma3_text.describe(config.applied_to(config.text_config))
    return config.text_half(replace(decoder, logit_softcap=None))


FAMILY = Family(model_types=("gemma3",), class_prefixes=("Gemma3For", "Gemma3Model"), config=Config, describe=describe)
