"""Compares a server with thousands of adapters against one with five, under Zipf traffic.

Example: python -m scripts.bench.many_adapters
"""

import random
from dataclasses import dataclass
from pathlib import Path

import click

from lorakeet.cli.demo import MODEL
from lorakeet.clients import Client
from lorakeet.common.sizes import format_size
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from scripts.bench.markdown import print_table
from scripts.bench.systems import lorakeet_rate
from scripts.bench.tenants import WORK, random_prompt, write_adapters
from scripts.load.jobs import Job, zipf_weights
from scripts.server import Server

BUDGETS = ("--adapter-memory", "128MiB", "--adapter-host-memory", "160MiB")
FEW = 5
CONCURRENCY = 32
COLUMNS = ("Adapters", "Tokens/s", "Ready in", "Adapters read", "In the pool", "Shared memory", "Scheduler's peak")


@dataclass
class Contender:
    """A server with some number of adapters, and the highest figures that it has shown."""

    adapters: int
    server: Server
    tokens_per_second: float = 0.0
    shared_bytes: int = 0

    def run(self, jobs: list[Job]) -> None:
        rate = lorakeet_rate(self.server, jobs, CONCURRENCY)
        click.echo(f"{self.adapters} adapters: {rate:.1f}", err=True)
        self.tokens_per_second = max(self.tokens_per_second, rate)
        self.shared_bytes = max(self.shared_bytes, self.server.shared_bytes())

    def table_row(self) -> list[str]:
        with Client(self.server.address) as client:
            read = [adapter for adapter in client.list_adapters() if adapter.digest]
        pool_bytes = sum(adapter.size_bytes for adapter in read if adapter.state == pb.ADAPTER_STATE_ON_DEVICE)
        scheduler_peak = self.server.peak_bytes()[0]
        return [
            str(self.adapters),
            f"{self.tokens_per_second:.1f}",
            f"{self.server.ready_seconds:.1f} s",
            str(len(read)),
            format_size(pool_bytes),
            format_size(self.shared_bytes),
            format_size(scheduler_peak),
        ]


def write_small_adapters(spec: ModelSpec, count: int) -> Path:
    return write_adapters(spec, WORK / f"qv{count}", count, ranks=(4, 8, 16), targets=("q_proj", "v_proj"))


def zipf_jobs(spec: ModelSpec, adapters: int, exponent: float, requests: int, tokens: int) -> list[Job]:
    chosen = random.choices(range(adapters), zipf_weights(adapters, exponent), k=requests)
    return [Job(random_prompt(spec, tokens), output_tokens=tokens, adapter=f"a{index}") for index in chosen]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--adapters", default=2000)
@click.option("--requests", default=160, help="In each round.")
@click.option("--tokens", default=64, help="In each prompt, and in each answer.")
@click.option("--zipf", default=1.0)
@click.option("--rounds", default=3)
def main(adapters: int, requests: int, tokens: int, zipf: float, rounds: int) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    few_dir = write_small_adapters(spec, FEW)
    many_dir = write_small_adapters(spec, adapters)
    with (
        Server(MODEL, "--adapter-dir", few_dir, *BUDGETS) as few_server,
        Server(MODEL, "--adapter-dir", many_dir, *BUDGETS) as many_server,
    ):
        few = Contender(FEW, few_server)
        many = Contender(adapters, many_server)
        for _ in range(rounds):
            for contender in (few, many):
                jobs = zipf_jobs(spec, contender.adapters, exponent=zipf, requests=requests, tokens=tokens)
                contender.run(jobs)
        print_table(COLUMNS, [few.table_row(), many.table_row()])
    print(f"\nmany ÷ few: {many.tokens_per_second / few.tokens_per_second:.2f}")


if __name__ == "__main__":
    main()
