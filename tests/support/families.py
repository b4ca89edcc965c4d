"""A seeded checkpoint of each family, with every awkward option on and a window that is shorter than any prompt."""

from dataclasses import dataclass, field

from tests.support import tiny

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
WINDOW = 9
FUSED_PROJECTIONS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
DELTA_PROJECTIONS = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
PER_LAYER_PROJECTIONS = ["per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"]
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32, "rope_theta": 5000.0}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 100.0}


@dataclass(frozen=True)
class Seeded:
    config_name: str  # transformers' class, without "Config"
    options: dict
    projections: list[str] = field(default_factory=lambda: tiny.PROJECTIONS)  # every linear module of its decoder
    wrapper: dict | None = None  # the options of a multimodal config. `options` are then its decoder's.


QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "rope_parameters": {"rope_theta": 500.0, "mrope_section": [1, 1, 1], "mrope_interleaved": True},
}
GEMMA2 = {
    "attention_bias": True,
    "query_pre_attn_scalar": 7,
    "sliding_window": WINDOW,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
}
GEMMA3 = GEMMA2 | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {SLIDING: LOCAL_ROPE, FULL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 5000.0}},
}
GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL, FULL],
    "sliding_window": WINDOW,
    "attention_bias": True,
    "final_logit_softcapping": 3.0,
    "global_head_dim": 40,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "use_bidirectional_attention": "vision",
}
PHI3 = {
    "head_dim": 26,
    "sliding_window": WINDOW,
    "original_max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.7,
        "short_factor": [1 + pair / 4 for pair in range(9)],
        "long_factor": [2.0 + pair for pair in range(9)],
    },
}
GRANITE = {
    "attention_bias": True,
    "mlp_bias": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.13,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
SMOLLM3 = {
    "attention_bias": True,
    "mlp_bias": True,
    "no_rope_layers": [1, 0],
    "use_sliding_window": True,
    "sliding_window": WINDOW,
}
MINISTRAL3 = {
    "sliding_window": WINDOW,
    "rope_parameters": YARN
    | {"factor": 256.0, "original_max_position_embeddings": 8}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
}
OLMO3 = {
    "attention_bias": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "rope_parameters": {SLIDING: LOCAL_ROPE, FULL: YARN},
}

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "out_hidden_size": 104}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
AUDIO_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}

FAMILIES = {
    "qwen3": Seeded("Qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
    "qwen3_5_text": Seeded("Qwen3_5Text", QWEN3_5, [*tiny.PROJECTIONS, *DELTA_PROJECTIONS]),
    "gemma2": Seeded("Gemma2", GEMMA2),
    "gemma3_text": Seeded("Gemma3Text", GEMMA3),
    "gemma4_text": Seeded("Gemma4Text", GEMMA4, [*tiny.PROJECTIONS, *PER_LAYER_PROJECTIONS]),
    "phi3": Seeded("Phi3", PHI3, FUSED_PROJECTIONS),
    "granite": Seeded("Granite", GRANITE),
    "smollm3": Seeded("SmolLM3", SMOLLM3),
    "ministral3": Seeded("Ministral3", MINISTRAL3),
    "olmo2": Seeded("Olmo2", {"attention_bias": True, "num_key_value_heads": 1}),
    "olmo3": Seeded("Olmo3", OLMO3),
    "qwen3_5": Seeded("Qwen3_5", QWEN3_5, [*tiny.PROJECTIONS, *DELTA_PROJECTIONS], {"vision_config": QWEN_TOWER}),
    "gemma3": Seeded("Gemma3", GEMMA3, wrapper={"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "gemma4": Seeded(
        "Gemma4",
        GEMMA4,
        [*tiny.PROJECTIONS, *PER_LAYER_PROJECTIONS],
        {"vision_config": GEMMA4_TOWER, "audio_config": AUDIO_TOWER},
    ),
    "mistral3": Seeded(
        "Mistral3",
        MINISTRAL3 | {"model_type": "ministral3"},
        wrapper={
            "vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 8},
            "image_token_index": tiny.VOCAB + 9,
        },
    ),
}
TEXT_FAMILIES = [name for name, seeded in FAMILIES.items() if seeded.wrapper is None]
WRAPPERS = [name for name, seeded in FAMILIES.items() if seeded.wrapper is not None]


def save(name, folder, **changes):
    """`changes` are to the decoder's options."""
    return save_seeded(FAMILIES[name], folder, **changes)


def save_seeded(seeded, folder, **changes):
    options = {"pad_token_id": 0} | seeded.options | changes
    return tiny.save_model(folder, seeded.config_name, wrapper=seeded.wrapper, **options)


def targets(name):
    """PEFT's `target_modules` for every linear module of the decoder, and none of a tower."""
    seeded = FAMILIES[name]
    if seeded.wrapper is None:
        return seeded.projections
    return rf".*language_model.*\.({'|'.join(seeded.projections)})"
