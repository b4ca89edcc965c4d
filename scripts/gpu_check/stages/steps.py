"""The steps that a greedy decoding benchmark hides."""

import queue
import statistics
import time
from collections.abc import Sequence

from lorakeet.executor.process.copier import Copier
from lorakeet.link.plan import Copied, Sampling
from scripts.gpu_check import random_model
from scripts.gpu_check.bench import Bench, Sizes
from scripts.gpu_check.kernel_times import report_kernels
from scripts.gpu_check.report import Report, at_most
from scripts.gpu_check.timed_executor import Row, TimedExecutor, timed_executor

TOP_P = Sampling(temperature=1, top_p=0.9)
PENALTIES = Sampling(repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.1)
MOST_HOST_MS = 1.5


def run(bench: Bench, report: Report) -> None:
    with timed_executor(bench, report) as executor:
        cases = _cases(bench.sizes, executor)
        for name, rows in cases.items():
            with report.part(name):
                report.figure(name, 1000 * executor.seconds(executor.prepare(rows)), "ms")
        with report.part("a cold adapter"):
            _time_cold_adapter(bench, report, executor)
        with report.part("host time"):
            _time_host(bench.sizes, report, executor)
        late = executor.runner.late_compiles
        report.check("nothing was compiled or captured after the warm-up", late == 0, f"{late} were")

        with report.part("the profiles"):  # They come last, since launches stay slower once one has run.
            for name, rows in cases.items():
                report_kernels(bench, report, executor, executor.prepare(rows), name)


def _cases(sizes: Sizes, executor: TimedExecutor) -> dict[str, Sequence[Row]]:
    decoding = executor.decoding_rows
    slot = executor.slots[-1]
    short_rows = 2 * sizes.rows - 1
    return {
        f"{sizes.rows} greedy rows": decoding(sizes.rows),
        f"a mixed step of {sizes.rows - 1} rows and {sizes.chunk} prompt tokens": [
            *decoding(sizes.rows - 1),
            Row(slot, context=0, count=sizes.chunk),
        ],
        f"a prompt of {sizes.prompt} tokens": [Row(slot, context=0, count=sizes.prompt)],
        f"{short_rows + 1} short rows": decoding(short_rows + 1),
        f"a row of {sizes.long_row} tokens among {short_rows} short ones": [
            *decoding(short_rows),
            Row(slot, context=sizes.long_row),
        ],
        f"{sizes.rows} rows with top-p": decoding(sizes.rows, TOP_P),
        f"{sizes.rows} rows with penalties": decoding(sizes.rows, PENALTIES),
        "a single row": decoding(1),
    }


def _time_cold_adapter(bench: Bench, report: Report, executor: TimedExecutor) -> None:
    """Steps run one at a time here, so that a stall of any of them shows in full."""
    if not bench.is_gpu:
        report.fact("a cold adapter", "only a GPU copies one beside its steps, so that was not rehearsed")
        return
    runner = executor.runner
    plan = executor.prepare(executor.decoding_rows(bench.sizes.rows))
    install, _ = executor.local.stage(random_model.draw_adapter(bench, executor.spec, bench.sizes.rank))
    ends: queue.SimpleQueue[tuple[Copied, float]] = queue.SimpleQueue()
    copier = Copier(runner.adapters, lambda _: executor.local.memory, lambda end: ends.put((end, time.perf_counter())))

    def step_seconds(since: float) -> float:
        runner.execute(plan).result()
        return time.perf_counter() - since

    usual = statistics.median(step_seconds(time.perf_counter()) for _ in range(bench.sizes.repeats))
    started = time.perf_counter()
    copier.start(install)
    beside_copy = [step_seconds(started)]
    while ends.empty():
        beside_copy.append(step_seconds(time.perf_counter()))
    copied, ended = ends.get()
    if copied.failure:
        raise RuntimeError(copied.failure)
    report.figure("a cold adapter's copy", 1000 * (ended - started), "ms")
    report.figure("the longest step beside that copy", 1000 * max(beside_copy), "ms")
    report.figure("the median step before it", 1000 * usual, "ms")


def _time_host(sizes: Sizes, report: Report, executor: TimedExecutor) -> None:
    """The host's time is that of queuing a step and of reading its result, without the wait between the two."""
    plan = executor.prepare(executor.decoding_rows(sizes.most_rows))
    report.figure(f"{sizes.most_rows} greedy rows", 1000 * executor.seconds(plan), "ms")
    samples = []
    for _ in range(sizes.rounds * sizes.repeats):
        started = time.perf_counter()
        outcome = executor.runner.execute(plan)
        queued = time.perf_counter()
        outcome.sampled()
        done = time.perf_counter()
        outcome.result()
        samples.append(queued - started + time.perf_counter() - done)
    report.figure("the host's time for that step", 1000 * statistics.median(samples), "ms", at_most(MOST_HOST_MS))
