"""A mixture of experts: its decode step with adapters on attention and on every expert, and without."""

from dataclasses import replace

from lorakeet.link.plan import Plan
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.kernel_times import report_kernels
from scripts.gpu_check.report import Report, at_least
from scripts.gpu_check.stages.decode import SUMMARISED_KERNELS, compare_with_eager_steps
from scripts.gpu_check.timed_executor import NO_ADAPTER, timed_executor

# A quarter of Qwen3-30B-A3B's layers, with 8 adapters.
QWEN3_MOE = {"vocabulary": 151936, "hidden": 2048, "intermediate": 768, "layers": 12, "kv_heads": 4, "rows": 8}
QWEN3_EXPERTS = {"experts": 128, "chosen": 8, "own_head_dim": 128}
REHEARSED_EXPERTS = {"experts": 2, "chosen": 1}
LEAST_SHARE_OF_BASE_RATE = 0.75


def run(bench: Bench, report: Report) -> None:
    changes = REHEARSED_EXPERTS if bench.job.rehearsal else QWEN3_MOE | QWEN3_EXPERTS
    bench = replace(bench, sizes=replace(bench.sizes, **changes))
    sizes = bench.sizes
    with timed_executor(bench, report) as executor:
        for rows in (sizes.most_rows // 4, sizes.rows):
            with_adapters = executor.prepare(executor.decoding_rows(rows))
            without = Plan(0, 0, chunks=[chunk._replace(slot=NO_ADAPTER) for chunk in with_adapters.chunks])
            seconds = executor.seconds(with_adapters)
            base_seconds = executor.seconds(without)
            report.figure(f"step of {rows} rows with {sizes.rows} adapters", 1000 * seconds, "ms")
            report.figure(f"step of {rows} rows without adapters", 1000 * base_seconds, "ms")
            target = at_least(LEAST_SHARE_OF_BASE_RATE)
            report.figure(f"rate of {rows} rows with adapters over rate without", base_seconds / seconds, "", target)
        with report.part("the profile"):
            report_kernels(bench, report, executor, with_adapters, "with adapters", SUMMARISED_KERNELS)
        compare_with_eager_steps(bench, report, executor)
