"""Checkpoints that bitsandbytes saved in NF4 and FP4, against transformers and PEFT on the same files."""

import json

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.common.errors import StartupError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from tests.executor.test_room import SIZES, counted_over_held, held_bytes
from tests.support import exports, local, qlora, tiny
from tests.support.local import score
from tests.support.qlora import FP4, NF4, NF4_DOUBLE

WEIGHT = "model.layers.0.mlp.up_proj.weight"
STATE = f"{WEIGHT}.quant_state.bitsandbytes__nf4"


@pytest.fixture(scope="module")
def checkpoint(untied, tmp_path_factory):
    return qlora.save(qlora.load(untied, NF4_DOUBLE), untied, tmp_path_factory.mktemp("nf4") / "model")


def assert_serves(folder, tmp_path):
    """With and without an adapter that was made on the checkpoint itself."""
    model = qlora.load(folder)
    assert (score(folder) - local.expected(model)).abs().max() < 2e-3
    adapted = qlora.save_adapter(model, tmp_path / "adapter", use_dora=True)
    assert (score(folder, tmp_path / "adapter") - local.expected(adapted)).abs().max() < 2e-3


@pytest.mark.parametrize(
    "settings",
    [
        NF4,
        FP4,
        FP4 | {"bnb_4bit_use_double_quant": True},
        NF4_DOUBLE | {"bnb_4bit_quant_storage": "bfloat16"},
        NF4 | {"bnb_4bit_quant_storage": "float32"},
        NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "k_proj"]},
        NF4 | {"llm_int8_skip_modules": ["up_proj"]},  # A list without the head has it rounded too.
    ],
)
def test_each_setting(untied, tmp_path, settings):
    folder = qlora.save(qlora.load(untied, settings), untied, tmp_path / "model")
    assert_serves(folder, tmp_path)
    assert (score(folder) - score(untied)).abs().max() > 0.1


@pytest.mark.parametrize("kernels", ["native", "triton", "reference"])
def test_each_back_end(tmp_path, kernels):
    base = tiny.save_model(tmp_path / "base", **qlora.FEW_GROUPS)
    model = qlora.load(base, NF4_DOUBLE)
    qlora.round_again(model.model.layers[0].self_attn.o_proj, quant_type="fp4")
    folder = qlora.save(model, base, tmp_path / "model")
    expected = local.expected(qlora.save_adapter(model, tmp_path / "adapter", use_dora=True))
    assert (score(folder, tmp_path / "adapter", kernels=kernels) - expected).abs().max() < 2e-3


def test_the_parts_of_a_fused_layer_may_differ(tied, tmp_path):
    model = qlora.load(tied, NF4)
    first, second = model.model.layers
    qlora.round_again(first.self_attn.k_proj, quant_type="fp4")
    qlora.round_again(first.mlp.up_proj, quant_type="nf4", blocksize=32, compress_statistics=False)
    qlora.round_again(second.self_attn.v_proj, quant_type="nf4", blocksize=4096)
    qlora.round_again(second.mlp.down_proj, quant_type="nf4", blocksize=256)
    assert_serves(qlora.save(model, tied, tmp_path / "model"), tmp_path)


def test_a_pickle_and_shards_read_alike(untied, checkpoint, tmp_path):
    pickled = tiny.rewritten(checkpoint, tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    qlora.load(untied, NF4_DOUBLE).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    expected = score(checkpoint)
    assert score(pickled).equal(expected)
    assert score(tmp_path / "shards").equal(expected)


def test_the_tensors_decide_what_is_rounded(checkpoint, tmp_path):
    """Its config has no quant_method, as the oldest have not, and lists modules that are rounded all the same."""
    config = {"load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.0"]}
    assert score(tiny.rewritten(checkpoint, tmp_path / "model", quantization_config=config)).equal(score(checkpoint))


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_weights_stay_four_bits_and_are_counted_so(untied, checkpoint, tmp_path, kernels):
    base = tiny.save_model(tmp_path / "base", **SIZES)
    model = qlora.load(base, NF4_DOUBLE)
    qlora.round_again(model.model.layers[0].mlp.down_proj, quant_type="nf4", blocksize=1024)
    folder = qlora.save(model, base, tmp_path / "model")
    assert counted_over_held(folder, kernels) == pytest.approx(1, abs=0.02)
    assert counted_over_held(checkpoint, kernels) == pytest.approx(1, abs=0.05)

    spec = ModelSpec.from_pretrained(folder)
    layers = local.LocalExecutor(spec, kernels, "cpu", "float32", local.SMALL).runner.model.layers
    values = sum(layer.in_features * layer.out_features for layer in qlora.rounded_layers(model).values())
    assert 8 * held_bytes(layers) / values < 4.7


def with_state(**changes):
    def change(tensors):
        state = json.loads(tensors[STATE].numpy().tobytes()) | changes
        tensors[STATE] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)

    return change


def changed(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name])})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop(STATE), f"lacks the tensor {STATE}"),
        (lambda tensors: tensors.pop(f"{WEIGHT}.absmax"), f"lacks the tensor {WEIGHT}.absmax"),
        (lambda tensors: tensors.pop(f"{WEIGHT}.nested_absmax"), f"lacks the tensor {WEIGHT}.nested_absmax"),
        (changed(STATE, lambda state: state[:-9]), "quant_state of model.layers.0.mlp.up_proj is not JSON"),
        (with_state(shape=[104, 136]), r"has the shape \[104, 136\], but the config needs \[136, 104\]"),
        (with_state(blocksize=0), "blocksize=0"),
        (with_state(blocksize=128), "do not fit"),
        (with_state(nested_offset=None), "do not fit"),
        (changed(WEIGHT, lambda packed: packed[1:]), "do not fit"),
        (changed(f"{WEIGHT}.quant_map", lambda table: table[:8]), "do not fit"),
        (changed(f"{WEIGHT}.quant_map", lambda table: table / 0), "NaN"),
        (changed(f"{WEIGHT}.nested_absmax", lambda scales: scales / 0), "NaN"),
    ],
)
def test_damage_is_named(checkpoint, tmp_path, damage, cause):
    tensors = load_file(checkpoint / "model.safetensors")
    damage(tensors)
    spec = ModelSpec.from_pretrained(exports.with_tensors(checkpoint, tmp_path / "model", tensors))
    with pytest.raises(StartupError, match=cause):
        Checkpoint(spec).tensor(WEIGHT)


def test_the_8_bit_form_is_refused_by_name(tied, tmp_path):
    config = {"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}
    with pytest.raises(StartupError, match=r"load_in_8bit.*--quantize int8"):
        score(tiny.rewritten(tied, tmp_path / "model", quantization_config=config))
