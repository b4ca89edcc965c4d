"""The command: its stages' processes, its limits and its results."""

import json
import math
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from scripts.gpu_check import supervise
from scripts.gpu_check.__main__ import main
from scripts.gpu_check.catalog import STAGES, Stage, choose
from scripts.gpu_check.packages import ROOT
from scripts.gpu_check.report import RESULTS_FILE, Job, Report, at_least, at_most
from scripts.gpu_check.run import Run, Settings
from tests.support.calls import eventually

COMMAND = [sys.executable, "-m", "scripts.gpu_check"]
WITHOUT_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def faulty(name, needs=()):
    return Stage(name, f"tests.scripts.gpu_check.faulty_stages:{name}", needs, "It goes wrong")


def make_run(folder, run_seconds=math.inf):
    settings = {"tuning_file": None, "rehearsal": True, "stage_seconds": None, "run_seconds": run_seconds}
    return Run(Settings(folder=folder, wheels=folder, **settings))


def saved(folder):
    path = folder / RESULTS_FILE
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(record["stage"], record["name"]): record for record in records}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_rehearsal_passes_and_calls_nothing_a_measurement(tmp_path):
    command = [*COMMAND, "--rehearse", "--only", "machine,parity", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=WITHOUT_GPU, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    records = saved(tmp_path)
    assert records["parity", "tests passed"]["value"] == 1
    assert "torch 2." in records["machine", "versions"]["value"]
    assert records["machine", "copy bandwidth"]["card"] == "no GPU"
    assert all(record["rehearsal"] for record in records.values())
    assert all("NOT a measurement" in line for line in done.stdout.splitlines() if "TB/s" in line)
    assert "TB/s" in (tmp_path / "log.txt").read_text()


def test_without_a_gpu_it_says_so_and_stops(tmp_path):
    done = subprocess.run([*COMMAND, "--out", tmp_path], cwd=ROOT, env=WITHOUT_GPU, capture_output=True, text=True)
    assert done.returncode == 1
    assert "torch finds no GPU, so nothing was checked or measured" in done.stderr
    assert list(saved(tmp_path)) == [("packages", "taken from wheels"), ("machine", "stage")]


def test_stages_that_hang_crash_or_lack_a_package_keep_their_figures_and_stop_no_other(tmp_path, monkeypatch, capsys):
    def clock():
        """However slow this machine is, the limit passes only once the stage hangs."""
        records = saved(tmp_path)
        hangs = ("hang", "children") in records and ("hang", "stage") not in records
        return time.monotonic() + 1000 * hangs

    monkeypatch.setattr(supervise, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    stages = [faulty("hang"), faulty("crash"), faulty("lacking", needs=("no-such-package", "torch"))]
    assert not make_run(tmp_path).run(stages)

    records = saved(tmp_path)
    assert next(iter(records.values()))["evidence"] == "not run, for lack of no-such-package"
    assert records["hang", "stage"]["evidence"].startswith("cut off")
    assert all(map(is_gone, records["hang", "children"]["value"]))
    assert records["crash", "before the crash"]["value"] == 1.5
    assert records["crash", "stage"]["evidence"].startswith("ended by SIGKILL")
    printed = capsys.readouterr().out
    assert " in hang\n" in printed  # from its stack
    assert "--only hang,crash,lacking" in printed


def test_a_stage_ends_with_a_run_that_is_killed(tmp_path):
    stage = faulty("hang_alone")
    job = Job(run="", stage=stage.name, folder=str(tmp_path), rehearsal=True)
    command = [sys.executable, "-m", "scripts.gpu_check.child", stage.function, job.to_json()]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, process_group=0) as child:
        eventually(lambda: (stage.name, "processes") in saved(tmp_path), seconds=100)
        child.stdin.close()
        eventually(lambda: all(map(is_gone, saved(tmp_path)[stage.name, "processes"]["value"])))


def test_no_stage_starts_once_the_runs_time_is_spent(tmp_path):
    assert not make_run(tmp_path, run_seconds=1).run(choose(["machine"]))
    assert "--minutes" in saved(tmp_path)["machine", "stage"]["evidence"]


def test_targets_are_judged_and_fail_no_stage(tmp_path, capsys):
    report = Report(Job(run="", stage="decode", folder=str(tmp_path), rehearsal=False), "a card")
    report.figure("step", 9.5, "ms", at_most(7.92))
    report.figure("share", 0.9, "", at_least(0.85))
    assert capsys.readouterr().out.splitlines() == [
        "[decode] step: 9.5 ms (target on an H100: at most 7.92, MISSED)",
        "[decode] share: 0.9 (target on an H100: at least 0.85, met)",
    ]
    assert not report.failed


def test_stages_are_listed_and_chosen():
    listing = CliRunner().invoke(main, ["--list"]).output
    assert all(stage.name in listing and stage.limit < 300 for stage in STAGES)
    assert [stage.name for stage in choose(["tune", "tests", "parity"])] == ["tune", "parity", "models"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only", "decode,tuning"], "'tuning' is not one of machine, parity"),
        (["--rehearse", "--tuning", "file"], "takes no --tuning"),
        (["--wheels", "docs"], "has no wheels"),
    ],
)
def test_bad_flags(flags, cause):
    result = CliRunner().invoke(main, flags)
    assert result.exit_code == 2
    assert cause in result.output
