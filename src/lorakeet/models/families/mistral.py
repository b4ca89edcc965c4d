"""Mistral and Ministral: Llama's layers, with a sliding window by default."""

from dataclasses import replace

from pydantic import NonNegativeInt

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import Windows
from lorakeet.models.families import llama
from lorakeet.models.family import Family
from lorakeet.models.options import Size

TOWERS = ("model.vision_tower", "model.multi_modal_projector")  # of the checkpoints that wrap it


class Config(llama.Config):
    num_key_value_heads: NonNegativeInt | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Windows = 4096


def describe(config: Config) -> Architecture:
    return replace(llama.describe(config), unused_paths=TOWERS)


CONSOLIDATED_NAMES = {
    r"^tok_embeddings\.": "embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.(attention\.)?(k|v|kv|q)_fake_quantizer\.qscale_act$": r".self_attn.\2_scale",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"^vision_encoder\.": "vision_tower.",
    r"^(vision_language_adapter|patch_merger|pre_mm_projector_norm)\.": r"multi_modal_projector.\1.",
}

FAMILY = Family(
    model_types=("mistral", "ministral"),
    class_prefixes=("Mistral", "Ministral"),
    config=Config,
    describe=describe,
    consolidated_names=CONSOLIDATED_NAMES,
)
