"""Each family with every awkward option on, against transformers. tests/server/test_families.py serves them."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import exports, families, mixtures, tiny
from tests.support.local import SMALL, assert_serves, expected, score


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("name", families.TEXT_FAMILIES)
def test_each_cpu_back_end(tmp_path, name, kernels):
    base = families.save(name, tmp_path / "base")
    assert_serves(base, base, tmp_path, families.targets(name), kernels=kernels)


@pytest.mark.parametrize("name", families.TEXT_FAMILIES)
def test_triton(tmp_path, name):
    """The interpreter is slow, so this is one short prompt, which is still longer than every window."""
    base = families.save(name, tmp_path / "base")
    adapter = tiny.save_adapter(base, tmp_path / "adapter", target_modules=families.targets(name), use_dora=True)
    tokens = tiny.prompt(23)
    error = score(base, adapter, tokens, kernels="triton") - expected(tiny.load_peft(base, adapter), tokens)
    assert error.abs().max() < 2e-3


def test_a_mixture_with_triton(tmp_path):
    base = mixtures.save("qwen3_5_moe_text", tmp_path / "base")
    adapter = mixtures.save_with_peft(base, tmp_path / "adapter")
    tokens = tiny.prompt(50)[:10]
    error = score(base, adapter, tokens, kernels="triton") - expected(tiny.load_peft(base, adapter), tokens)
    assert error.abs().max() < 2e-3


@pytest.mark.parametrize("name", families.WRAPPERS)
def test_the_text_half_of_a_multimodal_checkpoint(tmp_path, name):
    base = families.save(name, tmp_path / "base")
    assert_serves(base, base, tmp_path, families.targets(name))


# Seeded checkpoints that take the other side of an option.
VARIANTS = {
    "gemma4 with no sharing": ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    "gemma4 with its own values": ("gemma4_text", {"attention_k_eq_v": False, "tie_word_embeddings": False}),
    "gemma4 with a longer table": ("gemma4_text", {"vocab_size_per_layer_input": 333}),
    "qwen3_5 tied": ("qwen3_5_text", {"tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
    "phi3 past its first context": ("phi3", {"original_max_position_embeddings": 32, "sliding_window": None}),
    "mistral3 around mistral": ("mistral3", {"model_type": "mistral", "rope_parameters": families.LOCAL_ROPE}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_other_side_of_an_option(tmp_path, variant):
    name, changes = VARIANTS[variant]
    base = families.save(name, tmp_path / "base", **changes)
    assert_serves(base, base, tmp_path, families.targets(name))


LINEAR_ROPE = {"rope_type": "linear", "factor": 3.0}
PHI3_FACTORS = {name: families.PHI3["rope_parameters"][name] for name in ("short_factor", "long_factor")}
# The fields that a config of an older transformers lacks, and those that it has in their place.
OLDER_SPELLINGS = {
    "gemma2": (["rope_parameters", "layer_types"], {"rope_theta": 300.0}),
    "gemma3_text": (
        ["rope_parameters", "layer_types"],
        {"rope_theta": 700.0, "rope_local_base_freq": 50.0, "rope_scaling": LINEAR_ROPE, "sliding_window_pattern": 3},
    ),
    "gemma4_text": (["per_layer_config"], {"global_head_dim": 40, "num_global_key_value_heads": 1}),
    "olmo3": (["rope_parameters"], {"rope_theta": 700.0, "rope_scaling": LINEAR_ROPE}),
    "smollm3": (["no_rope_layers", "layer_types"], {"no_rope_layer_interval": 2}),
    "phi3": (
        ["rope_parameters"],
        {"rope_theta": 700.0, "partial_rotary_factor": 0.7, "rope_scaling": {"type": "su", **PHI3_FACTORS}},
    ),
}


@pytest.mark.parametrize("name", OLDER_SPELLINGS)
def test_an_older_spelling(tmp_path, name):
    removed, fields = OLDER_SPELLINGS[name]
    older = tiny.rewritten(families.save(name, tmp_path / "base"), tmp_path / "older", removed, **fields)
    assert_serves(older, older, tmp_path, families.targets(name))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gemma3n"}, "'gemma3n'.*supported: .*gemma3_text.*olmo3"),
        ({"model_type": "qwen3_next"}, "'qwen3_next'.*supported: .*qwen3_5_moe.*gpt_oss"),
        ({"model_type": "gemma4", "text_config": {"enable_moe_block": True}}, "text_config.enable_moe_block=True"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 27}, "leaves no full_attention layer"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 99}, "leaves no sliding_attention layer"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"5": {"hidden_size": 8}}},
            "config.5.hidden_size",
        ),
        ({"model_type": "gemma4_text", "per_layer_config": {"30": {"head_dim": 8}}}, "names the layer 30"),
        ({"model_type": "gemma3_text", "rope_parameters": {"full_attention": {}, "factor": 2}}, "also include.*factor"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "hidden_activation='relu'.*gelu_pytorch_tanh"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'; supported: mistral"),
        ({"model_type": "qwen3_5_text", "linear_num_value_heads": 24}, "not a multiple"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate=False"),
        ({"model_type": "phi3", "lm_head_bias": True}, "lm_head_bias=True"),
        ({"model_type": "olmo2", "clip_qkv": 8}, "clip_qkv=8"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "2 no_rope_layers for 36 layers"),
    ],
)
def test_what_is_not_served_is_named(tmp_path, fields, cause):
    tiny.edit_json(tmp_path / "config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        ModelSpec.from_pretrained(tmp_path)


def test_a_field_that_transformers_leaves_unread_is_listed(tmp_path):
    assert ModelSpec.from_pretrained(families.save("gemma3", tmp_path)).unread_options == [
        "mm_tokens_per_image",
        "text_config.attn_logit_softcapping",
        "text_config.final_logit_softcapping",
    ]


def test_tensors_that_never_run_may_be_stored(tmp_path):
    base = families.save("gemma4_text", tmp_path / "base")
    shared_layer = "model.layers.5.self_attn"
    extra = {f"{shared_layer}.k_proj.weight": torch.ones(40, 104), f"{shared_layer}.k_norm.weight": torch.ones(40)}
    with_extra = exports.with_tensors(base, tmp_path / "extra", load_file(base / "model.safetensors") | extra)
    assert score(with_extra).equal(score(base))


def test_the_embedding_scale_is_rounded_as_in_training(tmp_path):
    base = families.save("gemma3_text", tmp_path)
    executor = LocalExecutor(ModelSpec.from_pretrained(base), "native", "cpu", "bfloat16", SMALL)
    ids = torch.arange(tiny.VOCAB)
    ours = executor.runner.model.embed(ids, [], executor.runner.adapters)
    assert ours.bfloat16().equal(tiny.load_model(base, dtype=torch.bfloat16).get_input_embeddings()(ids))


def test_ministral3_with_a_tower_in_mistrals_own_format(tmp_path):
    base = families.save("ministral3", tmp_path / "base")
    tower = (
        "vision_encoder.ln_pre",
        "vision_language_adapter.w_in",
        "pre_mm_projector_norm",
    )
    tensors = load_file(base / "model.safetensors") | {f"{name}.weight": torch.ones(4) for name in tower}
    params = {
        "yarn": {"factor": 256, "original_max_position_embeddings": 8, "beta": 32, "alpha": 1, "apply_scale": False},
        "llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.4},
        "sliding_window": families.WINDOW,
        "vision_encoder": {"hidden_size": 4},
    }
    exported = exports.to_mistral(base, tmp_path / "exported", tensors, **params)
    assert ModelSpec.from_pretrained(exported).architecture.unserved_inputs == ("images",)
    assert_serves(exported, base, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "ministral3"])
def test_bfloat16_is_about_as_exact_as_in_transformers(tmp_path, name):
    base = families.save(name, tmp_path)
    exact = expected(tiny.load_model(base))
    theirs = expected(tiny.load_model(base, dtype=torch.bfloat16)) - exact
    ours = score(base, dtype="bfloat16") - exact
    assert ours.abs().mean() < 2 * theirs.abs().mean()


def test_layers_that_share_an_fp8_cache_use_the_scales_of_its_owner(tmp_path):
    base = families.save("gemma4_text", tmp_path / "base")
    scale = 0.3
    scales = {f"model.layers.{index}.self_attn.kv_scale": torch.tensor(scale) for index in range(3)}
    scaled = exports.with_tensors(base, tmp_path / "scaled", load_file(base / "model.safetensors") | scales)

    def rounded_attention(module, query, key, value, *arguments, **options):
        kept = [(x / scale).to(torch.float8_e4m3fn).float() * scale for x in (key, value)]
        return sdpa_attention_forward(module, query, *kept, *arguments, **options)

    AttentionInterface.register("rounded", rounded_attention)
    AttentionMaskInterface.register("rounded", sdpa_mask)
    oracle = tiny.load_model(base)
    oracle.config._attn_implementation = "rounded"
    assert (score(scaled, fp8_cache=True) - expected(oracle)).abs().max() < 2e-3
