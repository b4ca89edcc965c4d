"""OLMo 3: OLMo 2's layers, of which three in four slide. Only the others' RoPE is scaled."""

from typing import ClassVar

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import Windows
from lorakeet.models.families import olmo2
from lorakeet.models.family import Family, Gguf
from lorakeet.models.parts import Layer

FULL_LAYER_INTERVAL = 4


class Config(olmo2.Config):
    default_rope_theta: ClassVar[float] = 500_000
    unread_fields: ClassVar[frozenset[str]] = frozenset()

    sliding_window: Windows = 4096

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % FULL_LAYER_INTERVAL != 0


def layer(config: Config, index: int) -> Layer:
    # As in transformers, a `rope_theta` that names no layer type is only the full layers'.
    rope = config.layer_rope(index, sliding_theta=config.default_rope_theta)
    return olmo2.layer(config, rope, config.window(index))


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(model_types=("olmo3",), class_prefixes=("Olmo3",), config=Config, describe=describe, gguf=Gguf("olmo2"))
