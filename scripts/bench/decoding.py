"""What n-gram drafts gain on a copying task and cost on `distinct`, and what constraints cost other requests.

Example: python -m scripts.bench.decoding
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click

from lorakeet.cli.demo import MODEL
from lorakeet.clients import Client, GenerateOptions
from lorakeet.loading.spec import ModelSpec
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


def rate_beside(server: Server, spec: ModelSpec, neighbour_options: GenerateOptions) -> float:
    """Returns the tokens a second of plain requests, beside as many neighbours that run at least as long."""
    with Client(server.address) as client, ThreadPoolExecutor(REQUESTS) as threads:

        def finish_time(options: GenerateOptions) -> float:
            prompt = random_prompt(spec, TOKENS)
            list(client.generate(prompt, max_tokens=TOKENS, temperature=0, ignore_eos=True, **options))
            return time.perf_counter()

        started = time.perf_counter()
        neighbours = []
        plain = []
        for _ in range(REQUESTS // 2):
            neighbours.append(threads.submit(finish_time, neighbour_options))
            plain.append(threads.submit(finish_time, {}))
        for neighbour in neighbours:
            neighbour.result()  # This raises if it failed.
        seconds = max(request.result() for request in plain) - started
    return len(plain) * TOKENS / seconds


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", default=5)
def main(rounds: int) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    adapters = write_adapters(spec, WORK / Path(MODEL).name / "adapters", REQUESTS)
    copying = Comparison("copying, drafts")
    distinct = Comparison("distinct, drafts")
    constraints = Comparison("plain requests, constraints beside them")

    with (
        Server(MODEL, "--adapter-dir", adapters) as plain,
        Server(MODEL, "--adapter-dir", adapters, "--speculate", "ngram") as drafting,
    ):
        for _ in range(rounds):
            plain_copy = copy_passage(plain)
            drafted_copy = copy_passage(drafting)
            copying.record(without=plain_copy.tokens_per_second, with_feature=drafted_copy.tokens_per_second)
            distinct.record(without=distinct_rate(plain, spec), with_feature=distinct_rate(drafting, spec))
            constraints.record(
                without=rate_beside(plain, spec, {}),
                with_feature=rate_beside(plain, spec, {"json_schema": SCHEMA}),
            )

    print(f"The model copied the passage: {drafted_copy.text[:200] in PASSAGE}")
    print(copying)
    print(distinct)
    print(constraints)


if __name__ == "__main__":
    main()
