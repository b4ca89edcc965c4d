"""Runs the four workloads on Lorakeet and its peers, in turns, and prints the best rate of each.

Example: make bench ARGS="--peers llama.cpp --rounds 1"
"""

import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from lorakeet.cli.demo import MODEL
from lorakeet.loading.spec import ModelSpec
from scripts.bench import systems
from scripts.bench.ceilings import Costs, Machine
from scripts.bench.choices import names_option
from scripts.bench.markdown import print_table
from scripts.bench.tenants import WORK, WORKLOADS, make_jobs, write_adapters
from scripts.load.jobs import Job
from scripts.server import Server

PEERS = {"llama.cpp": systems.llama_cpp, "PEFT": systems.peft}
OURS = "Lorakeet"
CEILING = "Ceiling"
COLOURS = ("#1b9e77", "#7570b3", "#b3b3b3")
GROUP_WIDTH = 0.8  # of one workload's bars in the plot, where workloads are 1 apart

Rates = dict[str, dict[str, float]]
"""Output tokens a second, by system and then by workload."""
MakeJobs = Callable[[str], list[Job]]
"""Returns fresh jobs for a workload."""


def run_round(runners: dict[str, systems.Rate], jobs_of: MakeJobs, best: Rates) -> None:
    """Runs each workload on each system once, and keeps any rate that beats the one in `best`."""
    for workload in WORKLOADS:
        for name, run in runners.items():
            rate = run(jobs_of(workload))
            click.echo(f"{workload} on {name}: {rate:.1f}", err=True)
            best[name][workload] = max(best[name][workload], rate)


def ceiling_rate(spec: ModelSpec, machine: Machine, jobs: list[Job]) -> float:
    tokens = sum(job.output_tokens for job in jobs)
    return tokens / Costs.of(spec).least_seconds(jobs, machine)


def longest_wait(server: Server) -> float:
    """Returns the largest percentage of a run for which the executor logged that it waited for plans."""
    percentages = re.findall(r"waited for ([\d.]+)%", server.log)
    return max((float(percentage) for percentage in percentages), default=0)


def print_rates(rates: Rates) -> None:
    rows = []
    for workload in WORKLOADS:
        cells = [f"{by_workload[workload]:.1f}" for by_workload in rates.values()]
        peer_rates = [rates[name][workload] for name in rates if name in PEERS]
        ratio = "-"
        if peer_rates:
            ratio = f"{rates[OURS][workload] / max(peer_rates):.2f}"
        rows.append([workload, *cells, ratio])
    print_table(["Workload", *rates, "Lorakeet ÷ fastest peer"], rows)


def draw(rates: Rates, title: str, path: Path) -> None:
    """Draws a group of bars for each workload, under a dotted line at its ceiling."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    centres = range(len(WORKLOADS))
    group_lefts = [centre - GROUP_WIDTH / 2 for centre in centres]
    group_rights = [centre + GROUP_WIDTH / 2 for centre in centres]

    names = [name for name in rates if name != CEILING]
    bar_width = GROUP_WIDTH / len(names)
    for index, name in enumerate(names):
        lefts = [left + index * bar_width for left in group_lefts]
        bars = axes.bar(lefts, rates[name].values(), bar_width, align="edge", label=name, color=COLOURS[index])
        axes.bar_label(bars, fmt="%.0f")
    ceilings = list(rates[CEILING].values())
    axes.hlines(ceilings, xmin=group_lefts, xmax=group_rights, colors="black", linestyles="dotted", label=CEILING)

    axes.set(title=title, ylabel="output tokens a second", xticks=centres, xticklabels=WORKLOADS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=MODEL, help="A SmolLM2 model, if llama.cpp is a peer.")
@names_option("--peers", PEERS, may_be_empty=True)
@click.option("--requests", default=32)
@click.option("--prompt-tokens", default=64)
@click.option("--output-tokens", default=64)
@click.option("--rounds", default=3)
@click.option("--out", type=Path, default=WORK / "workloads", help="Writes OUT.json and OUT.png.")
def main(
    model: str, peers: list[str], requests: int, prompt_tokens: int, output_tokens: int, rounds: int, out: Path
) -> None:
    spec = ModelSpec.from_pretrained(model)
    model_name = Path(model).name
    adapters = write_adapters(spec, WORK / model_name / "adapters", requests)
    jobs_of = partial(make_jobs, spec=spec, requests=requests, prompt_tokens=prompt_tokens, output_tokens=output_tokens)
    machine = Machine.measure()

    with ExitStack() as stack:
        server = stack.enter_context(Server(model, "--adapter-dir", adapters))
        runners: dict[str, systems.Rate] = {OURS: partial(systems.lorakeet_rate, server)}
        for name in peers:
            start_peer = PEERS[name]
            runners[name] = stack.enter_context(start_peer(spec, adapters, requests))

        for run in runners.values():  # Each system reads every adapter before timing starts.
            run(make_jobs("distinct", spec, requests, prompt_tokens=4, output_tokens=2))

        rates: Rates = {name: dict.fromkeys(WORKLOADS, 0.0) for name in runners}
        for _ in range(rounds):
            run_round(runners, jobs_of, best=rates)
            machine = machine.best_of(Machine.measure())
        wait = longest_wait(server)

    rates[CEILING] = {workload: ceiling_rate(spec, machine, jobs_of(workload)) for workload in WORKLOADS}
    print_rates(rates)
    print(f"\ndistinct ÷ base: {rates[OURS]['distinct'] / rates[OURS]['base']:.2f}")
    print(f"Machine: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.0f} GB/s.")
    print(f"Ready in {server.ready_seconds:.1f} s. The executor waited for at most {wait:.2f}% of a run.")

    out.with_suffix(".json").write_text(json.dumps(rates, indent=2))
    title = f"{model_name}: {prompt_tokens} prompt and {output_tokens} output tokens"
    draw(rates, title, out.with_suffix(".png"))


if __name__ == "__main__":
    main()
