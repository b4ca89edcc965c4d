"""Gemma 3: Gemma 2's layers, mostly sliding, with norms on q and k and a RoPE table for each type of layer."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PositiveFloat

from lorakeet.models.architecture import Architecture
from lorakeet.models.families import gemma2
from lorakeet.models.family import Family, Gguf
from lorakeet.models.options import LayerCount, Size
from lorakeet.models.parts import Attention, Layer

TOWERS = ("model.vision_tower", "model.multi_modal_projector")  # of the checkpoints that wrap it


class Config(gemma2.GemmaConfig):
    default_rope_theta: ClassVar[float] = 1_000_000
    unread_fields: ClassVar[frozenset[str]] = frozenset({"attn_logit_softcapping"})

    model_type: Literal["gemma3_text"] = "gemma3_text"
    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    query_pre_attn_scalar: PositiveFloat = 256
    rope_local_base_freq: PositiveFloat = 10_000
    sliding_window_pattern: LayerCount = 6
    use_bidirectional_attention: bool = False

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def window(self, index: int) -> int | None:
        size = super().window(index)
        if size and self.use_bidirectional_attention:
            return size // 2  # on each side
        return size


def layer(config: Config, index: int) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.layer_rope(index, sliding_theta=config.rope_local_base_freq),
        causal=not config.use_bidirectional_attention,
        window=config.window(index),
        scale=config.query_pre_attn_scalar**-0.5,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        q_norm=config.norm("q_norm"),
        k_norm=config.norm("k_norm"),
    )
    return gemma2.blocks(config, attention, config.intermediate_size)


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return replace(gemma2.decoder(config, layers), embedding_scales_itself=True, unused_paths=TOWERS)


FAMILY = Family(
    model_types=("gemma3_text",),
    class_prefixes=("Gemma3For", "Gemma3Text"),
    config=Config,
    describe=describe,
    gguf=Gguf("gemma3"),
)
