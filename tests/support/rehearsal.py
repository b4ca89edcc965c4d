"""Runs a stage of `make gpu-check` in this process, which has paid for the imports already."""

import pkgutil
from dataclasses import replace

from scripts.gpu_check.bench import Bench
from scripts.gpu_check.catalog import choose
from scripts.gpu_check.report import Job, Report, read_records


def rehearse(name, folder, **sizes):
    """Returns the stage's records, by name."""
    (stage,) = choose([name])
    job = Job(run=name, stage=name, folder=str(folder), rehearsal=True)
    bench = Bench.for_job(job)
    pkgutil.resolve_name(stage.function)(replace(bench, sizes=replace(bench.sizes, **sizes)), Report(job, "a card"))
    return {record["name"]: record for record in read_records(folder, job.run)}


def failures(records):
    return {name: record["evidence"] for name, record in records.items() if record.get("passed") is False}


def passed(records):
    return [name for name, record in records.items() if record.get("passed")]
