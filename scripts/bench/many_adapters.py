"""Compares a server with thousands of adapters against one with five, under Zipf traffic.

Example: python -m scripts.bench.many_adapters
"""

import random

import click

from lorakeet.cli.demo import MODEL
from lorakeet.clients import Client
from lorakeet.common.sizes import format_size
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from scripts.bench.systems import lorakeet_rate
from scripts.bench.tenants import WORK, random_prompt, write_adapters
from scripts.load_test import Job, zipf_weights
from scripts.server import Server

BUDGETS = ("--adapter-memory", "128MiB", "--adapter-host-memory", "160MiB")
FEW, CONCURRENCY = 5, 32


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--adapters", default=2000)
@click.option("--requests", default=160, help="In each round.")
@click.option("--tokens", default=64, help="In each prompt, and in each answer.")
@click.option("--zipf", default=1.0)
@click.option("--rounds", default=3)
def main(adapters: int, requests: int, tokens: int, zipf: float, rounds: int) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    roots = {
        count: write_adapters(spec, WORK / f"qv{count}", count, (4, 8, 16), ("q_proj", "v_proj"))
        for count in (FEW, adapters)
    }
    with (
        Server(MODEL, "--adapter-dir", roots[FEW], *BUDGETS) as few,
        Server(MODEL, "--adapter-dir", roots[adapters], *BUDGETS) as many,
    ):
        servers, rates, shared = {FEW: few, adapters: many}, dict.fromkeys(roots, 0.0), dict.fromkeys(roots, 0)
        for _ in range(rounds):
            for count, server in servers.items():
                chosen = random.choices(range(count), zipf_weights(count, zipf), k=requests)
                jobs = [Job(random_prompt(spec, tokens), tokens, f"a{index}") for index in chosen]
                rates[count] = max(rates[count], rate := lorakeet_rate(server, jobs, CONCURRENCY))
                shared[count] = max(shared[count], server.shared_bytes())
                click.echo(f"{count} adapters: {rate:.1f}", err=True)
        print("| Adapters | Tokens/s | Ready in | Adapters read | In the pool | Shared memory | Scheduler's peak |")
        print("|---" * 7 + "|")
        for count, server in servers.items():
            with Client(server.address) as client:
                read = [adapter for adapter in client.list_adapters() if adapter.digest]
            pool = sum(adapter.size_bytes for adapter in read if adapter.state == pb.ADAPTER_STATE_ON_DEVICE)
            sizes = " | ".join(map(format_size, (pool, shared[count], server.peak_bytes()[0])))
            print(f"| {count} | {rates[count]:.1f} | {server.ready_seconds:.1f} s | {len(read)} | {sizes} |")
        print(f"\nmany ÷ few: {rates[adapters] / rates[FEW]:.2f}")


if __name__ == "__main__":
    main()
