"""Puts load on a running Lorakeet server, and reports latencies, throughput and errors.

Example: python -m scripts.load_test --rate 4 --requests 200 --adapters all --zipf 1.1 --plot load.png

A trace has one JSON object a line, with any of: prompt (text) or prompt_tokens (a count), output_tokens,
adapter, and at (seconds from the start). What a line lacks comes from the flags.
"""

import json
import random
from pathlib import Path
from typing import Any

import click
import uvloop
from tqdm import tqdm

from lorakeet.cli.connecting import connect, connection_options
from lorakeet.cli.options import COUNT, FILE
from lorakeet.clients import Client
from lorakeet.common.config import BASE_NAME
from scripts.load.jobs import Lengths, Traffic, parse_lengths, read_trace
from scripts.load.report import draw_latencies, make_report, print_report
from scripts.load.sending import run_jobs

RATE = click.FloatRange(0, min_open=True)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@connection_options
@click.option("--requests", type=COUNT, default=64, show_default=True, help="How many, without a trace.")
@click.option("--concurrency", type=COUNT, default=8, show_default=True, help="Open requests, in a closed loop.")
@click.option("--rate", type=RATE, help="Poisson arrivals a second, in place of the loop.")
@click.option("--duration", type=float, default=600, show_default=True, help="Seconds after which nothing is sent.")
@click.option("--timeout", type=float, default=600, show_default=True, help="Each request's deadline.")
@click.option(
    "--adapters",
    default=BASE_NAME,
    show_default=True,
    help=f"Names with commas, of which one may be {BASE_NAME}; or all.",
)
@click.option("--zipf", type=click.FloatRange(0), default=0, help="The exponent of their popularity. Default: uniform.")
@click.option(
    "--prompt-tokens", type=parse_lengths, default="64", metavar="LENGTH", help="N, LOW:HIGH or lognormal:MEDIAN:SIGMA."
)
@click.option(
    "--output-tokens", type=parse_lengths, default="64", metavar="LENGTH", help="Likewise. Both default to 64."
)
@click.option("--trace", type=FILE, help="A JSONL file of requests.")
@click.option("--seed", type=int, help="Repeats a run, whose prompts may then be cached.")
@click.option("--json", "json_path", type=NEW_FILE, help="Writes the full report.")
@click.option("--plot", type=NEW_FILE, help="Draws the latencies. Needs matplotlib.")
def main(
    requests: int,
    concurrency: int,
    rate: float | None,
    duration: float,
    timeout: float,
    adapters: str,
    zipf: float,
    prompt_tokens: Lengths,
    output_tokens: Lengths,
    trace: Path | None,
    seed: int | None,
    json_path: Path | None,
    plot: Path | None,
    **connection: Any,
) -> None:
    with connect(connection) as client:
        traffic = Traffic(
            vocab_size=least_vocab_size(client),
            adapters=adapter_names(client, adapters),
            zipf=zipf,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            rate=rate,
        )
    entries = read_trace(trace) if trace else [{}] * requests
    jobs = traffic.make_jobs(entries, random.Random(seed))

    with tqdm(total=len(jobs), unit="request", leave=False) as bar:
        sending = run_jobs(connection, jobs, concurrency, duration=duration, deadline=timeout, on_done=bar.update)
        run = uvloop.run(sending)

    report = make_report(run)
    print_report(report)
    if json_path:
        json_path.write_text(json.dumps(report, indent=2))
    if plot:
        draw_latencies(run.outcomes, plot)


def least_vocab_size(client: Client) -> int:
    """The API does not give the vocabulary's size, but every id up to one that it returns is valid."""
    token_ids = client.tokenize("Zebras quietly vexed 97 jumpy wizards")
    return max(token_ids) + 1


def adapter_names(client: Client, flag: str) -> list[str]:
    if flag != "all":
        return flag.split(",")
    names = [adapter.name for adapter in client.list_adapters()]
    return names or [BASE_NAME]


if __name__ == "__main__":
    main()
