"""Every way in which a checkpoint holds its experts, against transformers on the same weights."""

import re

import gguf
import pytest
import torch
from safetensors.torch import load_file

from lorakeet.common.errors import StartupError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from tests.support import exports, gguf_mixtures, local, mixtures, quantize, tiny, vision
from tests.support.mixtures import EXPERTS

BLOCKS = {"hidden_size": 96, "intermediate_size": 64}
FP4_NUMBERS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def assert_serves(model, oracle_folder, tmp_path, **options):
    adapter = mixtures.save_with_peft(oracle_folder, tmp_path / "adapter")
    for folder in (None, adapter):
        error = local.score(model, folder, **options) - local.expected(tiny.load_peft(oracle_folder, folder))
        assert error.abs().max() < 2e-3


def fused_tensors(base):
    return {name: tensor.contiguous() for name, tensor in tiny.load_model(base).state_dict().items()}


@pytest.mark.parametrize("family", mixtures.TEXT_MIXTURES)
def test_as_saved_and_fused(tmp_path, family):
    base = mixtures.save(family, tmp_path / "base", tie_word_embeddings=False)
    assert_serves(base, base, tmp_path, kernels="reference")
    assert_serves(exports.with_tensors(base, tmp_path / "fused", fused_tensors(base)), base, tmp_path)


def test_mxfp4(tmp_path):
    base = mixtures.save("gpt_oss", tmp_path / "base", **BLOCKS)
    stored = load_file(base / "model.safetensors")
    widened = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        _, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (EXPERTS, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        numbers = torch.stack([FP4_NUMBERS[blocks.long() % 16], FP4_NUMBERS[blocks.long() // 16]], -1).flatten(3)
        widened[name] = (numbers * 2.0 ** (scales[..., None].float() - 127)).flatten(2).mT.contiguous()
    model = exports.with_tensors(base, tmp_path / "mxfp4", stored)
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_serves(model, exports.with_tensors(base, tmp_path / "oracle", widened), tmp_path)


def test_fused_fp8_whose_blocks_straddle_gate_and_up(tmp_path):
    base = mixtures.save("qwen3_5_moe_text", tmp_path / "base")
    stored = fused_tensors(base)
    widened = dict(stored)
    for name in [name for name in stored if ".experts." in name]:
        _, outputs, inputs = stored[name].shape
        scales = 1e-3 * (1 + torch.rand(EXPERTS, -(-outputs // 32), -(-inputs // 32)))
        each = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, :outputs, :inputs]
        stored[name] = (stored[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        widened[name] = stored[name].float() * each
    model = exports.with_tensors(base, tmp_path / "fp8", stored)
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_serves(model, exports.with_tensors(base, tmp_path / "oracle", widened), tmp_path)


def test_gptq_with_each_expert_in_an_order_of_its_own(tmp_path):
    base = mixtures.save("mixtral", tmp_path / "base", num_hidden_layers=1, **BLOCKS)
    model, oracle = quantize.gptq(base, tmp_path, shuffled=True, skip=("lm_head", "moe.gate"))
    assert_serves(model, oracle, tmp_path)


def test_unsloths_listed_gpt_oss(tmp_path):
    base = mixtures.save("gpt_oss", tmp_path / "base")
    listed = {}
    for name, tensor in load_file(base / "model.safetensors").items():
        match = re.fullmatch(r"(.*experts\.\w+_proj)(_bias)?", name)
        if not match:
            listed[name.replace("router.", "router.linear.")] = tensor
            continue
        for expert, own in enumerate(tensor):
            listed[f"{match[1]}s.{expert}.{'bias' if match[2] else 'weight'}"] = own.t().contiguous().clone()
    assert_serves(exports.with_tensors(base, tmp_path / "listed", listed), base, tmp_path)


@pytest.mark.parametrize("family", mixtures.TEXT_MIXTURES)
def test_gguf(tmp_path, family):
    base = gguf_mixtures.save(family, tmp_path / "base")
    kind = gguf.GGMLQuantizationType["MXFP4" if family == "gpt_oss" else "Q4_0"]
    file, oracle = gguf_mixtures.write(base, tmp_path, kind)
    assert_serves(file, oracle, tmp_path)


def test_dense_lfm2_as_gguf(tmp_path):
    base = vision.save_lfm2(tmp_path / "base", conv_bias=False)
    file, oracle = gguf_mixtures.write(base, tmp_path, kind=None)
    local.assert_serves(file, oracle, tmp_path, targets="all-linear")


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_rounding_at_load_spares_the_router(tmp_path, scheme):
    spec = ModelSpec.from_pretrained(mixtures.save("mixtral", tmp_path, **BLOCKS))
    checkpoint = Checkpoint(spec, scheme)
    modules = [module for module in spec.architecture.stored_modules if ".mlp." in module.name]
    unrounded = [module.name for module in modules if isinstance(checkpoint.matrix(module), torch.Tensor)]
    assert unrounded == [f"model.layers.{layer}.mlp.gate" for layer in range(2)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensor: tensor[1:], "config has 6 experts"),
        (lambda tensor: tensor[:, 2:], r"gate_up_proj.weight has the shape \[78, 104\]"),
    ],
)
def test_a_stack_of_another_shape_is_refused(tmp_path, change, cause):
    base = mixtures.save("mixtral", tmp_path / "base")
    tensors = fused_tensors(base)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    tensors[name] = change(tensors[name]).contiguous()
    with pytest.raises(StartupError, match=cause):
        Checkpoint(ModelSpec.from_pretrained(exports.with_tensors(base, tmp_path / "wrong", tensors)))


def test_ranks_divide_the_experts_or_their_blocks(tmp_path, tied):
    """Nine blocks do not go evenly into four ranks, as gpt-oss's ninety do not."""
    architecture = ModelSpec.from_pretrained(mixtures.save("gpt_oss", tmp_path, intermediate_size=288)).architecture
    down = architecture.modules["model.layers.0.mlp.experts.down_proj"]
    cuts = [shard.cut(down.expert(0)).inputs for shard in plan_shards(architecture, tensor=4)]
    assert cuts == [slice(0, 64), slice(64, 128), slice(128, 192), slice(192, 288)]
    owned = [shard.experts_of(down) for shard in plan_shards(architecture, tensor=4, expert_groups=4)]
    assert owned == [range(1), range(1, 3), range(3, 4), range(4, 6)]
    with pytest.raises(StartupError, match="3 does not divide --tensor-parallel 4"):
        plan_shards(architecture, tensor=4, expert_groups=3)
    with pytest.raises(StartupError, match="this model is dense"):
        plan_shards(ModelSpec.from_pretrained(tied).architecture, tensor=2, expert_groups=2)
