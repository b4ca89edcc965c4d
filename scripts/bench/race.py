"""Races Lorakeet against llama.cpp on quantized files of a real size, which both open, and prints the best rates.

The model has Llama-3.2-1B's layers, SmolLM2's vocabulary and random weights. The first run writes 7 GB of files.

Example: python -m scripts.bench.race --kinds Q4_0 --workloads single,base --no-peer --rounds 1
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from lorakeet.loading.spec import ModelSpec
from scripts.bench import gguf_cache, systems
from scripts.bench.ceilings import VALUE_BYTES, Costs, Machine
from scripts.bench.choices import names_option
from scripts.bench.footprint import Footprint, FootprintMeter
from scripts.bench.markdown import print_table
from scripts.bench.shapes import LLAMA_1B, write_model
from scripts.bench.systems import Timing
from scripts.bench.tenants import WORK, make_jobs, write_adapters
from scripts.load.jobs import Job
from scripts.server import Server

OURS = "Lorakeet"
PEER = "llama.cpp"
FOLDER = WORK / "Llama-1B"
ADAPTERS = 8
LLAMA_SLOTS = 32
MIB = 1 << 20
KV_MEMORY = 256 * MIB
# Besides its KV and adapters, an executor may take this many times the file's size, and this much more.
ALLOWED_FACTOR = 1.15
ALLOWED_EXTRA = 500 * MIB


@dataclass(frozen=True)
class Workload:
    mix: str  # which adapters its requests use, as `make_jobs` names it
    prompt_tokens: int
    output_tokens: int

    def jobs(self, spec: ModelSpec) -> list[Job]:
        return make_jobs(self.mix, spec, ADAPTERS, self.prompt_tokens, self.output_tokens)


WORKLOADS = {
    "single": Workload("single", prompt_tokens=16, output_tokens=48),
    "prompt": Workload("single", prompt_tokens=512, output_tokens=1),
    "base": Workload("base", prompt_tokens=32, output_tokens=24),
    "distinct": Workload("distinct", prompt_tokens=32, output_tokens=24),
}
LONG = Workload("single", prompt_tokens=4000, output_tokens=32)
WARM_UP = Workload("distinct", prompt_tokens=4, output_tokens=2)  # It makes an engine read every adapter.


@dataclass(frozen=True)
class Figure:
    """One line of the table: some of a workload's tokens, over the part of its time that they took."""

    name: str
    workload: str
    tokens: int
    seconds: Callable[[Timing], float]
    steps: int  # the fewest that give those tokens
    operations: float


@dataclass(frozen=True)
class Heat:
    """What was measured on one file."""

    file: Path
    timings: dict[tuple[str, str], list[Timing]]  # by engine and workload, with one for each round
    ready_seconds: dict[str, float]
    footprint: Footprint

    def best_rate(self, engine: str, figure: Figure) -> float:
        return figure.tokens / min(map(figure.seconds, self.timings[engine, figure.workload]))


def figures_of(workload: str, jobs: Sequence[Job], costs: Costs) -> list[Figure]:
    prompt = len(jobs[0].prompt)
    output = jobs[0].output_tokens
    prompt_operations = costs.flops(jobs, 0, prompt)
    decoding_operations = sum(costs.flops(jobs, position, 1) for position in range(prompt, prompt + output - 1))

    whole = Figure(
        name=workload,
        workload=workload,
        tokens=prompt if workload == "prompt" else len(jobs) * output,
        seconds=lambda timing: timing.seconds,
        steps=output,
        operations=prompt_operations + decoding_operations,
    )
    prompt_alone = Figure(
        name=f"{workload}, prompt",
        workload=workload,
        tokens=prompt,
        seconds=lambda timing: timing.seconds - timing.decoding_seconds,
        steps=1,
        operations=prompt_operations,
    )
    decoding_alone = Figure(
        name=f"{workload}, decoding",
        workload=workload,
        tokens=output - 1,  # The first token comes from the prompt's step.
        seconds=lambda timing: timing.decoding_seconds,
        steps=output - 1,
        operations=decoding_operations,
    )
    if workload == "single":
        return [whole, decoding_alone]
    if workload == "long":
        return [prompt_alone, decoding_alone]
    return [whole]


def ceiling(figure: Figure, step_bytes: int, machine: Machine) -> tuple[float, str]:
    """Returns the lower of the rates that memory and arithmetic allow, and which of them that is."""
    reading = figure.steps * step_bytes / machine.bytes_per_second
    multiplying = figure.operations / machine.integer_operations
    if reading >= multiplying:
        return figure.tokens / reading, "memory"
    return figure.tokens / multiplying, "arithmetic"


def run_heat(
    file: Path, spec: ModelSpec, adapters: Path, workloads: dict[str, Workload], rounds: int, with_peer: bool
) -> Heat:
    _read_through(file)
    with ExitStack() as stack:
        server = stack.enter_context(Server(file, "--adapter-dir", adapters, "--kv-memory", f"{KV_MEMORY // MIB}MiB"))
        meter = FootprintMeter(server, Costs.of(spec), KV_MEMORY)
        engines = {OURS: partial(_time_and_count, server, meter)}
        ready_seconds = {OURS: server.ready_seconds}
        if with_peer:
            adapter_files = gguf_cache.adapter_files(spec, adapters, ADAPTERS)
            peer = stack.enter_context(systems.llama_server(file, adapter_files, LLAMA_SLOTS))
            engines[PEER] = peer.time
            ready_seconds[PEER] = peer.ready_seconds

        for run in engines.values():
            run(WARM_UP.jobs(spec))
        timings = defaultdict(list)
        for _ in range(rounds):
            for name, workload in workloads.items():
                for engine, run in engines.items():
                    timing = run(workload.jobs(spec))
                    click.echo(f"{file.stem}, {name} on {engine}: {timing.seconds:.3f} s", err=True)
                    timings[engine, name].append(timing)
        return Heat(file, dict(timings), ready_seconds, meter.read())


def _read_through(file: Path) -> None:
    """Puts the file in the page cache, so that the engine that starts first does not wait for the disk."""
    with file.open("rb") as stream:
        while stream.read(MIB):
            pass


def _time_and_count(server: Server, meter: FootprintMeter, jobs: Sequence[Job]) -> Timing:
    meter.count(jobs)
    return systems.time_lorakeet(server, jobs)


def print_rates(heats: Sequence[Heat], spec: ModelSpec, workloads: dict[str, Workload], machine: Machine) -> None:
    costs = Costs.of(spec)
    rows = []
    for heat in heats:
        for name, workload in workloads.items():
            jobs = workload.jobs(spec)
            adapters = {job.adapter for job in jobs if job.adapter}
            step_bytes = heat.file.stat().st_size + len(adapters) * costs.adapter * VALUE_BYTES
            for figure in figures_of(name, jobs, costs):
                rows.append(_rate_row(heat, figure, step_bytes, machine))
    print_table(["File", "Workload", OURS, PEER, f"{OURS} ÷ {PEER}", "Ceiling", "Bound by", f"{OURS} ÷ ceiling"], rows)
    print("\nA prompt's rate is prompt tokens a second, and the others are output tokens a second.")
    print("They include the prompt's time, but for decoding, which runs from the first token to the last.")
    print(
        f"Machine: {machine.bytes_per_second / 1e9:.1f} GB/s, {machine.integer_operations / 1e9:.0f} GOP/s in 8 bits."
    )


def _rate_row(heat: Heat, figure: Figure, step_bytes: int, machine: Machine) -> list[str]:
    ours = heat.best_rate(OURS, figure)
    peer_cells = ["-", "-"]
    if PEER in heat.ready_seconds:
        theirs = heat.best_rate(PEER, figure)
        peer_cells = [f"{theirs:.1f}", f"{ours / theirs:.2f}"]
    most, bound = ceiling(figure, step_bytes, machine)
    return [heat.file.stem, figure.name, f"{ours:.1f}", *peer_cells, f"{most:.1f}", bound, f"{ours / most:.0%}"]


def print_footprints(heats: Sequence[Heat]) -> None:
    rows = []
    for heat in heats:
        file_size = heat.file.stat().st_size
        allowance = ALLOWED_FACTOR * file_size + ALLOWED_EXTRA
        footprint = heat.footprint
        sizes = [file_size, footprint.caches, footprint.resident, footprint.peak, allowance]
        ready = {engine: f"{seconds:.1f} s" for engine, seconds in heat.ready_seconds.items()}
        rows.append([heat.file.stem, *(f"{size / MIB:,.0f}" for size in sizes), ready[OURS], ready.get(PEER, "-")])
    memory_columns = ["Its size", "KV and adapters", "Resident besides", "Peak besides", "Allowance"]
    print_table(["File", *memory_columns, f"{OURS} is ready in", f"{PEER} is ready in"], rows)
    print(f"\nMemory is the executor's, in MiB, after the workloads, with --kv-memory {KV_MEMORY // MIB}MiB.")


@click.command(help=__doc__, context_settings={"show_default": True})
@names_option("--kinds", gguf_cache.KINDS)
@names_option("--workloads", WORKLOADS, may_be_empty=True)
@click.option("--long", "with_long", is_flag=True, help="Adds a request with 4,000 prompt and 32 output tokens.")
@click.option("--peer/--no-peer", "with_peer", default=True, help="Whether llama.cpp runs too.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(kinds: list[str], workloads: list[str], with_long: bool, with_peer: bool, rounds: int) -> None:
    spec = ModelSpec.from_pretrained(write_model(LLAMA_1B, FOLDER / "model"))
    adapters = write_adapters(spec, FOLDER / "adapters", ADAPTERS)
    files = [gguf_cache.base_file(spec, FOLDER, kind) for kind in kinds]
    chosen = {name: WORKLOADS[name] for name in workloads}
    if with_long:
        chosen["long"] = LONG

    machine = Machine.measure()
    heats = []
    for file in files:
        heats.append(run_heat(file, spec, adapters, chosen, rounds, with_peer))
        machine = machine.best_of(Machine.measure())
    print_rates(heats, spec, chosen, machine)
    print()
    print_footprints(heats)


if __name__ == "__main__":
    main()
