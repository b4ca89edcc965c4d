"""SmolLM3: Llama's layers, of which some have no RoPE."""

from typing import ClassVar, Self

from pydantic import NonNegativeInt, model_validator

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import HeadCount, LayerCount, Size
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual


class Config(DecoderConfig):
    default_rope_theta: ClassVar[float] = 2_000_000

    vocab_size: Size = 128_256
    hidden_size: Size = 2048
    intermediate_size: Size = 11_008
    num_hidden_layers: LayerCount = 36
    num_attention_heads: HeadCount = 16
    num_key_value_heads: NonNegativeInt | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    hidden_act: ActivationName = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    no_rope_layers: tuple[bool, ...] | None = None  # In spite of its name, it is true where a layer has RoPE.
    no_rope_layer_interval: LayerCount = 4

    def rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return self.no_rope_layers[index]

    def slides_by_default(self, index: int) -> bool:
        return not self.rotates(index)

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"it has {len(self.no_rope_layers)} no_rope_layers for {self.num_hidden_layers} layers")
        return self


def layer(config: Config, index: int) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.rope() if config.rotates(index) else None,
        window=config.window(index),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act], bias=config.mlp_bias)
    return [
        Residual(config.norm("input_layernorm"), attention),
        Residual(config.norm("post_attention_layernorm"), mlp),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"))


FAMILY = Family(
    model_types=("smollm3",),
    class_prefixes=("SmolLM3",),
    config=Config,
    describe=describe,
    gguf=Gguf("smollm3", interleaved=True),
)
