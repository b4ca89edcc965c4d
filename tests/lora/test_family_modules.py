"""Adapters of the modules that only some families have: bare vectors, named row ranges and reordered outputs."""

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.common.errors import AdapterError
from lorakeet.kernels.pool import LINE, Field
from lorakeet.lora.files import find_files
from tests.support import tiny, training
from tests.support.training import WEIGHTS, assert_served, edit_tensors, train

LAYER = "base_model.model.model.layers.0"
DELTA_RANGES = ["in_proj_q", "in_proj_k", "in_proj_v"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", {"modules_to_save": ["linear_attn"]}),
        ("qwen3_5_text", {"modules_to_save": ["conv1d", "norm", "q_proj", "A_log"]}),
        ("qwen3_5_text", {"modules_to_save": ["self_attn"], "target_modules": ["out_proj"], "bias": "all"}),
        ("qwen3_5_text", {"target_modules": ["q_proj", "in_proj_a"], "use_dora": True, "bias": "all"}),
        ("gemma4_text", {"modules_to_save": ["layers.1", "layers.4", "per_layer_projection_norm"]}),
        ("olmo2", {"modules_to_save": ["q_norm", "k_norm"]}),
    ],
)
def test_saved_modules_match_peft(base_of, tmp_path, family, options):
    base = base_of(family)
    assert_served(base, tmp_path, train(tiny.load_model(base), tmp_path, **options))


def test_the_vectors_that_early_peft_took_for_biases_match_peft(base_of, tmp_path):
    base = base_of("qwen3_5_text")
    train(tiny.load_model(base), tmp_path, bias="all")
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{LAYER}.linear_attn.dt_bias": torch.linspace(-2, 3, 4)})
    assert_served(base, tmp_path, tiny.load_peft(base, tmp_path))


@pytest.mark.parametrize("marker", ["modules_to_save", "modules_to_save.default"])
def test_a_saved_block_may_keep_its_marker(base_of, summarize, tmp_path, marker):
    base = base_of("qwen3_5_text")
    train(tiny.load_model(base), tmp_path, modules_to_save=["linear_attn"])
    expected = summarize(base, tmp_path)
    training.rename(tmp_path, ".linear_attn.", f".linear_attn.{marker}.")
    assert summarize(base, tmp_path) == expected


def test_a_saved_block_needs_its_vectors(base_of, summarize, tmp_path):
    base = base_of("qwen3_5_text")
    train(tiny.load_model(base), tmp_path, modules_to_save=["linear_attn"])
    edit_tensors(tmp_path, lambda tensors: {key: tensors[key] for key in tensors if not key.endswith("A_log")})
    with pytest.raises(AdapterError, match=r"lacks model.layers.0.linear_attn.A_log$"):
        summarize(base, tmp_path)


def test_a_module_that_cannot_be_adapted_may_only_be_copied(base_of, summarize, tmp_path):
    base = base_of("gemma4_text")
    train(tiny.load_model(base), tmp_path, modules_to_save=["layers.0"])
    scalar = f"{LAYER}.layer_scalar"
    size = summarize(base, tmp_path).size
    edit_tensors(tmp_path, lambda tensors: tensors | {scalar: tensors[scalar].bfloat16()})
    assert summarize(base, tmp_path).size == size
    edit_tensors(tmp_path, lambda tensors: tensors | {scalar: tensors[scalar] * 2})
    with pytest.raises(AdapterError, match=r"changes model.layers.0.layer_scalar,"):
        summarize(base, tmp_path)


def test_lora_on_the_convolution_is_refused_by_name(base_of, summarize, tmp_path):
    base = base_of("qwen3_5_text")
    train(tiny.load_model(base), tmp_path, target_modules=["conv1d"], r=256)  # PEFT needs a rank for each channel.
    with pytest.raises(AdapterError, match="conv1d is not a linear layer"):
        summarize(base, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": DELTA_RANGES, "rank_pattern": {"in_proj_k": 7}, "alpha_pattern": {"in_proj_v": 3}},
        {"target_modules": ["in_proj_k", "in_proj_z"], "lora_bias": True},
        {"target_modules": ["in_proj_q", "in_proj_v"], "use_dora": True, "alpha_pattern": {"in_proj_q": 20}},
    ],
)
def test_row_ranges_match_peft_on_a_split_model(base_of, tmp_path, options):
    base = base_of("qwen3_5_text")
    assert_served(base, tmp_path, train(training.qwen3_5_as_tinker_has_it(base), tmp_path, **options))


def test_phi3_takes_an_adapter_of_its_split_copy(base_of, tmp_path):
    base = base_of("phi3")
    model = training.split_rows(tiny.load_model(base), "qkv_proj", {"q_proj": 104, "k_proj": 52, "v_proj": 52})
    training.split_rows(model, "gate_up_proj", {"gate_proj": 136, "up_proj": 136})
    assert_served(base, tmp_path, train(model, tmp_path, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"]))


def test_a_blend_joins_a_row_range_with_a_whole_module(base_of, reader_of, tmp_path):
    base = base_of("qwen3_5_text")
    train(training.qwen3_5_as_tinker_has_it(base), tmp_path / "in_proj_k", target_modules=["in_proj_k"])
    train(tiny.load_model(base), tmp_path / "in_proj_qkv", target_modules=["in_proj_qkv"])
    reader = reader_of(base)
    parts = []
    expected = torch.zeros(256, 104)
    for name, rows, weight in (("in_proj_k", slice(48, 96), -0.5), ("in_proj_qkv", slice(None), 0.25)):
        parts.append((name, reader.parse(find_files(tmp_path / name)), weight))
        tensors = load_file(tmp_path / name / WEIGHTS)
        module = f"{LAYER}.linear_attn.{name}"
        expected[rows] += weight * 2 * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]

    (shard,) = reader.blend(parts)[1].shards
    entry = shard.directory[shard.directory.any(1)][0]
    assert entry[Field.RANK] == 8
    a = shard.weights[entry[Field.A] :].flatten()[: 8 * 2 * LINE].view(8, -1)[:, :104]
    b = shard.weights[entry[Field.B] :].flatten()[: 8 * 256].view(8, 256)
    torch.testing.assert_close(entry.view(torch.float32)[Field.SCALE] * b.T @ a, expected)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"in_proj_qkv.lora_A.weight": torch.ones(4, 104)}, "both stand for model.layers.0.linear_attn.in_proj_k"),
        ({"in_proj_k.lora_B.weight": torch.ones(160, 4)}, r"in_proj_k.lora_B has the shape \[160, 4\].*\[48, 4\]"),
        ({"in_proj_v.weight": torch.ones(160, 104)}, "in_proj_v whole, .* only some rows"),
        ({"A_log": torch.ones(5)}, r"A_log.* has the shape \[5\]"),
        ({"A_log.lora_A.weight": torch.ones(4, 4)}, "A_log is not a linear layer"),
    ],
)
def test_refusals_name_the_module(base_of, summarize, tmp_path, tensors, cause):
    base = base_of("qwen3_5_text")
    train(training.qwen3_5_as_tinker_has_it(base), tmp_path, target_modules=["in_proj_k"])
    edit_tensors(tmp_path, lambda saved: saved | {f"{LAYER}.linear_attn.{key}": tensors[key] for key in tensors})
    with pytest.raises(AdapterError, match=cause):
        summarize(base, tmp_path)
