"""Measures what a shared registry's size costs a server, and how soon one server's change is live on another.

It needs PostgreSQL's programs.

Example: python -m scripts.bench.registry
"""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click

from lorakeet.clients import Client
from lorakeet.loading.spec import ModelSpec
from scripts.backing import Postgres, query
from scripts.bench.markdown import print_table
from scripts.bench.shapes import TOY, write_model
from scripts.bench.tenants import write_adapters
from scripts.server import Server

SIZES = (100, 100_000)  # names
STARTS = 3
SAMPLES = 30
# Each new name is a copy of the one that was uploaded.
FILL = """
    INSERT INTO lorakeet_names
    SELECT 'n' || i, replace(record, '"name":"first"', '"name":"n' || i || '"'), keys, false, -i
    FROM lorakeet_names, generate_series(1, %s::integer) AS i WHERE name = 'first'
"""


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def version_of(client: Client, name: str) -> int:
    return client.complete([1], adapter=name, max_tokens=1).adapter_versions[0]


def seconds_to_spread(writer: Client, reader: Client, version: int) -> float:
    """Counts from before the change is sent."""
    time.sleep(random.random() / 2)
    started = time.perf_counter()
    writer.promote_version("first", version)
    while version_of(reader, "first") != version:
        time.sleep(0.005)
    return time.perf_counter() - started


def measure(model: Path, adapters: Path, url: str, store: Path, size: int) -> list[str]:
    environment = os.environ | {"LORAKEET_REGISTRY": url, "LORAKEET_ADAPTER_STORE": str(store)}
    with Server(model, env=environment) as first, Client(first.address) as writer:
        for source in ("a0", "a1"):
            writer.upload_adapter("first", adapters / source)
        query(url, FILL, size - 1)
        query(url, "VACUUM ANALYZE")

        starts, look_ups, spreads = [], [], []
        for _ in range(STARTS):
            with Server(model, env=environment) as second, Client(second.address) as reader:
                starts.append(second.ready_seconds)
                version_of(reader, "first")
                for number in random.sample(range(1, size), SAMPLES):
                    look_ups.append(seconds_for(lambda name=f"n{number}", client=reader: version_of(client, name)))
                spreads += [seconds_to_spread(writer, reader, version) for version in (1, 2) * 5]
    look_up = 1000 * statistics.median(look_ups)
    spread = f"{statistics.median(spreads):.2f} s, at most {max(spreads):.2f} s"
    return [f"{size:,}", f"{min(starts):.1f} s", f"{look_up:.1f} ms", spread]


@click.command(help=__doc__)
def main() -> None:
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        home = Path(folder)
        model = write_model(TOY, home / "model")
        adapters = write_adapters(ModelSpec.from_pretrained(model), home / "adapters", 2)
        rows = [measure(model, adapters, postgres.new_registry(), home / "store", size) for size in SIZES]
    print_table(["Names", "Start-up", "The first token of a new name", "Until a promotion is live elsewhere"], rows)


if __name__ == "__main__":
    main()
