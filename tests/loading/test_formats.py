"""Sharded safetensors, pickles, Mistral's format and GGUF."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.common.errors import StartupError
from tests.support import exports, tiny
from tests.support.local import assert_serves, score

BLOCKS = {"hidden_size": 96, "intermediate_size": 160}  # GGUF's blocks have 32 values.


def test_shards_and_a_missing_one(untied, tmp_path):
    tiny.load_model(untied).save_pretrained(tmp_path, max_shard_size="300KB")
    assert score(tmp_path).equal(score(untied))
    (shard := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(StartupError, match=shard.name):
        score(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_with_redundant_tensors(tied, tmp_path, zipped):
    shutil.copy(tied / "config.json", tmp_path)
    tensors = tiny.load_model(tied).state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)}
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert score(tmp_path).equal(score(tied))
    torch.save(tensors | {"code": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="more than tensors"):
        score(tmp_path)


def test_mistral_format_with_windows(tmp_path):
    base = tiny.save_model(
        tmp_path / "base", "Ministral", sliding_window=9, layer_types=["full_attention", "sliding_attention"]
    )
    folder = exports.to_mistral(base, tmp_path / "mistral", sliding_window=[None, 9])
    assert_serves(folder, base, tmp_path)
    shutil.copy(tiny.save_model(tmp_path / "other") / "config.json", folder)
    shutil.copy(tmp_path / "other/model.safetensors", folder)
    assert score(folder, load_format="mistral").equal(score(base))
    assert score(folder).equal(score(tmp_path / "other"))
    tiny.edit_json(folder / "params.json", moe={"num_experts": 8})
    with pytest.raises(StartupError, match="moe"):
        score(folder, load_format="mistral")


def test_mistral_format_in_fp8_with_a_scale_for_each_row(tied, tmp_path):
    stored, widened = load_file(tied / "model.safetensors"), load_file(tied / "model.safetensors")
    for name in [name for name in stored if "proj" in name]:
        stored[f"{name}_scale"] = scale = stored[name].abs().amax(1, keepdim=True) / 448
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        widened[name] = stored[name].float() * scale
    folder = exports.to_mistral(tied, tmp_path / "mistral", stored, quantization={"qformat_weight": "fp8_e4m3"})
    assert_serves(folder, exports.with_tensors(tied, tmp_path / "oracle", widened), tmp_path)


@pytest.mark.parametrize(
    ("family", "tied", "kind_of"),
    [
        ("Llama", False, lambda _: "F16"),
        ("Llama", True, lambda _: "Q8_0"),
        ("Qwen2", True, lambda _: "Q4_0"),
        ("Qwen3", False, lambda _: "Q8_0"),
        ("Llama", False, lambda name: "Q5_1" if "v_proj" in name else "BF16" if "mlp" in name else "Q4_0"),
    ],
)
def test_gguf(tmp_path, family, tied, kind_of):
    base = tiny.save_model(tmp_path / "base", family, tie_word_embeddings=tied, **BLOCKS)
    widened = exports.to_gguf(base, tmp_path / "model.gguf", kind_of)
    assert_serves(tmp_path / "model.gguf", exports.with_tensors(base, tmp_path / "oracle", widened), tmp_path)


def test_gguf_with_llama_3_frequencies_and_a_truncated_one(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
    base = tiny.save_model(tmp_path / "base", rope_parameters=rope | {"original_max_position_embeddings": 32})
    divisors = 1 / 500 ** (torch.arange(0, 24, 2) / 24) / tiny.load_model(base).model.rotary_emb.inv_freq
    exports.to_gguf(base, file := tmp_path / "model.gguf", lambda _: "F32", {"rope_freqs.weight": divisors})
    assert_serves(tmp_path, base, tmp_path)
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(StartupError, match="truncated"):
        score(file)
