"""LFM2-VL: a SigLIP2 tower and a projector, in front of LFM2."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeFloat, model_validator

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS
from lorakeet.models.families import lfm2
from lorakeet.models.family import Family
from lorakeet.models.multimodal import with_wrappers_head
from lorakeet.models.options import HeadCount, LayerCount, Options, Size
from lorakeet.models.parts import MLP, Attention, Heads, Layer, LayerNorm, Residual
from lorakeet.models.tiling import ImageTokens, Tiling
from lorakeet.models.vision import Vision

Gelu = Literal["gelu", "gelu_pytorch_tanh", "gelu_new"]

IMAGE_TOKENS = ImageTokens(
    placeholder="<image>",
    start="<|image_start|>",
    tile="<|img_row_{row}_col_{column}|>",
    thumbnail="<|img_thumbnail|>",
    end="<|image_end|>",
)
PROJECTOR_EPS = 1e-5


class TextConfig(lfm2.Config):
    model_type: Literal["lfm2"] = "lfm2"


class TowerConfig(Options):
    model_type: Literal["siglip2_vision_model"] = "siglip2_vision_model"
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: HeadCount = 12
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: NonNegativeFloat = 1e-6
    num_channels: Literal[3] = 3
    num_patches: Size = 256
    patch_size: Size = 16

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"its tower's {self.num_attention_heads} heads do not divide its hidden_size")
        return self


class Config(Options):
    architectures: tuple[str, ...] = ()
    text_config: TextConfig
    vision_config: TowerConfig
    image_processor: Mapping[str, Any] = {}
    tie_word_embeddings: bool | None = Field(
        None, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    vision_feature_layer: int = -1
    downsample_factor: Size = 2
    projector_hidden_size: Size = 2560
    projector_hidden_act: Gelu = "gelu"
    projector_bias: bool = True
    projector_use_layernorm: bool = True


def tower_layer(tower: TowerConfig) -> Layer:
    count = tower.num_attention_heads
    attention = Attention(
        "self_attn",
        Heads(query=count, kv=count, dim=tower.hidden_size // count),
        rope=None,
        causal=False,
        qkv_bias=True,
        output_bias=True,
        output_name="out_proj",
    )
    mlp = MLP("mlp", tower.intermediate_size, ACTIVATIONS[tower.hidden_act], up_name="fc1", down_name="fc2", bias=True)
    return [
        Residual(LayerNorm("layer_norm1", tower.layer_norm_eps), attention),
        Residual(LayerNorm("layer_norm2", tower.layer_norm_eps), mlp),
    ]


def tower_depth(config: Config) -> int:
    """How many of the tower's layers run."""
    layers = config.vision_config.num_hidden_layers
    last = config.vision_feature_layer
    if not -layers <= last < layers:
        raise ValueError(f"its vision_feature_layer, {last}, is not one of the tower's {layers} layers")
    return last % layers + 1


def tiling(config: Config) -> Tiling:
    """A model without processor files keeps their settings in its config."""
    settings = config.image_processor or config.model_extra or {}
    needed = {"downsample_factor": config.downsample_factor, "encoder_patch_size": config.vision_config.patch_size}
    for name, value in needed.items():
        if settings.get(name) not in (None, value):
            raise ValueError(f"its processor has {name}={settings[name]}, but its model needs {value}")
    return Tiling.read({**settings, **needed, "tokens": IMAGE_TOKENS}, subject="processor")


def vision(config: Config) -> Vision:
    tower = config.vision_config
    if math.isqrt(tower.num_patches) ** 2 != tower.num_patches:
        raise ValueError(f"its tower's num_patches, {tower.num_patches}, is not a square")
    depth = tower_depth(config)
    skipped_layers = [f"encoder.layers.{index}" for index in range(depth, tower.num_hidden_layers)]
    projector = MLP(
        "",
        config.projector_hidden_size,
        ACTIVATIONS[config.projector_hidden_act],
        up_name="linear_1",
        down_name="linear_2",
        bias=config.projector_bias,
        output_size=config.text_config.hidden_size,
    )
    return Vision(
        tiling=tiling(config),
        tower_path="model.vision_tower",
        width=tower.hidden_size,
        patch_embedding_name="embeddings.patch_embedding",
        position_embedding_name="embeddings.position_embedding",
        positions=tower.num_patches,
        layers_name="encoder.layers",
        layers=[tower_layer(tower)] * depth,
        final_norm=LayerNorm("post_layernorm", tower.layer_norm_eps),
        unused_names=["head", *skipped_layers],
        projector_path="model.multi_modal_projector",
        projector_norm=LayerNorm("layer_norm", PROJECTOR_EPS) if config.projector_use_layernorm else None,
        projector=projector,
    )


def describe(config: Config) -> Architecture:
    text = with_wrappers_head(config.text_config, config.architectures, config.tie_word_embeddings)
    return replace(lfm2.describe(text), vision=vision(config))


FAMILY = Family(
    model_types=("lfm2_vl", "lfm2-vl"),
    class_prefixes=("Lfm2Vl",),
    config=Config,
    describe=describe,
    reads_images=True,
)
