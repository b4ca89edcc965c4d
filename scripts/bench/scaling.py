"""Runs ten times the requests, and ten times the context, and sets time and memory beside what they need.

Example: python -m scripts.bench.scaling
"""

from typing import NamedTuple

from lorakeet.cli.demo import MODEL
from lorakeet.common.sizes import format_size
from lorakeet.loading.spec import ModelSpec
from scripts.bench.ceilings import VALUE_BYTES, Costs, Machine
from scripts.bench.markdown import print_table
from scripts.bench.systems import lorakeet_rate
from scripts.bench.tenants import make_jobs
from scripts.server import Server

OUTPUT_TOKENS = 16
COLUMNS = (
    "Ten times the",
    "Requests, prompt tokens",
    "Time grew",
    "Least time grew",
    "Peak memory grew",
    "Its KV takes",
)


class Load(NamedTuple):
    requests: int
    prompt_tokens: int


class Measurement(NamedTuple):
    seconds: float
    least_seconds: float  # that the machine could take at best
    peak_bytes: int  # of the whole server


PAIRS = {
    "requests": (Load(requests=32, prompt_tokens=64), Load(requests=320, prompt_tokens=64)),
    "context": (Load(requests=1, prompt_tokens=600), Load(requests=1, prompt_tokens=6000)),
}


def measure(server: Server, spec: ModelSpec, machine: Machine, load: Load) -> Measurement:
    jobs = make_jobs("base", spec, load.requests, load.prompt_tokens, OUTPUT_TOKENS)
    tokens_per_second = lorakeet_rate(server, jobs)
    return Measurement(
        seconds=load.requests * OUTPUT_TOKENS / tokens_per_second,
        least_seconds=Costs.of(spec).least_seconds(jobs, machine),
        peak_bytes=sum(server.peak_bytes()),
    )


def compare(spec: ModelSpec, machine: Machine, name: str, small: Load, large: Load) -> list[str]:
    """Runs both loads on a fresh server, and returns their row of the table."""
    with Server(MODEL) as server:
        warm_up = make_jobs("base", spec, requests=8, prompt_tokens=64, output_tokens=2)
        lorakeet_rate(server, warm_up)
        before = measure(server, spec, machine, small)
        after = measure(server, spec, machine, large)

    cached_tokens = large.requests * (large.prompt_tokens + OUTPUT_TOKENS)
    kv_bytes = cached_tokens * Costs.of(spec).kv * VALUE_BYTES
    return [
        name,
        f"{tuple(small)} to {tuple(large)}",
        f"{after.seconds / before.seconds:.1f} times",
        f"{after.least_seconds / before.least_seconds:.1f} times",
        format_size(after.peak_bytes - before.peak_bytes),
        format_size(kv_bytes),
    ]


def main() -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    machine = Machine.measure()
    rows = [compare(spec, machine, name, small, large) for name, (small, large) in PAIRS.items()]
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
