"""The CUDA branches of the stages of `make gpu-check`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lorakeet.executor.process.tuning_file import read_cards
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.gpu.tuning import candidates
from scripts.gpu_check.stages import tune
from tests.support.rehearsal import failures, passed, rehearse


def test_machine(gpu, tmp_path):
    records = rehearse("machine", tmp_path)
    assert not failures(records)
    assert "multi_processor_count=132" in records["torch's view"]["value"]


def test_decode_compares_graphs_with_eager_steps(gpu, tmp_path):
    gpu.counting = True
    records = rehearse("decode", tmp_path)
    assert not failures(records)
    assert records["kernels"]["value"] == "triton"
    assert len(passed(records)) == 3


def test_steps_copies_a_cold_adapter_and_compiles_nothing_late(gpu, tmp_path):
    gpu.counting = True
    records = rehearse("steps", tmp_path)
    assert not failures(records)
    assert records["a cold adapter's copy"]["value"] > 0


@pytest.fixture
def tuning_in_threads(monkeypatch):
    """Another process would have no pretend GPU."""
    monkeypatch.setattr(tune, "_workers", ThreadPoolExecutor)


def test_tune_times_graphs_and_never_saves_wrong_sizes(gpu, tmp_path, monkeypatch, tuning_in_threads):
    wrong, right = candidates("lora")[:2]
    linear = TritonKernels.linear

    def spoilt_linear(kernels, x, weight, slices, segments):
        y = linear(kernels, x, weight, slices, segments)
        if segments.rank and kernels.tuning.lora == wrong:
            y[0].fill_(torch.nan)
        return y

    monkeypatch.setattr(TritonKernels, "linear", spoilt_linear)
    records = rehearse("tune", tmp_path)
    assert list(failures(records).values()) == ["relative error inf"]
    assert read_cards(tmp_path / "tuning.toml")["a rehearsal on Pretend GPU"]["lora"] == vars(right)
    assert gpu.replays
    assert not any(variant.in_capture for variant in gpu.variants)
