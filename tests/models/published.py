"""The fields that decide the shapes of published checkpoints, spelled as their configs spell them."""

SLIDING = "sliding_attention"
FULL = "full_attention"


def sized(layers, hidden, mlp, heads, kv_heads, **fields):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | fields


def qwen3(*sizes, tied):
    return sized(*sizes, model_type="qwen3", rope_theta=1e6, sliding_window=None, tie_word_embeddings=tied)


def qwen3_5(*sizes, value_heads, tied):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = sized(*sizes, model_type="qwen3_5_text", linear_num_value_heads=value_heads, tie_word_embeddings=tied)
    text |= {"rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}}
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}
    return {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": tied}


def gemma2(*sizes, **fields):
    return sized(*sizes, model_type="gemma2", hidden_act="gelu_pytorch_tanh", cache_implementation="hybrid", **fields)


def gemma3_text(*sizes):
    rope = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None}
    text = sized(*sizes, model_type="gemma3_text", vocab_size=262_144, sliding_window=512, sliding_window_pattern=6)
    return text | rope | {"attn_logit_softcapping": None, "final_logit_softcapping": None}


def gemma3(**fields):
    """These configs leave out whatever equals a default."""
    text = {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    return {"model_type": "gemma3", "text_config": text | fields}


def gemma4(layers, *sizes, period, model_type="gemma4", **fields):
    text = sized(layers, *sizes, model_type=f"{model_type}_text", global_head_dim=512, final_logit_softcapping=30.0)
    text |= {"layer_types": ([SLIDING] * (period - 1) + [FULL]) * (layers // period)}
    return {"model_type": model_type, "text_config": text | fields}


def phi3(*sizes, long_pairs=0, **fields):
    fields = sized(*sizes, model_type="phi3", attention_bias=False, **fields)
    if not long_pairs:
        return fields
    scaling = {"type": "longrope", "short_factor": [1.0] * long_pairs, "long_factor": [8.0] * long_pairs}
    return fields | {"rope_scaling": scaling, "max_position_embeddings": 131_072, "sliding_window": 262_144}


def granite(*sizes, scale, logits):
    multipliers = {"embedding_multiplier": 12.0, "attention_multiplier": scale, "residual_multiplier": 0.22}
    fields = sized(*sizes, model_type="granite", vocab_size=49_159, tie_word_embeddings=True, logits_scaling=logits)
    return fields | multipliers


def mistral3(*sizes, model_type="ministral3", tied=False, **fields):
    text = sized(*sizes, model_type=model_type, head_dim=128, vocab_size=131_072, sliding_window=None, **fields)
    return {"model_type": "mistral3", "text_config": text, "tie_word_embeddings": tied}


def olmo3(*sizes):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.2079}
    fields = sized(*sizes, model_type="olmo3", vocab_size=100_278, max_position_embeddings=65_536)
    return fields | {"rope_theta": 5e5, "rope_scaling": yarn | {"beta_fast": 32, "beta_slow": 1}}


K_IS_V = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
PUBLISHED = {
    "Qwen3-0.6B": qwen3(28, 1024, 3072, 16, 8, tied=True),
    "Qwen3-1.7B": qwen3(28, 2048, 6144, 16, 8, tied=True),
    "Qwen3-4B": qwen3(36, 2560, 9728, 32, 8, tied=True),
    "Qwen3-8B": qwen3(36, 4096, 12_288, 32, 8, tied=False),
    "Qwen3-14B": qwen3(40, 5120, 17_408, 40, 8, tied=False),
    "Qwen3-32B": qwen3(64, 5120, 25_600, 64, 8, tied=False),
    "Qwen3.5-0.8B": qwen3_5(24, 1024, 3584, 8, 2, value_heads=16, tied=True),
    "Qwen3.5-2B": qwen3_5(24, 2048, 6144, 8, 2, value_heads=16, tied=True),
    "Qwen3.5-4B": qwen3_5(32, 2560, 9216, 16, 4, value_heads=32, tied=True),
    "Qwen3.5-9B": qwen3_5(32, 4096, 12_288, 16, 4, value_heads=32, tied=False),
    "Qwen3.5-27B": qwen3_5(64, 5120, 17_408, 24, 4, value_heads=48, tied=False),
    "Gemma-2-2B": gemma2(26, 2304, 9216, 8, 4),
    "Gemma-2-9B": gemma2(42, 3584, 14_336, 16, 8),
    "Gemma-2-27B": gemma2(46, 4608, 36_864, 32, 16, head_dim=128, query_pre_attn_scalar=144),
    "Gemma-3-270M": gemma3_text(18, 640, 2048, 4, 1),
    "Gemma-3-1B": gemma3_text(26, 1152, 6912, 4, 1),
    "Gemma-3-4B": gemma3(num_hidden_layers=34, hidden_size=2560, intermediate_size=10_240),
    "Gemma-3-12B": gemma3(**sized(48, 3840, 15_360, 16, 8)),
    "Gemma-3-27B": gemma3(**sized(62, 5376, 21_504, 32, 16, head_dim=128, query_pre_attn_scalar=168)),
    "Gemma-4-E2B": gemma4(35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "Gemma-4-E4B": gemma4(42, 2560, 10_240, 8, 2, period=6, num_kv_shared_layers=18, num_global_key_value_heads=None),
    "Gemma-4-12B": gemma4(
        48, 3840, 15_360, 16, 8, period=6, model_type="gemma4_unified", num_global_key_value_heads=1, **K_IS_V
    ),
    "Gemma-4-31B": gemma4(60, 5376, 21_504, 32, 16, period=6, num_global_key_value_heads=4, **K_IS_V),
    "Phi-3-mini-4k": phi3(32, 3072, 8192, 32, 32, sliding_window=2047),
    "Phi-3.5-mini": phi3(32, 3072, 8192, 32, 32, long_pairs=48),
    "Phi-3-medium-128k": phi3(40, 5120, 17_920, 40, 10, long_pairs=64),
    "Phi-4": phi3(40, 5120, 17_920, 40, 10, vocab_size=100_352, max_position_embeddings=16_384, rope_theta=25e4),
    "Phi-4-mini": phi3(
        32, 3072, 8192, 24, 8, long_pairs=48, partial_rotary_factor=0.75, vocab_size=200_064, tie_word_embeddings=True
    ),
    "Granite-3.3-2B": granite(40, 2048, 8192, 32, 8, scale=0.015625, logits=8.0),
    "Granite-3.3-8B": granite(40, 4096, 12_800, 32, 8, scale=0.0078125, logits=16.0),
    "SmolLM3-3B": sized(36, 2048, 11_008, 16, 4, model_type="smollm3", no_rope_layers=[1, 1, 1, 0] * 9, rope_theta=5e6),
    "Ministral-3-3B": mistral3(26, 3072, 9216, 32, 8, tied=True),
    "Ministral-3-8B": mistral3(34, 4096, 14_336, 32, 8),
    "Ministral-3-14B": mistral3(40, 5120, 16_384, 32, 8),
    "Mistral-Small-3.2": mistral3(40, 5120, 32_768, 32, 8, model_type="mistral", rope_theta=1e9),
    "OLMo-2-1B": sized(16, 2048, 8192, 16, 16, model_type="olmo2", vocab_size=100_352, rope_theta=5e5),
    "OLMo-2-7B": sized(32, 4096, 11_008, 32, 32, model_type="olmo2", vocab_size=100_352, rope_theta=5e5),
    "OLMo-2-13B": sized(40, 5120, 13_824, 40, 40, model_type="olmo2", vocab_size=100_352, rope_theta=5e5),
    "OLMo-2-32B": sized(64, 5120, 27_648, 40, 8, model_type="olmo2", vocab_size=100_352, rope_theta=5e5),
    "OLMo-3-7B": olmo3(32, 4096, 11_008, 32, 32),
    "OLMo-3-32B": olmo3(64, 5120, 27_648, 40, 8),
}
