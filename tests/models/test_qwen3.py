"""Qwen3's options, against transformers. tests/server/test_families.py serves it."""

import pytest

from tests.support import quantize, tiny
from tests.support.local import assert_serves, score

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e6}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize("kernels", ["native", "reference", "triton"])
def test_each_back_end_with_every_option(tmp_path, kernels):
    options = {"attention_bias": True, "rms_norm_eps": 0.01, "rope_parameters": YARN, "max_position_embeddings": 128}
    base = tiny.save_model(tmp_path / "base", "Qwen3", **options, **WINDOWS)
    assert_serves(base, base, tmp_path, kernels=kernels)


def test_the_spelling_of_transformers_4(tmp_path):
    new = tiny.save_model(tmp_path / "new", "Qwen3", rope_parameters={"rope_theta": 1e6}, **WINDOWS)
    newer_fields = ["rope_parameters", "layer_types", "dtype"]
    old = tiny.rewritten(new, tmp_path / "old", newer_fields, rope_theta=1e6, rope_scaling=None, torch_dtype="float32")
    assert score(old).equal(score(new))
    unused_window = tiny.rewritten(old, tmp_path / "unused", use_sliding_window=False)
    assert_serves(unused_window, unused_window, tmp_path)
    assert (score(unused_window) - score(new)).abs().max() > 0.1


def test_gptq(tmp_path):
    assert_serves(*quantize.gptq(tiny.save_model(tmp_path / "base", "Qwen3"), tmp_path), tmp_path)
