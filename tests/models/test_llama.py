"""Each option of the Llama family, against the transformers model that honours it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import ModelSpec
from tests.support import local, tiny, vision
from tests.support.local import assert_serves, score
from tests.support.tiny import rewritten

ORIGINAL = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1 + at / 9 for at in range(12)], "long_factor": [2.0 + at for at in range(12)]}
ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, **ORIGINAL},
    {"rope_type": "longrope", **FACTORS, **ORIGINAL},
    {"rope_type": "longrope", "attention_factor": 1.1, **FACTORS, "original_max_position_embeddings": 50},
    {"rope_type": "dynamic", "factor": 3.0},
]
MIXED = ["sliding_attention", "full_attention"]
NO_WINDOWS = {"layer_types", "sliding_window"}


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_scaling_in_both_spellings(tmp_path, rope):
    positions = 32 if rope["rope_type"] == "dynamic" else 128
    new = tiny.save_model(
        tmp_path / "new", rope_parameters=rope | {"rope_theta": 500.0}, max_position_embeddings=positions
    )
    assert_serves(new, new, tmp_path)
    scaling = {key.replace("rope_type", "type"): value for key, value in rope.items() if key not in ORIGINAL}
    top_level = {key: rope[key] for key in ORIGINAL if key in rope} | {"rope_theta": 500.0, "torch_dtype": "float32"}
    old = rewritten(new, tmp_path / "old", ["rope_parameters", "dtype"], rope_scaling=scaling, **top_level)
    assert score(old).equal(score(new))
    plain = rewritten(old, tmp_path / "plain", ["rope_scaling"], max_position_embeddings=64)
    assert (score(plain) - score(new)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "options", "as_llama"),
    [
        ("Mistral", {"sliding_window": 7}, {"interleaved_sliding_window": 7}),
        ("Ministral", {"sliding_window": 18, "layer_types": MIXED}, {"interleaved_sliding_window": [18, None]}),
        ("Qwen2", {"sliding_window": 5, "tie_word_embeddings": True}, {"qkv_bias": True}),
        (
            "Qwen2",
            {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
            {"qkv_bias": True, "sliding_window": 5, "layer_types": MIXED[::-1]},
        ),
        ("Llama", {"attention_bias": True}, {"bias": True, "attention_bias": False}),
    ],
)
def test_windows_and_biases(tmp_path, family, options, as_llama):
    base = tiny.save_model(tmp_path / "base", family, **options)
    assert_serves(base, base, tmp_path)
    renamed = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    assert score(rewritten(base, tmp_path / "llama", NO_WINDOWS - as_llama.keys(), **renamed, **as_llama)).equal(
        score(base)
    )
    if "max_window_layers" in options:
        assert score(rewritten(base, tmp_path / "older", ["layer_types"])).equal(score(base))
    if "layer_types" in as_llama or "interleaved_sliding_window" in as_llama:
        unlimited = rewritten(base, tmp_path / "unlimited", ["layer_types"], sliding_window=None)
        assert (score(unlimited) - score(base)).abs().max() > 0.1


def test_partial_rotary_factor(tmp_path):
    phi = tiny.save_model(tmp_path / "phi", "Phi3", partial_rotary_factor=0.5, pad_token_id=0)
    llama = rewritten(phi, tmp_path / "llama", model_type="llama", architectures=["LlamaForCausalLM"])
    tensors = load_file(phi / "model.safetensors")
    for key in list(tensors):
        for fused, sizes in (("qkv", {"q": 96, "k": 48, "v": 48}), ("gate_up", {"gate": 136, "up": 136})):
            if f"{fused}_proj" in key:
                pieces = zip(sizes, tensors.pop(key).split(list(sizes.values())), strict=True)
                tensors |= {key.replace(fused, name): piece.clone() for name, piece in pieces}
    save_file(tensors, llama / "model.safetensors")
    assert_serves(llama, phi, tmp_path, ["qkv_proj", "gate_up_proj", "o_proj"])


def test_logit_scale(tied, tmp_path):
    logits = tiny.load_model(tied)(torch.tensor([local.TOKENS])).logits[0, :-1]
    expected = (0.3 * logits).log_softmax(1)[range(49), local.TOKENS[1:]]
    assert (score(rewritten(tied, tmp_path / "scaled", logit_scale=0.3)) - expected).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_size": "wide"}, "hidden_size='wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"vocab_size": None}, "lacks vocab_size"),
        ({"sliding_window": -3}, "sliding_window=-3"),
        ({"num_key_value_heads": 3}, "4 heads cannot be shared among 3"),
        ({"rope_parameters": {"rope_type": "linear"}}, "linear RoPE lacks factor"),
        ({"intermediate_size": 10**10}, "too large for memory"),
        ({"num_hidden_layers": 1}, "does not use, model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_what_is_not_served_stops_start_up(tied, tmp_path, option, cause):
    with pytest.raises(StartupError, match=cause):
        score(rewritten(tied, tmp_path / "model", **option))


def test_a_null_option_takes_its_default(tied, tmp_path):
    nulls = dict.fromkeys(["attention_bias", "rope_scaling", "layer_types", "logit_scale", "rms_norm_eps", "alibi"])
    assert score(rewritten(tied, tmp_path / "model", **nulls)).equal(score(tied))


def test_options_that_the_family_does_not_read_are_logged(tied, tmp_path, caplog):
    caplog.set_level("INFO", "lorakeet")
    plain = score(tied)
    assert "does not read" not in caplog.text
    assert score(rewritten(tied, tmp_path / "model", query_pre_attn_scalar=144, unset=None)).equal(plain)
    assert "does not read: query_pre_attn_scalar." in caplog.text


def test_another_tower_or_an_uneven_grid_stops_start_up(tmp_path):
    base = vision.save_lfm2_vl(tmp_path / "base")
    with pytest.raises(StartupError, match="clip_vision_model"):
        ModelSpec.from_pretrained(rewritten(base, tmp_path / "clip", vision_config={"model_type": "clip_vision_model"}))
    tiny.edit_json(base / "processor_config.json", image_processor={"tile_size": 80})
    with pytest.raises(StartupError, match="does not divide"):
        ModelSpec.from_pretrained(base)
