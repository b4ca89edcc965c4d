"""The text half of Mistral 3's multimodal checkpoints, whose decoder is Mistral or Ministral 3."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from lorakeet.common.errors import quoted
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import DecoderConfig
from lorakeet.models.families import ministral3, mistral
from lorakeet.models.family import Family
from lorakeet.models.multimodal import WrapperConfig


class Config(WrapperConfig):
    text_config: mistral.Config | ministral3.Config
    tie_word_embeddings: bool = True

    @field_validator("text_config", mode="plain")
    @classmethod
    def _read_by_model_type(cls, fields: Any) -> DecoderConfig:
        if not isinstance(fields, Mapping):
            raise ValueError("its text_config is not a JSON object")
        model_type = fields.get("model_type", "mistral")
        for family in (mistral.FAMILY, ministral3.FAMILY):
            if model_type in family.model_types:
                return family.config.read(fields, subject="text_config")
        raise ValueError(f"its text_config has the model_type {quoted(model_type)}; supported: mistral, ministral3")


def describe(config: Config) -> Architecture:
    text = config.text_config
    if isinstance(text, ministral3.Config):
        return config.text_half(ministral3.describe(config.applied_to(text)))
    return config.text_half(mistral.describe(config.applied_to(text)))


FAMILY = Family(
    model_types=("mistral3",),
    class_prefixes=("Mistral3",),
    config=Config,
    describe=describe,
    consolidated_names=mistral.CONSOLIDATED_NAMES,
)
