"""Each family in NF4, and the least usual ones in the other schemes."""

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.loading.spec import ModelSpec
from lorakeet.models.names import module_name
from tests.executor.test_room import counted_over_held
from tests.loading.test_nf4_rounding import assert_rounds_as_transformers
from tests.support import exports, families, local, qlora, quantize, tiny
from tests.support.local import assert_serves, score

UNUSUAL = ["qwen3_5", "gemma3", "gemma4_text", "phi3"]
TOWERS = ["visual", "vision_tower", "multi_modal_projector"]
TOO_NARROW_FOR_AWQ = ["in_proj_a", "in_proj_b", "per_layer_input_gate", "per_layer_projection"]


@pytest.mark.parametrize("name", families.FAMILIES)
def test_nf4(tmp_path, name):
    """Saved by bitsandbytes, and rounded at load."""
    base = families.save(name, tmp_path / "base")
    assert_rounds_as_transformers(base, "nf4-double")
    model = qlora.load(base, qlora.NF4_DOUBLE)
    folder = qlora.save(model, base, tmp_path / "model")
    assert (score(base, quantize="nf4-double") - local.expected(model)).abs().max() < 2e-3

    adapted = qlora.save_adapter(model, tmp_path / "adapter", target_modules=families.targets(name), use_dora=True)
    assert (score(folder, tmp_path / "adapter") - local.expected(adapted)).abs().max() < 2e-3


SCHEMES = {
    "awq": lambda base, root: quantize.awq(base, root, skip=[*TOWERS, *TOO_NARROW_FOR_AWQ]),
    "gptq": lambda base, root: quantize.gptq(base, root, shuffled=True, skip=["lm_head", *TOWERS]),
    "fp8": lambda base, root: quantize.compressed(base, root, {"type": "float", "strategy": "channel"}),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", UNUSUAL)
def test_other_checkpoints(tmp_path, name, scheme):
    base = families.save(name, tmp_path / "base")
    assert_serves(*SCHEMES[scheme](base, tmp_path), tmp_path, families.targets(name))


@pytest.mark.parametrize("name", UNUSUAL)
def test_int8_at_load(tmp_path, name):
    base = families.save(name, tmp_path / "base")
    rounded = {module.weight_name for module in ModelSpec.from_pretrained(base).architecture.modules.values()}
    tensors = load_file(base / "model.safetensors")
    for key, tensor in tensors.items():
        if tensor.dim() == 2 and module_name(key) in rounded:
            groups = [(group, group.abs().amax(1, keepdim=True).clamp(min=1e-9) / 127) for group in tensor.split(64, 1)]
            tensors[key] = torch.cat([(group / scale).round() * scale for group, scale in groups], 1)
    oracle = tiny.load_model(exports.with_tensors(base, tmp_path / "oracle", tensors))
    assert (score(base, quantize="int8") - local.expected(oracle)).abs().max() < 2e-3


def test_a_second_token_table_is_counted(tmp_path):
    base = families.save("gemma4_text", tmp_path, hidden_size_per_layer_input=64)
    assert counted_over_held(base, dtype=torch.bfloat16) == pytest.approx(1, abs=0.02)
