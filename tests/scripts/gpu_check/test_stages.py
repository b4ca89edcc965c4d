"""Each stage's real code at tiny sizes. tests/gpu/test_gpu_check.py reaches their CUDA branches."""

import os
import sys
from dataclasses import asdict

import pytest
import torch

from lorakeet.executor.process.tuning_file import default_path, read_cards
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.gpu.tuning import Tuning, candidates
from scripts.gpu_check import answers
from scripts.gpu_check.stages import tune
from tests.support.rehearsal import failures, passed, rehearse

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has `make gpu-check` itself")


def test_decode(tmp_path):
    records = rehearse("decode", tmp_path)
    assert not failures(records)
    assert len(passed(records)) == 3
    assert records["step over its floor"]["value"] > 0
    assert any(name.startswith("with adapters, ") for name in records)
    assert not any("target" in record for record in records.values())


def test_experts(tmp_path):
    records = rehearse("experts", tmp_path)
    assert not failures(records)
    assert len(passed(records)) == 3
    assert records["rate of 2 rows with adapters over rate without"]["value"] > 0


def test_steps(tmp_path):
    records = rehearse("steps", tmp_path)
    assert not failures(records)
    for name in ("a row of 20 tokens among 3 short ones", "2 rows with top-p", "the host's time for that step"):
        assert records[name]["value"] > 0


def test_server(tmp_path, monkeypatch):
    """The same answers must fail once they are said to come from other adapters."""
    judge = answers.judge

    def judge_twice(report, given, *oracle):
        mislabelled = [answer._replace(adapter="a1") for answer in given]
        judge(report, mislabelled, *oracle)
        assert report.failed
        judge(report, given, *oracle)  # Its records take the place of the others.

    monkeypatch.setattr(answers, "judge", judge_twice)
    records = rehearse("server", tmp_path)
    assert not failures(records)
    assert {"answers match PEFT in float32", "nothing was compiled or captured after the warm-up"} < {*passed(records)}
    assert records["rate over PEFT's"]["value"] > 0


def test_tune_saves_a_candidate_of_every_kernel_and_only_among_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    records = rehearse("tune", tmp_path)
    assert not failures(records)
    saved = read_cards(tmp_path / "tuning.toml")["a rehearsal on cpu"]
    for kernel in vars(Tuning()):
        assert saved[kernel] in map(asdict, candidates(kernel))
    assert not default_path().exists()


@pytest.mark.parametrize(
    ("times", "best"),
    [
        ({"default": [10, 10], "other": [9, 12]}, "other"),
        ({"default": [10, 10], "other": [11, 7]}, "default"),
        ({"default": [10, 10], "other": [9.95, 10]}, "default"),
    ],
    ids=["quicker where it matters", "quicker elsewhere", "within the noise"],
)
def test_the_choice_of_tile_sizes(times, best):
    assert tune.choose(times, importances=[4, 1])[0] == best


def test_quantized(tmp_path):
    records = rehearse("quantized", tmp_path)
    assert not failures(records)
    assert len(passed(records)) == 5


def test_a_wrong_or_broken_contender_fails_alone(tmp_path, monkeypatch):
    linear = TritonKernels.linear
    monkeypatch.setattr(TritonKernels, "linear", lambda *arguments: linear(*arguments).mul_(1.1))
    monkeypatch.setattr(torch, "_scaled_mm", None)
    records = rehearse("quantized", tmp_path, rows=1, chunk=1, prompt=1)
    assert len(failures(records)) == 4
    assert "TypeError" in failures(records)["torch._scaled_mm"]
    assert passed(records) == ["torch._weight_int4pack_mm matches float32"]


def test_models(tmp_path):
    records = rehearse("models", tmp_path)
    assert passed(records) == ["models match PEFT"]
    assert records["tests passed"]["value"] == 1


def test_the_sanitizers_findings_fail_its_stage(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(f"#!{sys.executable}\nimport sys\nsys.exit(99 if 'racecheck' in sys.argv else 0)\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    records = rehearse("sanitizer", tmp_path)
    assert passed(records) == ["memcheck finds nothing"]
    assert list(failures(records)) == ["racecheck finds nothing"]
