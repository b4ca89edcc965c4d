"""Prints and saves each result as soon as it is known, so a stage that is cut off keeps what it had."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lorakeet.common.errors import first_line

RESULTS_FILE = "results.jsonl"
LOG_FILE = "log.txt"
TUNING_FILE = "tuning.toml"

Record = dict[str, Any]  # a line of RESULTS_FILE


@dataclass(frozen=True)
class Job:
    """One stage of one run, as its processes are told of it."""

    run: str  # when the run began
    stage: str
    folder: str  # for the results
    rehearsal: bool
    tuning_file: str | None = None  # None stands for the server's default.

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        return cls(**json.loads(text))


class Target(NamedTuple):
    """What a figure should be on an H100. Missing it does not fail a stage."""

    bound: float
    is_upper: bool

    def __str__(self) -> str:
        return f"{'at most' if self.is_upper else 'at least'} {self.bound:.3g}"

    def is_met_by(self, value: float) -> bool:
        return value <= self.bound if self.is_upper else value >= self.bound


def at_most(bound: float) -> Target:
    return Target(bound, is_upper=True)


def at_least(bound: float) -> Target:
    return Target(bound, is_upper=False)


class Report:
    def __init__(self, job: Job, card: str | None = None) -> None:
        self.job = job
        self.failed = False
        self.card = card

    def fact(self, name: str, value: object, detail: bool = False) -> None:
        """Records something that was not timed. A detail is left out of the closing summary."""
        self._add({"kind": "fact", "name": name, "value": value, "detail": detail})

    def figure(self, name: str, value: float, unit: str, target: Target | None = None, detail: bool = False) -> None:
        """Records a measurement. A rehearsal's is marked as none, and is held to no target."""
        record: Record = {"kind": "figure", "name": name, "value": value, "unit": unit, "detail": detail}
        if target is not None and not self.job.rehearsal:
            record["target"] = str(target)
            record["met"] = target.is_met_by(value)
        self._add(record)

    def check(self, name: str, passed: bool, evidence: str, detail: bool = False) -> None:
        self.failed |= not passed
        self._add({"kind": "check", "name": name, "passed": passed, "evidence": evidence, "detail": detail})

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """An error in the block fails the stage, which still goes on to its next part."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(name, passed=False, evidence=f"{type(error).__name__}: {first_line(error)}")

    def _add(self, record: Record) -> None:
        job = self.job
        record = {"run": job.run, "stage": job.stage, "card": self.card, "rehearsal": job.rehearsal} | record
        with Path(job.folder, RESULTS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        print(describe(record), flush=True)


def read_records(folder: Path, run: str) -> list[Record]:
    records = []
    for line in (folder / RESULTS_FILE).read_text(encoding="utf-8").splitlines():
        try:
            records.append(json.loads(line))
        except ValueError:
            print(f"A line of {RESULTS_FILE} is damaged, and is left out: {line[:80]!r}")
    return [record for record in records if record["run"] == run]


def describe(record: Record) -> str:
    return f"[{record['stage']}] {record['name']}: {_describe_value(record)}"


def _describe_value(record: Record) -> str:
    if record["kind"] == "check":
        return f"{'passed' if record['passed'] else 'FAILED'} ({record['evidence']})"
    if record["kind"] == "fact":
        return str(record["value"])

    value = record["value"]
    number = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    text = f"{number} {record['unit']}".rstrip()
    if record["rehearsal"]:
        return f"{text} (a rehearsal, NOT a measurement)"
    if "target" in record:
        return f"{text} (target on an H100: {record['target']}, {'met' if record['met'] else 'MISSED'})"
    return text
