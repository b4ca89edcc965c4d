"""One run of some stages: what they need, each in turn, and a summary. This process never imports torch."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import click

from scripts.gpu_check.catalog import Stage
from scripts.gpu_check.child import NO_GPU_STATUS
from scripts.gpu_check.packages import ROOT, Supply, project_requirement
from scripts.gpu_check.report import LOG_FILE, Job, Report, describe, read_records
from scripts.gpu_check.supervise import run_limited, say

LEAST_SECONDS = 20  # With less of the run's time left, no stage is started.
LOG_TAIL = 4000  # characters
SUMMARY_FAILURES = 20  # The summary must fit where only the end of the output is seen.
WHEELS_ADVICE = "Install them, or run `make gpu-wheels` where there is a network and bring build/gpu-wheels along."


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    wheels: Path
    tuning_file: str | None
    rehearsal: bool
    stage_seconds: float | None  # None leaves each stage its own limit.
    run_seconds: float


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._id = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._deadline = time.monotonic() + settings.run_seconds
        self._log = settings.folder / LOG_FILE
        self._passed: set[str] = set()

    def run(self, stages: Sequence[Stage]) -> bool:
        """Returns whether every stage passed."""
        with tempfile.TemporaryDirectory(prefix="wheels-") as unpacked:
            runnable = self._supply_packages(stages, Path(unpacked))
            try:
                for stage in runnable:
                    self._run_stage(stage, Path(unpacked))
            except KeyboardInterrupt:
                say("The run was interrupted.", self._log)
        self._summarise(stages)
        return len(self._passed) == len(stages)

    def _job(self, stage_name: str) -> Job:
        settings = self._settings
        return Job(self._id, stage_name, str(settings.folder), settings.rehearsal, settings.tuning_file)

    def _supply_packages(self, stages: Sequence[Stage], unpacked: Path) -> list[Stage]:
        """Names all that is missing before any stage starts, and returns the stages that can run."""
        supply = Supply(self._settings.wheels)
        runnable = []
        for stage in stages:
            lacking = supply.provide(map(project_requirement, stage.needs))
            if lacking:
                self._conclude(stage, passed=False, evidence=f"not run, for lack of {', '.join(lacking)}")
            else:
                runnable.append(stage)
        if len(runnable) < len(stages):
            say(f"Some packages are missing. {WHEELS_ADVICE}", self._log)

        supply.unpack(unpacked)
        used = ", ".join(f"{name} {wheel.version}" for name, wheel in supply.used.items())
        report = Report(self._job("packages"))
        report.fact("taken from wheels", used or "none")
        if supply.unsuited:
            report.fact("at other versions than the project asks for", "; ".join(sorted(supply.unsuited)))
        return runnable

    def _run_stage(self, stage: Stage, unpacked: Path) -> None:
        started = time.monotonic()
        seconds_left = self._deadline - started
        if seconds_left < LEAST_SECONDS:
            self._conclude(stage, passed=False, evidence="not run, since --minutes left no time")
            return
        limit = min(self._settings.stage_seconds or stage.limit, seconds_left)

        say(f"\n== {stage.name}, within {limit:.0f} s: {stage.summary}", self._log)
        command = [sys.executable, "-m", "scripts.gpu_check.child", stage.function, self._job(stage.name).to_json()]
        # A stage that is killed cannot remove its own files.
        with tempfile.TemporaryDirectory(prefix="stage-", ignore_cleanup_errors=True) as scratch:
            status = run_limited(command, _environment(unpacked, scratch), limit, self._log)
            for left_log in Path(scratch).glob("*.log"):
                tail = left_log.read_text(errors="replace")[-LOG_TAIL:]
                say(f"A server that the stage left running had logged:\n{tail}", self._log)

        if status == NO_GPU_STATUS:
            self._conclude(stage, passed=False, evidence="not run, for lack of a GPU")
            raise click.ClickException(
                "torch finds no GPU, so nothing was checked or measured. --rehearse runs the stages without one."
            )
        self._conclude(stage, passed=status == 0, evidence=_describe_end(status, time.monotonic() - started))

    def _conclude(self, stage: Stage, passed: bool, evidence: str) -> None:
        Report(self._job(stage.name)).check("stage", passed, evidence)
        if passed:
            self._passed.add(stage.name)

    def _summarise(self, stages: Sequence[Stage]) -> None:
        records = read_records(self._settings.folder, self._id)
        title = "Summary of a REHEARSAL, which measures nothing" if self._settings.rehearsal else "Summary"
        card = next((record["card"] for record in records if record["card"]), "none was reached")
        lines = ["", f"== {title}. The card: {card}"]
        failures = 0
        for record in records:
            is_failure = record["kind"] == "check" and not record["passed"] and record["name"] != "stage"
            failures += is_failure
            if not record["detail"] and not (is_failure and failures > SUMMARY_FAILURES):
                lines.append(describe(record))
        if failures > SUMMARY_FAILURES:
            lines.append(f"{failures - SUMMARY_FAILURES} more checks failed.")

        unfinished = [stage.name for stage in stages if stage.name not in self._passed]
        if unfinished:
            lines.append(f"To repeat what failed or did not run: make gpu-check ARGS='--only {','.join(unfinished)}'")
        lines.append(f"Every result is in {self._settings.folder}.")
        say("\n".join(lines), self._log)


def _environment(unpacked: Path, scratch: str) -> dict[str, str]:
    paths = [str(unpacked), str(ROOT / "src"), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": scratch,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def _describe_end(status: int | None, seconds: float) -> str:
    if status is None:
        return f"cut off after {seconds:.0f} s"
    if status < 0:
        return f"ended by {signal.Signals(-status).name} after {seconds:.0f} s"
    return f"in {seconds:.0f} s"
