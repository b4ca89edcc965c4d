"""OLMo 3: OLMo 2's layers, of which three in four slide. Only the others' RoPE is scaled."""

from typing import ClassVar

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import SLIDING_ATTENTION, Windows
from lorakeet.models.families import olmo2
from lorakeet.models.family import Family, Gguf
from lorakeet.models.rope import Rope

FULL_LAYER_INTERVAL = 4


class Config(olmo2.Config):
    default_rope_theta: ClassVar[float] = 500_000
    unread_fields: ClassVar[frozenset[str]] = frozenset()

    sliding_window: Windows = 4096

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % FULL_LAYER_INTERVAL != 0

    def layer_rope(self, index: int) -> Rope:
        layer_type = self.layer_type(index)
        parameters = self.rope_parameters_of(layer_type)
        if layer_type == SLIDING_ATTENTION:
            # As in transformers, a `rope_theta` that names no layer type is only the full layers'.
            parameters.setdefault("rope_theta", self.default_rope_theta)
        return self.rope(parameters)


def describe(config: Config) -> Architecture:
    indices = range(config.num_hidden_layers)
    layers = [olmo2.layer(config, config.layer_rope(index), config.window(index)) for index in indices]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(model_types=("olmo3",), class_prefixes=("Olmo3",), config=Config, describe=describe, gguf=Gguf("olmo2"))
