"""Checkpoints that AutoAWQ packed."""

import pytest
from safetensors.torch import load_file

from lorakeet.common.errors import StartupError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from tests.executor.test_room import SIZES, counted_over_held
from tests.support import qlora, quantize, tiny
from tests.support.local import assert_serves, expected, score

CONFIG = {"quant_method": "awq", "bits": 4, "group_size": 8}


@pytest.fixture(scope="module")
def folders(untied, tmp_path_factory):
    return quantize.awq(untied, tmp_path_factory.mktemp("awq"))


@pytest.mark.parametrize("kernels", ["native", "triton", "reference"])
def test_each_back_end(tmp_path, kernels):
    base = tiny.save_model(tmp_path / "base", **qlora.FEW_GROUPS)
    folder, widened = quantize.awq(base, tmp_path, group=32)
    adapter = tiny.save_adapter(widened, tmp_path / "adapter", use_dora=True)
    assert (score(folder, adapter, kernels=kernels) - expected(tiny.load_peft(widened, adapter))).abs().max() < 2e-3


def test_every_value_is_the_librarys(folders):
    folder, oracle = folders
    checkpoint = Checkpoint(ModelSpec.from_pretrained(folder))
    for name, widened in load_file(oracle / "model.safetensors").items():
        assert checkpoint.tensor(name).equal(widened), name


@pytest.mark.parametrize("options", [{}, {"group": -1}, {"skip": ["k_proj", "layers.1.mlp"]}])
def test_options(tied, tmp_path, options):
    assert_serves(*quantize.awq(tied, tmp_path, **options), tmp_path)


def test_weights_are_counted_as_they_are_held(tmp_path):
    folder, _ = quantize.awq(tiny.save_model(tmp_path / "base", **SIZES), tmp_path, group=64, skip=["up_proj"])
    assert counted_over_held(folder, "auto") == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("change", [{"version": "GEMM"}, {"format": "gemm", "backend": "autoawq"}])
def test_other_spellings(folders, tmp_path, change):
    folder, _ = folders
    assert score(tiny.rewritten(folder, tmp_path / "model", quantization_config=CONFIG | change)).equal(score(folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "gemv"}, "version 'gemv'"),
        ({"version": "marlin"}, "version 'marlin'"),
        ({"format": "gemv_fast"}, "version 'gemv_fast'"),
        ({"version": "gemm", "backend": "llm-awq"}, "llm-awq"),
        ({"bits": 8}, "bits=8"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"group_size": 16}, "do not fit each other or the config"),
    ],
)
def test_what_is_not_served_is_named(folders, tmp_path, change, cause):
    with pytest.raises(StartupError, match=cause):
        score(tiny.rewritten(folders[0], tmp_path / "model", quantization_config=CONFIG | change))
