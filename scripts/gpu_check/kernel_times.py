"""A step's time by kernel, from torch's profiler."""

from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

from lorakeet.link.plan import Plan
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.report import Report
from scripts.gpu_check.timed_executor import TimedExecutor

PROFILED_STEPS = 5
NAME_LENGTH = 70


def report_kernels(
    bench: Bench, report: Report, executor: TimedExecutor, plan: Plan, label: str, summarised: int = 0
) -> None:
    """Every kernel is saved, and the slowest few are `summarised`. Kernels that overlap count in full."""
    if bench.job.rehearsal and ProfilerActivity.CUDA not in supported_activities():
        activity = ProfilerActivity.CPU
        device_type = DeviceType.CPU
    else:
        activity = ProfilerActivity.CUDA
        device_type = DeviceType.CUDA
    with profile(activities=[activity]) as profiler:
        for _ in range(PROFILED_STEPS):
            executor.runner.execute(plan).result()

    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == device_type:
            name = event.name.removeprefix("void ")[:NAME_LENGTH]
            microseconds[name] += event.time_range.elapsed_us()
            launches[name] += 1
    if not launches:
        raise RuntimeError("the profiler saw no kernel")

    for place, (name, total) in enumerate(microseconds.most_common()):
        figure = f"{label}, {launches[name] / PROFILED_STEPS:g} launches of {name}"
        report.figure(figure, total / PROFILED_STEPS / 1000, "ms", detail=place >= summarised)
