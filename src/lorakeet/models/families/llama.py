"""Llama, with the options of the many models that were converted to its layout."""

from typing import Any, Literal

from pydantic import model_validator

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, DecoderConfig
from lorakeet.models.family import Family, Gguf
from lorakeet.models.parts import Attention, GatedMLP, Layer, Residual


class Config(DecoderConfig):
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    bias: bool = False  # another name for attention_bias
    qkv_bias: bool | None = None  # It overrides both for q, k and v.
    mlp_bias: bool = False
    is_causal: bool = True
    logit_scale: float = 1

    @property
    def has_output_bias(self) -> bool:
        return self.attention_bias or self.bias

    @property
    def has_qkv_bias(self) -> bool:
        if self.qkv_bias is None:
            return self.attention_bias or self.bias
        return self.qkv_bias

    @model_validator(mode="before")
    @classmethod
    def _prefer_interleaved_windows(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = dict(fields)
        interleaved = fields.pop("interleaved_sliding_window", None)
        if interleaved:
            fields["sliding_window"] = interleaved
        return fields


def layer(config: Config, index: int) -> Layer:
    attention = Attention(
        "self_attn",
        config.heads,
        rope=config.rope(),
        causal=config.is_causal,
        window=config.window(index),
        qkv_bias=config.has_qkv_bias,
        output_bias=config.has_output_bias,
    )
    mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_act], bias=config.mlp_bias)
    return [
        Residual(config.norm("input_layernorm"), attention),
        Residual(config.norm("post_attention_layernorm"), mlp),
    ]


def describe(config: Config) -> Architecture:
    layers = [layer(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config, layers, final_norm=config.norm("norm"), logit_scale=config.logit_scale)


FAMILY = Family(
    model_types=("llama",),
    class_prefixes=("Llama",),
    config=Config,
    describe=describe,
    gguf=Gguf("llama", interleaved=True),
)
