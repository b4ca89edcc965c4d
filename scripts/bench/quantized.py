"""Sets --quantize int8 and nf4 beside 16 bits and beside llama.cpp, and measures the memory and time of loading.

Example: python -m scripts.bench.quantized
"""

import math
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import torch

from lorakeet.cli.demo import MODEL
from lorakeet.clients import Client
from lorakeet.executor.process.device import open_kernels
from lorakeet.executor.process.options import RunnerOptions
from lorakeet.executor.process.room import WeightSizes
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from scripts.bench import systems, text
from scripts.bench.steps import LocalExecutor
from scripts.bench.tenants import WORK, make_jobs, write_adapters
from scripts.gpu_check import write_model
from scripts.server import Server

WINDOWS = 16
ROUNDINGS = {"16-bit": "", "int8": "int8", "nf4": "nf4"}  # each system's --quantize
LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def perplexity(server: Server, windows: list[list[int]]) -> float:
    with Client(server.address) as client:
        answers = (
            response for window in windows for response in client.generate(window, max_tokens=0, prompt_logprobs=True)
        )
        scores = [entry.logprob for response in answers for entry in response.prompt_logprobs]
    return math.exp(-sum(scores) / len(scores))


def print_loading_memory(folder: Path, name: str) -> None:
    """Resident memory, which counts the file's mapped pages too."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    spec = ModelSpec.from_pretrained(folder)
    options = RunnerOptions(kv_memory=1 << 20, adapter_memory=1 << 20, quantize=ROUNDINGS[name])
    before = status("VmRSS")
    started = time.perf_counter()
    LocalExecutor(spec, "auto", "cpu", "bfloat16", options)
    seconds = time.perf_counter() - started
    growth = status("VmHWM") - before

    (shard,) = plan_shards(spec.architecture)
    sizes = WeightSizes(Checkpoint(spec, options.quantize), open_kernels("auto", "cpu", torch.bfloat16))
    loaded = sizes.of_shard(shard)
    print(
        f"{name}: {loaded / 1e9:.2f} GB loaded in {seconds:.1f} s, and grew memory by {growth / loaded:.2f} times that."
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", default=5)
@click.option("--load", type=click.Choice(list(ROUNDINGS)), hidden=True)
def main(rounds: int, load: str | None) -> None:
    large = WORK / "large"
    if load:
        print_loading_memory(large, load)
        return
    spec = ModelSpec.from_pretrained(MODEL)
    adapters = write_adapters(spec, WORK / Path(MODEL).name / "adapters", 1)
    with ExitStack() as stack:
        flags = {name: ("--quantize", scheme) if scheme else () for name, scheme in ROUNDINGS.items()}
        servers = {name: stack.enter_context(Server(MODEL, "--adapter-dir", adapters, *flags[name])) for name in flags}
        runners = {f"Lorakeet, {name}": partial(systems.lorakeet_rate, server) for name, server in servers.items()}
        for kind in ("F16", "Q8_0", "Q4_0"):
            runners[f"llama.cpp, {kind}"] = stack.enter_context(systems.llama_cpp(spec, adapters, 1, kind))
        rates = dict.fromkeys(runners, 0.0)
        for _ in range(rounds):
            for name, run in runners.items():
                rates[name] = max(rates[name], run(make_jobs("single", spec, 1, 64, 64)))
        windows = text.windows(spec, WINDOWS)
        perplexities = {f"Lorakeet, {name}": f"{perplexity(server, windows):.3f}" for name, server in servers.items()}
    print("| System | Tokens/s | Perplexity |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {perplexities.get(name, '')} |", flush=True)
    if not (large / "model.safetensors").exists():
        large.mkdir(exist_ok=True)
        write_model(large, LLAMA_1B, "cpu")
    for name in flags:  # Each in a process of its own, since a peak cannot be reset.
        subprocess.run([sys.executable, "-m", "scripts.bench.quantized", "--load", name], check=True)


if __name__ == "__main__":
    main()
