"""Quantized bases under full-precision adapters, and the FP8 cache."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from scripts.server import Server
from tests.support import exports, local, quantize, tiny, vision
from tests.support.calls import SCORED, ask, assert_matches
from tests.support.local import assert_serves, score

FP8, INT8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}, {"type": "int", "num_bits": 4}
DYNAMIC = {"strategy": "token", "dynamic": True}
GROUPS = {"strategy": "group", "group_size": 8}


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (FP8 | {"strategy": "tensor"}, {"input_activations": FP8 | {"strategy": "tensor"}}),
        (FP8 | {"strategy": "channel"}, {"input_activations": FP8 | DYNAMIC, "ignore": []}),
        (FP8 | {"strategy": "block", "block_structure": [32, 32]}, {}),
        (INT8 | {"strategy": "channel"}, {"input_activations": INT8 | DYNAMIC}),
        (INT8 | GROUPS, {"ignore": ["lm_head", "re:.*k_proj", "model.layers.1.mlp.down_proj"]}),
        (INT4 | GROUPS, {}),
        (INT4 | GROUPS | {"symmetric": False}, {}),
    ],
)
def test_compressed_tensors(untied, tmp_path, weights, options):
    folder, oracle = quantize.compressed(untied, tmp_path, weights, **options)
    assert_serves(folder, oracle, tmp_path)
    assert (score(folder) - score(untied)).abs().max() > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffled": True},
        {"bits": 8, "group": -1, "version": "gptq_v2"},
        {"bits": 3},
        {"bits": 2, "skip": ["up_proj"]},
    ],
)
def test_gptq(tied, tmp_path, options):
    assert_serves(*quantize.gptq(tied, tmp_path, **options), tmp_path)


@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_the_other_kernels(tied, tmp_path, kernels):
    assert_serves(*quantize.gptq(tied, tmp_path, group=64, shuffled=True), tmp_path, kernels=kernels)


def test_weights_stay_small(tied, tmp_path):
    spec = ModelSpec.from_pretrained(quantize.gptq(tied, tmp_path)[0])
    layer = LocalExecutor(spec, "auto", local.DEVICE, "float32", local.SMALL).runner.model.layers[0]
    ((weight, _),) = layer.blocks[1].branch._gate_up._products
    assert weight.data.nbytes == weight.inputs * weight.outputs // 2


def test_quantizing_at_load(untied, tmp_path):
    tensors = load_file(untied / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 2]:
        groups = [(group, group.abs().amax(1, keepdim=True) / 127) for group in tensors[name].split(64, 1)]
        tensors[name] = torch.cat([(group / scale).round() * scale for group, scale in groups], 1)
    oracle = exports.with_tensors(untied, tmp_path / "oracle", tensors)
    adapter = tiny.save_adapter(untied, tmp_path / "adapter")
    expected = local.expected(tiny.load_peft(oracle, adapter))
    assert (score(untied, adapter, quantize="int8") - expected).abs().max() < 2e-3
    assert 2e-3 < (score(untied, quantize="int8") - score(untied)).abs().max() < 0.3


@pytest.mark.parametrize("scheme", ["compressed", "gptq"])
def test_lfm2_vl_with_its_tower(tmp_path, scheme):
    base = vision.save_lfm2_vl(tmp_path / "base")
    if scheme == "gptq":
        folder, widened = quantize.gptq(base, tmp_path, group=8, skip=["linear_1"])
    else:
        folder, widened = quantize.compressed(base, tmp_path, FP8 | {"strategy": "channel"}, ["lm_head", "re:.*fc2"])
    adapter = tiny.save_adapter(widened, tmp_path / "adapter", target_modules=["q_proj", "fc1", "in_proj", "linear_2"])
    oracle = vision.Oracle(widened, adapter, "a<image>b", [image := vision.picture(100, 60)])
    with Server(folder, "--adapter", f"a={adapter}") as server:
        answer = ask(server, "a<image>b", images=[vision.encoded(image)], adapter="a", max_tokens=1, **SCORED)
    assert_matches(answer, oracle.prompt, oracle)


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",), ()])
def test_the_fp8_cache_uses_the_checkpoints_scales(tied, tmp_path, names):
    scales = [0.004, 0.3][: len(names)]  # The first makes some keys saturate.
    more = {
        f"model.layers.{at}.self_attn.{n}": torch.tensor(s) for at in (0, 1) for n, s in zip(names, scales, strict=True)
    }
    folder = exports.with_tensors(tied, tmp_path / "model", load_file(tied / "model.safetensors") | more)

    def rounded_attention(module, query, key, value, *arguments, **options):
        pairs = zip((key, value), (scales * 2 or [1, 1])[:2], strict=True)
        kept = [(x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs]
        return sdpa_attention_forward(module, query, *kept, *arguments, **options)

    AttentionInterface.register("rounded", rounded_attention)
    oracle = tiny.load_model(tied)
    oracle.config._attn_implementation = "rounded"
    assert (score(folder, fp8_cache=True) - local.expected(oracle)).abs().max() < 2e-3
    assert score(folder).equal(score(tied))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": "nvfp4-pack-quantized"}, "nvfp4"), ({"transform_config": {"config_groups": {"u": {}}}}, "transform")],
)
def test_other_schemes_stop_start_up(tied, tmp_path, change, cause):
    folder = exports.with_tensors(tied, tmp_path / "model", load_file(tied / "model.safetensors"))
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "compressed-tensors"} | change)
    with pytest.raises(StartupError, match=cause):
        score(folder)
