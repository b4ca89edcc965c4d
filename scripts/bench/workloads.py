"""Runs the four workloads on Lorakeet and its peers, in turns, and prints the best rate of each.

Example: make bench ARGS="--peers llama.cpp --rounds 1"
"""

import json
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from lorakeet.cli.demo import MODEL
from lorakeet.loading.spec import ModelSpec
from scripts.bench import systems
from scripts.bench.ceilings import Costs, Machine
from scripts.bench.tenants import WORK, WORKLOADS, make_jobs, write_adapters
from scripts.server import Server

PEERS = {"llama.cpp": systems.llama_cpp, "PEFT": systems.peft}
OURS, CEILING = "Lorakeet", "Ceiling"
Rates = dict[str, dict[str, float]]


def print_table(rates: Rates) -> None:
    peers = [name for name in rates if name in PEERS]
    print(f"| Workload | {' | '.join(rates)} | Lorakeet ÷ fastest peer |\n{'|---' * (len(rates) + 2)}|")
    for workload, ours in rates[OURS].items():
        ratio = f"{ours / max(rates[peer][workload] for peer in peers):.2f}" if peers else "-"
        print(f"| {workload} | {' | '.join(f'{row[workload]:.1f}' for row in rates.values())} | {ratio} |")


def draw(rates: Rates, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, names = figure.subplots(), [name for name in rates if name != CEILING]
    places, width = range(len(rates[OURS])), 0.8 / len(names)
    for index, (name, colour) in enumerate(zip(names, ("#1b9e77", "#7570b3", "#b3b3b3"), strict=False)):
        lefts = [place - 0.4 + index * width for place in places]
        axes.bar_label(axes.bar(lefts, rates[name].values(), width, align="edge", label=name, color=colour), fmt="%.0f")
    ends = [place - 0.4 for place in places], [place + 0.4 for place in places]
    axes.hlines(list(rates[CEILING].values()), *ends, "black", "dotted", label=CEILING)
    axes.set(title=title, ylabel="output tokens a second", xticks=places, xticklabels=list(rates[OURS]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=MODEL, help="A SmolLM2 model, if llama.cpp is a peer.")
@click.option("--peers", default=",".join(PEERS), help="With commas. May be empty.")
@click.option("--requests", default=32)
@click.option("--prompt-tokens", default=64)
@click.option("--output-tokens", default=64)
@click.option("--rounds", default=3)
@click.option("--out", type=Path, default=WORK / "workloads", help="Writes OUT.json and OUT.png.")
def main(model: str, peers: str, requests: int, prompt_tokens: int, output_tokens: int, rounds: int, out: Path) -> None:
    if unknown := set(filter(None, peers.split(","))) - PEERS.keys():
        raise click.BadParameter(f"{sorted(unknown)}: the peers are {list(PEERS)}", param_hint="--peers")
    spec = ModelSpec.from_pretrained(model)
    adapters = write_adapters(spec, WORK / Path(model).name / "adapters", requests)
    jobs = partial(make_jobs, spec=spec, requests=requests, prompt_tokens=prompt_tokens, output_tokens=output_tokens)
    machine = Machine.measure()
    with ExitStack() as stack:
        server = stack.enter_context(Server(model, "--adapter-dir", adapters))
        runners = {OURS: partial(systems.lorakeet_rate, server)}
        runners |= {
            name: stack.enter_context(PEERS[name](spec, adapters, requests)) for name in peers.split(",") if name
        }
        rates: Rates = {name: dict.fromkeys(WORKLOADS, 0.0) for name in runners}
        for run in runners.values():
            run(make_jobs("distinct", spec, requests, 4, 2))  # Everyone has read every adapter before timing starts.
        for _ in range(rounds):
            for workload in WORKLOADS:
                for name, run in runners.items():
                    rates[name][workload] = max(rates[name][workload], rate := run(jobs(workload)))
                    click.echo(f"{workload} on {name}: {rate:.1f}", err=True)
            machine = machine.best_of(Machine.measure())
        waits = [float(share) for share in re.findall(r"waited for ([\d.]+)%", server.log)]

    least = {workload: Costs.of(spec).least_seconds(jobs(workload), machine) for workload in WORKLOADS}
    rates[CEILING] = {workload: len(jobs(workload)) * output_tokens / least[workload] for workload in WORKLOADS}
    print_table(rates)
    print(f"\ndistinct ÷ base: {rates[OURS]['distinct'] / rates[OURS]['base']:.2f}")
    print(f"Machine: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.0f} GB/s.")
    print(
        f"Ready in {server.ready_seconds:.1f} s. The executor waited for at most {max(waits, default=0):.2f}% of a run."
    )
    out.with_suffix(".json").write_text(json.dumps(rates, indent=2))
    draw(
        rates, f"{Path(model).name}: {prompt_tokens} prompt and {output_tokens} output tokens", out.with_suffix(".png")
    )


if __name__ == "__main__":
    main()
