"""Runs the distinct workload on random weights of each family's real shapes, and prints each system's best rate.

Example: python -m scripts.bench.families --families Gemma-3-1B --peers PEFT --rounds 3
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from lorakeet.loading.spec import ModelSpec
from scripts.bench import converters, systems
from scripts.bench.choices import names_option
from scripts.bench.markdown import print_table
from scripts.bench.shapes import SHAPES, write_model
from scripts.bench.tenants import WORK, make_jobs, write_adapters
from scripts.server import Server

OURS = "Lorakeet"
PEFT = "PEFT"
LLAMA_CPP = "llama.cpp"
PEERS = (PEFT, LLAMA_CPP)


@dataclass(frozen=True)
class Workload:
    requests: dict[str, int]  # for each system that runs
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Files:
    spec: ModelSpec
    adapters: Path
    gguf_base: Path | None = None
    gguf_adapters: tuple[Path, ...] = ()


def prepare(family: str, workload: Workload) -> Files:
    """Writes whatever is not yet in the cache."""
    shape = SHAPES[family]
    folder = WORK / family
    spec = ModelSpec.from_pretrained(write_model(shape, folder / "model"))
    adapters = write_adapters(spec, folder / "adapters", workload.requests[OURS], targets=shape.targets)
    if LLAMA_CPP not in workload.requests:
        return Files(spec, adapters)
    folders = [adapters / f"a{index}" for index in range(workload.requests[LLAMA_CPP])]
    gguf_base, gguf_adapters = converters.convert(spec.folder, folders, folder, shape.converter_flags)
    return Files(spec, adapters, gguf_base, tuple(gguf_adapters))


def start_systems(files: Files, workload: Workload, stack: ExitStack) -> dict[str, systems.Rate]:
    server = stack.enter_context(Server(files.spec.folder, "--adapter-dir", files.adapters))
    runners: dict[str, systems.Rate] = {OURS: partial(systems.lorakeet_rate, server)}
    if PEFT in workload.requests:
        runners[PEFT] = stack.enter_context(systems.peft(files.spec, files.adapters, workload.requests[PEFT]))
    if files.gguf_base:
        peer = systems.llama_server(files.gguf_base, files.gguf_adapters, slots=workload.requests[LLAMA_CPP])
        runners[LLAMA_CPP] = stack.enter_context(peer).rate
    return runners


def measure(family: str, files: Files, workload: Workload, rounds: int) -> dict[str, float]:
    """Returns each system's best output tokens a second. The systems take turns."""
    with ExitStack() as stack:
        runners = start_systems(files, workload, stack)
        for name, run in runners.items():  # Each system reads every adapter before timing starts.
            run(make_jobs("distinct", files.spec, workload.requests[name], prompt_tokens=4, output_tokens=2))

        best = dict.fromkeys(runners, 0.0)
        for _ in range(rounds):
            for name, run in runners.items():
                requests = workload.requests[name]
                rate = run(make_jobs("distinct", files.spec, requests, workload.prompt_tokens, workload.output_tokens))
                click.echo(f"{family} on {name}: {rate:.1f}", err=True)
                best[name] = max(best[name], rate)
    return best


def print_rates(rates_by_family: dict[str, dict[str, float]], peers: list[str]) -> None:
    rows = []
    for family, rates in rates_by_family.items():
        cells = [f"{rates[name]:.1f}" for name in (OURS, *peers)]
        ratios = [f"{rates[OURS] / rates[name]:.2f}" for name in peers]
        rows.append([family, *cells, *ratios])
    print_table(["Shape", OURS, *peers, *(f"{OURS} ÷ {name}" for name in peers)], rows)


def print_method(workload: Workload) -> None:
    requests = workload.requests[OURS]
    print(f"\nOutput tokens a second, for {requests} requests with an adapter each.")
    print(f"A request has {workload.prompt_tokens} prompt and {workload.output_tokens} output tokens.")
    if PEFT in workload.requests:
        print(f"{PEFT} ran in {str(systems.peft_dtype()).removeprefix('torch.')}, which is its fastest here.")
    if workload.requests.get(LLAMA_CPP, requests) < requests:
        print(f"{LLAMA_CPP} ran only {workload.requests[LLAMA_CPP]} of the requests.")


@click.command(help=__doc__, context_settings={"show_default": True})
@names_option("--families", SHAPES)
@names_option("--peers", PEERS, may_be_empty=True)
@click.option("--requests", type=click.IntRange(1), default=32)
@click.option(
    "--llama-requests",
    type=click.IntRange(1),
    help="Gives llama.cpp only this many of the requests, to save time. It never batches different adapters.",
)
@click.option("--prompt-tokens", type=click.IntRange(1), default=64)
@click.option("--output-tokens", type=click.IntRange(1), default=64)
@click.option("--rounds", type=click.IntRange(1), default=1)
def main(
    families: list[str],
    peers: list[str],
    requests: int,
    llama_requests: int | None,
    prompt_tokens: int,
    output_tokens: int,
    rounds: int,
) -> None:
    counts = dict.fromkeys([OURS, *peers], requests)
    if llama_requests and LLAMA_CPP in peers:
        counts[LLAMA_CPP] = min(llama_requests, requests)
    workload = Workload(counts, prompt_tokens, output_tokens)

    files = {family: prepare(family, workload) for family in families}
    print_rates({family: measure(family, files[family], workload, rounds) for family in families}, peers)
    print_method(workload)


if __name__ == "__main__":
    main()
