"""The decode step against its targets, its time by kernel, and graphs against eager steps."""

from lorakeet.link.plan import Plan, Result, Sampling
from scripts.bench.ceilings import Costs
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.kernel_times import report_kernels
from scripts.gpu_check.report import Report, at_least, at_most
from scripts.gpu_check.timed_executor import NO_ADAPTER, Row, TimedExecutor, timed_executor

H100_FLOOR_MS = 6.6  # the step's bytes, at 3.0 TB/s
MOST_OVER_FLOOR = 1.2
LEAST_SHARE_OF_BASE_RATE = 0.85
SUMMARISED_KERNELS = 10


def run(bench: Bench, report: Report) -> None:
    bandwidth = bench.copy_bandwidth()
    report.figure("copy bandwidth", bandwidth / 1e12, "TB/s", detail=True)
    with timed_executor(bench, report) as executor:
        with_adapters = executor.prepare(executor.decoding_rows(bench.sizes.rows))
        without = Plan(0, 0, chunks=[chunk._replace(slot=NO_ADAPTER) for chunk in with_adapters.chunks])
        with report.part("timing"):
            _time_steps(bench, report, executor, with_adapters, without, bandwidth)
        with report.part("the profile"):  # It comes after the timing, since launches stay slower once it has run.
            report_kernels(bench, report, executor, with_adapters, "with adapters", SUMMARISED_KERNELS)
            report_kernels(bench, report, executor, without, "without adapters")
        compare_with_eager_steps(bench, report, executor)


def _time_steps(
    bench: Bench, report: Report, executor: TimedExecutor, with_adapters: Plan, without: Plan, bandwidth: float
) -> None:
    sizes = bench.sizes
    costs = Costs.of(executor.spec, sizes.rank)
    floor = costs.step_bytes(rows=sizes.rows, adapters=sizes.rows, context=sizes.context) / bandwidth

    seconds = executor.seconds(with_adapters)
    case = f"step of {sizes.rows} rows with distinct rank-{sizes.rank} adapters and {sizes.context} tokens of context"
    report.figure(case, 1000 * seconds, "ms", at_most(MOST_OVER_FLOOR * H100_FLOOR_MS))
    report.figure("its bytes over this card's copy bandwidth, which is its floor", 1000 * floor, "ms")
    report.figure("step over its floor", seconds / floor, "", at_most(MOST_OVER_FLOOR))

    base_seconds = executor.seconds(without)
    report.figure("step without adapters", 1000 * base_seconds, "ms")
    report.figure(
        "rate with adapters over rate without", base_seconds / seconds, "", at_least(LEAST_SHARE_OF_BASE_RATE)
    )
    report.figure("step with adapters again, to show the noise", 1000 * executor.seconds(with_adapters), "ms")


def compare_with_eager_steps(bench: Bench, report: Report, executor: TimedExecutor) -> None:
    """The graphs are those of the warm-up, which captured them with other rows and no real adapter."""
    sizes = bench.sizes
    scored = Sampling(logprobs=5)
    decoding = executor.decoding_rows(sizes.rows - 1, scored)  # One row short, so that the step is padded.
    prompt = Row(NO_ADAPTER, sizes.context, sizes.chunk, scored)
    both = executor.prepare([*decoding, prompt])
    prompt_chunk, *decoding_chunks = both.chunks
    plans = {
        "decode step": Plan(0, 0, chunks=decoding_chunks),
        "mixed step": both,
        "prompt without an adapter": Plan(0, 0, chunks=[prompt_chunk]),
    }

    replayed = {name: executor.runner.execute(plan).result() for name, plan in plans.items()}
    for name, plan in plans.items():
        executor.runner.forget_captures()
        eager = executor.runner.execute(plan).result()
        is_equal = eager.tokens == replayed[name].tokens and eager.scores == replayed[name].scores
        evidence = f"log-probabilities differ by {_largest_difference(eager, replayed[name]):.2g} at most"
        report.check(f"a replayed {name} equals an eager one", is_equal, evidence)


def _largest_difference(first: Result, second: Result) -> float:
    return max(abs(score.logprob - second.scores[index][0].logprob) for index, (score,) in first.scores.items())
