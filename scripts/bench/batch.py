"""`lorakeet batch`: its rate beside the load test's on one server, and its memory for a short file and a long one.

The memory is measured against a scheduler whose executor is a stand-in, since only the command's own counts.
Example: python -m scripts.bench.batch
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import click
from transformers import AutoTokenizer

from lorakeet.loading.spec import ModelSpec
from scripts.bench import streaming
from scripts.bench.tenants import random_prompt, write_adapters
from scripts.server import LORAKEET, Server, peak_resident_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = 32
CONCURRENCY = 64
PROMPT_TOKENS = 64
OUTPUT_TOKENS = 64
FILE_LENGTHS = (10_000, 100_000)


def write_requests(file: Path, prompts: Iterable[list[int]], output_tokens: int) -> Path:
    with file.open("w") as lines:
        for number, prompt in enumerate(prompts):
            adapter = f"a{random.randrange(ADAPTERS)}"
            body = {
                "model": adapter,
                "prompt": prompt,
                "max_tokens": output_tokens,
                "ignore_eos": True,
                "temperature": 0,
            }
            print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=lines)
    return file


def run_batch(source: Path, address: str) -> tuple[float, int]:
    """Returns the command's whole time, and its peak resident bytes."""
    target = source.with_suffix(".out")
    target.unlink(missing_ok=True)
    command = [*LORAKEET, "batch", source, target, "--server", address, "--concurrency", str(CONCURRENCY)]
    started = time.perf_counter()
    peak = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, peak_resident_bytes(process.pid))
            time.sleep(0.1)
    seconds = time.perf_counter() - started
    with source.open() as lines, target.open() as results:
        for _, result in zip(lines, results, strict=True):
            assert json.loads(result)["response"]["status_code"] == 200, result
    return seconds, peak


def load_test_rate(address: str, requests: int, folder: Path) -> float:
    report = folder / "report.json"
    flags = ["--server", address, "--adapters", "all", "--requests", requests, "--concurrency", CONCURRENCY]
    flags += ["--prompt-tokens", PROMPT_TOKENS, "--output-tokens", OUTPUT_TOKENS, "--json", report]
    subprocess.run([sys.executable, "-m", "scripts.load_test", *map(str, flags)], check=True, capture_output=True)
    return json.loads(report.read_text())["overall"]["tokens_per_second"]


def race(folder: Path, requests: int, rounds: int) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    adapters = write_adapters(spec, folder / "adapters", ADAPTERS)
    with Server(MODEL, "--adapter-dir", adapters) as server:
        load_test_rate(server.address, 2 * ADAPTERS, folder)  # This loads most of the adapters.
        for _ in range(rounds):
            theirs = load_test_rate(server.address, requests, folder)
            prompts = (random_prompt(spec, PROMPT_TOKENS) for _ in range(requests))
            seconds, _ = run_batch(write_requests(folder / "race", prompts, OUTPUT_TOKENS), server.address)
            ours = requests * OUTPUT_TOKENS / seconds
            print(f"Tokens a second: batch {ours:.1f}, load test {theirs:.1f}, ratio {ours / theirs:.2f}", flush=True)


def measure_memory(folder: Path) -> None:
    workload = streaming.Workload(streams=CONCURRENCY, adapters=ADAPTERS, mean_tokens=1, stops=(), words=["a", "text"])
    with streaming.serving(AutoTokenizer.from_pretrained(streaming.TOKENIZER), workload, 0.001) as scheduler:
        address = scheduler.wait_for(r"Serving .* on (\S+)\.\n")[1]
        for length in FILE_LENGTHS:
            prompts = (random.choices(range(1000), k=PROMPT_TOKENS) for _ in range(length))
            seconds, peak = run_batch(write_requests(folder / "long", prompts, output_tokens=1), address)
            print(f"{length:,} lines: {peak / 2**20:.1f} MiB at the peak, in {seconds:.0f} s", flush=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(1), default=192, help="In each round of the race.")
@click.option("--rounds", type=click.IntRange(0), default=2)
def main(requests: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        race(Path(name), requests, rounds)
        measure_memory(Path(name))


if __name__ == "__main__":
    main()
