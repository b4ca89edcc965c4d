"""Qwen2 and Qwen2.5: Llama's layers, with biases on q, k and v."""

from lorakeet.models.config import Windows
from lorakeet.models.families import llama
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import Size


class Config(llama.Config):
    max_position_embeddings: Size = 32_768
    qkv_bias: bool | None = True
    use_sliding_window: bool = False
    sliding_window: Windows = 4096
    max_window_layers: int = 28

    @property
    def has_output_bias(self) -> bool:
        return False

    def slides_by_default(self, index: int) -> bool:
        return index >= self.max_window_layers


FAMILY = Family(
    model_types=("qwen2",),
    class_prefixes=("Qwen2For", "Qwen2Model"),
    config=Config,
    describe=llama.describe,
    gguf=Gguf("qwen2"),
)
