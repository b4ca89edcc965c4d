"""What n-gram drafts gain on a copying task and cost on `distinct`, and the speeds in a batch with constraints.

Example: python -m scripts.bench.decoding --only constraints --rounds 3
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import click

from lorakeet.cli.demo import MODEL
from lorakeet.clients import Client, GenerateOptions
from lorakeet.loading.spec import ModelSpec
from scripts.bench.shapes import TINY, write_model
from scripts.bench.systems import lorakeet_rate
from scripts.bench.tenants import WORK, make_jobs, random_prompt, write_adapters
from scripts.server import Server

# Model-written.
PASSAGE = (
    "The ferry leaves the north pier at 7:45 on weekdays, and calls at Gull Island only when the tide is above two "
    "metres. Bicycles travel free, but must be tied to the rail behind the wheelhouse. In fog the master may cancel "
    "any crossing without notice, and tickets then stay valid for thirty days. The cafe on the upper deck sells soup, "
    "bread and coffee until the last harbour light is in sight."
)
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 50}

COPY_START = 31  # characters of the passage that the prompt has already copied
COPY_TOKENS = 80
REQUESTS = 32
TOKENS = 64  # in each prompt, and in each answer
MIXED_PROMPT_TOKENS = 8
TINY_TOKENS = 400  # in each answer of the tiny model. The schema needs more, so it ends none.


class Mix(NamedTuple):
    """The requests of one batch."""

    constrained: int
    free: int


MIXES = (Mix(constrained=1, free=1), Mix(constrained=8, free=8))


class Copy(NamedTuple):
    text: str
    tokens_per_second: float


@dataclass
class Comparison:
    """The best tokens a second so far, without a feature and with it."""

    name: str
    without: float = 0.0
    with_feature: float = 0.0

    def record(self, without: float, with_feature: float) -> None:
        self.without = max(self.without, without)
        self.with_feature = max(self.with_feature, with_feature)

    def __str__(self) -> str:
        ratio = self.with_feature / self.without
        return f"{self.name}: {self.without:.1f} tokens/s without, {self.with_feature:.1f} with. Ratio: {ratio:.2f}"


def copy_passage(server: Server) -> Copy:
    # The time makes each prompt new to the prefix cache.
    prompt = f"Copy {time.monotonic_ns()}.\n\nOriginal: {PASSAGE}\n\nExact copy: {PASSAGE[:COPY_START]}"
    with Client(server.address) as client:
        started = time.perf_counter()
        responses = list(client.generate(prompt, max_tokens=COPY_TOKENS, temperature=0, ignore_eos=True))
        seconds = time.perf_counter() - started
    text = "".join(response.text for response in responses)
    return Copy(text, COPY_TOKENS / seconds)


def distinct_rate(server: Server, spec: ModelSpec) -> float:
    return lorakeet_rate(server, make_jobs("distinct", spec, REQUESTS, prompt_tokens=TOKENS, output_tokens=TOKENS))


def decode_together(server: Server, spec: ModelSpec, mix: Mix, tokens: int) -> list[float]:
    """Returns each request's tokens a second while all of them decode. The constrained ones come first."""
    with Client(server.address) as client, ThreadPoolExecutor(mix.constrained + mix.free) as threads:

        def token_times(options: GenerateOptions) -> list[float]:
            prompt = random_prompt(spec, MIXED_PROMPT_TOKENS)
            times = []
            for response in client.generate(prompt, max_tokens=tokens, temperature=0, ignore_eos=True, **options):
                times += [time.perf_counter()] * len(response.token_ids)
            return times

        constrained: list[GenerateOptions] = [{"json_schema": SCHEMA}] * mix.constrained
        free: list[GenerateOptions] = [{}] * mix.free
        requests = list(threads.map(token_times, constrained + free))

    start = max(times[0] for times in requests)
    end = min(times[-1] for times in requests)
    if end <= start:
        raise RuntimeError("one request ended before another had started")
    return [sum(start < moment <= end for moment in times) / (end - start) for times in requests]


def compare_mix(server: Server, spec: ModelSpec, mix: Mix, tokens: int, rounds: int) -> str:
    """Reports medians over the rounds. Each ratio is taken within a round."""
    constrained_rates = []
    free_rates = []
    unconstrained_rates = []
    for _ in range(rounds):
        rates = decode_together(server, spec, mix, tokens)
        constrained_rates.append(mean(rates[: mix.constrained]))
        free_rates.append(mean(rates[mix.constrained :]))
        all_free = Mix(constrained=0, free=mix.constrained + mix.free)
        unconstrained_rates.append(mean(decode_together(server, spec, all_free, tokens)))
    return (
        f"{mix.constrained} constrained and {mix.free} free, tokens/s each: "
        f"{median(constrained_rates):.1f} constrained, {median(free_rates):.1f} free, "
        f"{median(unconstrained_rates):.1f} in a batch with no constraints. "
        f"Constrained to free: {median_ratio(constrained_rates, free_rates):.2f}. "
        f"Free to no constraints: {median_ratio(free_rates, unconstrained_rates):.2f}"
    )


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return median(above / below for above, below in zip(numerators, denominators, strict=True))


def measure_constraints(model: str | Path, tokens: int, rounds: int) -> None:
    spec = ModelSpec.from_pretrained(model)
    with Server(model) as server:
        with Client(server.address) as client:  # The first constraint starts the fork server.
            list(client.generate(random_prompt(spec, 1), max_tokens=1, json_schema=SCHEMA))
        for mix in MIXES:
            print(f"{Path(model).name}, {compare_mix(server, spec, mix, tokens, rounds)}", flush=True)


def measure_drafts(rounds: int) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    adapters = write_adapters(spec, WORK / Path(MODEL).name / "adapters", REQUESTS)
    copying = Comparison("copying, drafts")
    distinct = Comparison("distinct, drafts")

    with (
        Server(MODEL, "--adapter-dir", adapters) as plain,
        Server(MODEL, "--adapter-dir", adapters, "--speculate", "ngram") as drafting,
    ):
        for _ in range(rounds):
            plain_copy = copy_passage(plain)
            drafted_copy = copy_passage(drafting)
            copying.record(without=plain_copy.tokens_per_second, with_feature=drafted_copy.tokens_per_second)
            distinct.record(without=distinct_rate(plain, spec), with_feature=distinct_rate(drafting, spec))

    print(f"The model copied the passage: {drafted_copy.text[:200] in PASSAGE}")
    print(copying)
    print(distinct)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", default=5)
@click.option("--only", type=click.Choice(["drafts", "constraints", "tiny"]), help="tiny: constraints on a tiny model")
def main(rounds: int, only: str | None) -> None:
    if only in (None, "drafts"):
        measure_drafts(rounds)
    if only in (None, "constraints"):
        measure_constraints(MODEL, TOKENS, rounds)
    if only in (None, "tiny"):
        measure_constraints(write_model(TINY, WORK / "tiny"), TINY_TOKENS, rounds)


if __name__ == "__main__":
    main()
