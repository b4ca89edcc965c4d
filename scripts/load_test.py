"""Puts load on a running Lorakeet server, and reports latencies, throughput and errors.

Example: python -m scripts.load_test --rate 4 --requests 200 --adapters all --zipf 1.1 --plot load.png

A trace has one JSON object a line, with any of: prompt (text) or prompt_tokens (a count), output_tokens,
adapter, and at (seconds from the start). What a line lacks comes from the flags.
"""

import asyncio
import json
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np
import uvloop
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from lorakeet.cli import options
from lorakeet.clients import AsyncClient, ServerError

BASE = "base"
PERCENTILES = (50, 90, 99)
TRACE_FIELDS = {"prompt": str, "prompt_tokens": int, "output_tokens": int, "adapter": str, "at": int | float}
Lengths = Callable[[random.Random], int]


@dataclass
class Job:
    prompt: str | list[int]
    output_tokens: int
    adapter: str = ""
    at: float | None = None  # in an open loop, when it is sent


@dataclass
class Outcome:
    adapter: str
    first_token: float | None = None
    gaps: list[float] = field(default_factory=list)  # one for each later token
    tokens: int = 0
    error: str | None = None


async def run_jobs(
    connection: Mapping[str, Any],
    jobs: Sequence[Job],
    concurrency: int,
    *,
    duration: float = math.inf,
    deadline: float | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> tuple[list[Outcome], float]:
    """Jobs with times are sent at those times; otherwise `concurrency` run at once. Also returns the wall time."""
    outcomes: list[Outcome] = []
    async with AsyncClient(**connection, timeout=deadline) as client:
        await client.server_info()
        started = time.perf_counter()

        async def send(job: Job, due: float) -> None:
            outcomes.append(outcome := Outcome(job.adapter or BASE))
            last = due
            settings = {"adapter": job.adapter, "max_tokens": job.output_tokens, "ignore_eos": True, "temperature": 0}
            try:
                async for response in client.generate(job.prompt, **settings):
                    now, count = time.perf_counter(), len(response.token_ids)
                    if outcome.first_token is None:
                        outcome.first_token = now - due
                    elif count:
                        outcome.gaps += [(now - last) / count] * count
                    outcome.tokens, last = outcome.tokens + count, now
            except ServerError as error:
                outcome.error = error.code.name
            on_done()

        async def worker() -> None:
            while time.perf_counter() - started < duration and (job := next(queue, None)):
                await send(job, time.perf_counter())

        async with asyncio.TaskGroup() as group:
            if jobs[0].at is None:
                queue = iter(jobs)
                for _ in range(concurrency):
                    group.create_task(worker())
            else:
                for job in sorted((job for job in jobs if job.at < duration), key=lambda job: job.at):
                    await asyncio.sleep(started + job.at - time.perf_counter())
                    group.create_task(send(job, started + job.at))  # A late send counts against the latency.
        return outcomes, time.perf_counter() - started


def summarize(outcomes: Sequence[Outcome], seconds: float) -> dict[str, Any]:
    def percentiles(values: list[float]) -> dict[str, float]:
        return {f"p{rank}": 1000 * float(np.percentile(values, rank)) for rank in PERCENTILES} if values else {}

    tokens = sum(outcome.tokens for outcome in outcomes)
    return {
        "requests": len(outcomes),
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "first_token_ms": percentiles([o.first_token for o in outcomes if o.first_token is not None]),
        "between_tokens_ms": percentiles([gap for outcome in outcomes for gap in outcome.gaps]),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
    }


def zipf_weights(count: int, exponent: float) -> list[float]:
    return [1 / rank**exponent for rank in range(1, count + 1)]


def parse_lengths(text: str) -> Lengths:
    match text.split(":"):
        case [fixed] if int(fixed) > 0:
            return lambda _: int(fixed)
        case [low, high] if 0 < int(low) <= int(high):
            return lambda rng: rng.randint(int(low), int(high))
        case ["lognormal", median, sigma] if float(median) >= 1 and float(sigma) >= 0:
            return lambda rng: max(1, round(rng.lognormvariate(math.log(float(median)), float(sigma))))
    raise ValueError(f"{text!r} is not N, LOW:HIGH or lognormal:MEDIAN:SIGMA")


def read_trace(path: Path) -> list[dict[str, Any]]:
    entries = []
    data = path.read_bytes()
    for number, line in enumerate(data.decode(json.detect_encoding(data)).split("\n"), 1):
        if not line.strip():
            continue
        try:
            entries.append(entry := json.loads(line))
            for name, value in entry.items():
                if not isinstance(value, TRACE_FIELDS.get(name, ())) or (not isinstance(value, str) and value < 0):
                    raise ValueError(f"{name}={value!r} is not a field of a trace, or not a value for it")
        except (ValueError, AttributeError) as error:
            raise click.ClickException(f"{path}, line {number}: {error}") from error
    if len({"at" in entry for entry in entries}) != 1:
        raise click.ClickException(f"{path} needs at least one line, and `at` in every line or in none")
    return entries


def print_report(report: dict[str, Any], most: int = 10) -> None:
    ranks = "/".join(map(str, PERCENTILES))
    table = Table(
        "adapter", "requests", "tokens/s", f"first token ms, p{ranks}", f"between tokens ms, p{ranks}", "errors"
    )
    busiest = sorted(report["by_adapter"].items(), key=lambda item: -item[1]["requests"])[:most]
    for name, row in [("all", report["overall"]), *busiest]:
        latencies = [
            " / ".join(f"{ms:.0f}" for ms in row[key].values()) for key in ("first_token_ms", "between_tokens_ms")
        ]
        errors = ", ".join(f"{status} {count}" for status, count in row["errors"].items())
        table.add_row(Text(name), str(row["requests"]), f"{row['tokens_per_second']:.1f}", *latencies, errors)
    Console().print(table)


def draw(outcomes: Sequence[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    series = {
        "Time to first token": [outcome.first_token for outcome in outcomes if outcome.first_token is not None],
        "Time between tokens": [gap for outcome in outcomes for gap in outcome.gaps],
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, seconds) in zip(figure.subplots(1, 2), series.items(), strict=True):
        if seconds:
            axes.ecdf(1000 * np.array(seconds))
        axes.set(title=title, xlabel="milliseconds", ylabel="share at or below")
    figure.savefig(path)


@click.command(help=__doc__)
@options.server
@click.option("--requests", type=options.COUNT, default=64, show_default=True, help="How many, without a trace.")
@click.option(
    "--concurrency", type=options.COUNT, default=8, show_default=True, help="Open requests, in a closed loop."
)
@click.option(
    "--rate", type=click.FloatRange(0, min_open=True), help="Poisson arrivals a second, in place of the loop."
)
@click.option("--duration", type=float, default=600, show_default=True, help="Seconds after which nothing is sent.")
@click.option("--timeout", type=float, default=600, show_default=True, help="Each request's deadline.")
@click.option(
    "--adapters", default=BASE, show_default=True, help=f"Names with commas, of which one may be {BASE}; or all."
)
@click.option("--zipf", type=click.FloatRange(0), default=0, help="The exponent of their popularity. Default: uniform.")
@click.option(
    "--prompt-tokens", type=parse_lengths, default="64", metavar="LENGTH", help="N, LOW:HIGH or lognormal:MEDIAN:SIGMA."
)
@click.option(
    "--output-tokens", type=parse_lengths, default="64", metavar="LENGTH", help="Likewise. Both default to 64."
)
@click.option("--trace", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A JSONL file of requests.")
@click.option("--seed", type=int, help="Repeats a run, whose prompts may then be cached.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Writes the full report.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draws the latencies. Needs matplotlib.")
def main(adapters: str, trace: Path | None, json_path: Path | None, plot: Path | None, **flags: Any) -> None:
    rng = random.Random(flags["seed"])
    with options.connect(connection := options.take_connection(flags)) as client:
        # The API does not give the vocabulary's size, but every id up to one that it returns is valid.
        largest_id = max(client.tokenize("Zebras quietly vexed 97 jumpy wizards"))
        names = [adapter.name for adapter in client.list_adapters()] if adapters == "all" else adapters.split(",")
    entries = read_trace(trace) if trace else [{}] * flags["requests"]
    chosen = rng.choices(names or [BASE], zipf_weights(len(names) or 1, flags["zipf"]), k=len(entries))
    jobs, clock = [], 0.0
    for entry, name in zip(entries, chosen, strict=True):
        length = entry.get("prompt_tokens", flags["prompt_tokens"](rng))
        prompt = entry.get("prompt", rng.choices(range(largest_id + 1), k=length))
        at = entry.get("at", (clock := clock + rng.expovariate(flags["rate"])) if flags["rate"] else None)
        adapter = entry.get("adapter", name)
        jobs.append(
            Job(prompt, entry.get("output_tokens", flags["output_tokens"](rng)), "" if adapter == BASE else adapter, at)
        )

    with tqdm(total=len(jobs), unit="request", leave=False) as bar:
        limits = {"duration": flags["duration"], "deadline": flags["timeout"], "on_done": bar.update}
        outcomes, seconds = uvloop.run(run_jobs(connection, jobs, flags["concurrency"], **limits))
    by_adapter: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        by_adapter.setdefault(outcome.adapter, []).append(outcome)
    report = {"seconds": seconds, "overall": summarize(outcomes, seconds)}
    report["by_adapter"] = {name: summarize(group, seconds) for name, group in sorted(by_adapter.items())}
    print_report(report)
    if json_path:
        json_path.write_text(json.dumps(report, indent=2))
    if plot:
        draw(outcomes, plot)


if __name__ == "__main__":
    main()
