"""Checks and times the GPU path on random weights, with no network. It needs about 20 GB of disk.

Example: make gpu-check
"""

import gc
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from safetensors.torch import save_file

from lorakeet.executor.process.options import RunnerOptions
from lorakeet.link.plan import Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.modules import Kind
from scripts.bench import systems
from scripts.bench.ceilings import Costs
from scripts.bench.steps import LocalExecutor
from scripts.bench.tenants import make_jobs, write_adapters
from scripts.server import Server

TESTS = [
    ["tests/kernels/test_parity.py", "-k", "triton and bfloat16"],
    ["tests/kernels/test_recurrent.py", "-k", "triton and bfloat16"],
    ["tests/models/test_families.py", "-k", "(triton or bfloat16) and (qwen3_5 or gemma4)"],
    [
        "tests/server/test_generate.py::test_a_mixed_batch_matches_peft",
        "tests/server/test_forms.py::test_triton[untied]",
        "tests/executor/test_runner.py::test_replayed_steps_follow_their_buffers[triton]",
    ],
]
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
ROWS, CONTEXT = 32, 512


def write_model(folder: Path, shape: dict[str, int], device: str) -> ModelSpec:
    from tests.support.tiny import make_tokenizer

    config = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 2048, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config | shape))
    make_tokenizer().save_pretrained(folder)
    spec = ModelSpec.from_pretrained(folder)
    tensors = {}
    for module in spec.architecture.modules.values():
        noise = torch.randn(module.weight_shape, dtype=torch.bfloat16, device=device)
        weight = 1 + noise / 10 if module.kind is Kind.NORM else noise / noise.shape[1] ** 0.5
        tensors[module.weight_name] = weight.cpu()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return spec


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second."""
    source = torch.ones(1 << (30 if device == "cuda" else 20), dtype=torch.uint8, device=device)
    target = source.clone()
    target[0].item()  # Waits for the device.
    started = time.perf_counter()
    for _ in range(50):
        target.copy_(source)
    target[0].item()
    return 50 * 2 * source.nbytes / (time.perf_counter() - started)


def time_steps(spec: ModelSpec, adapters: Path, device: str, rows: int, context: int) -> dict[str, Any]:
    costs = Costs.of(spec)
    sizes = {"kv_memory": 4 * costs.kv * rows * (context + 16), "adapter_memory": 4 * costs.adapter * rows}
    executor = LocalExecutor(spec, "auto", device, "bfloat16", RunnerOptions(max_context=context + 16, **sizes))
    distinct = executor.step_plan([executor.install(adapters / f"a{index}") for index in range(rows)], context, 1)
    base = Plan(0, 0, chunks=[chunk._replace(slot=0) for chunk in distinct.chunks])
    with_adapters, without = (min(executor.seconds(plan, 20) for _ in range(3)) for plan in (distinct, base))

    distinct.admissions = [replace(admission, sampling=Sampling(logprobs=5)) for admission in executor.admissions]
    replayed = executor.runner.execute(distinct).result()
    executor.runner.forget_captures()
    eager = executor.runner.execute(distinct).result()
    bandwidth = copy_bandwidth(device)
    return {
        "graphs equal eager": (replayed.tokens, replayed.scores) == (eager.tokens, eager.scores),
        "copy bandwidth, TB/s": bandwidth / 1e12,
        "decode step with distinct adapters, ms": 1000 * with_adapters,
        "decode step without adapters, ms": 1000 * without,
        "step over its memory floor (target: at most 1.35)": with_adapters
        * bandwidth
        / costs.step_bytes(rows, rows, context),
        "LoRA's share of copy bandwidth (target: 0.6)": 2
        * costs.adapter
        * rows
        / (with_adapters - without)
        / bandwidth,
    }


def benchmark(folder: Path, shape: dict[str, int], rows: int = ROWS, context: int = CONTEXT) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = write_model(folder, shape, device)
    adapters = write_adapters(spec, folder / "adapters", rows)
    figures = time_steps(spec, adapters, device, rows, context)
    gc.collect()
    torch.cuda.empty_cache()
    jobs = partial(make_jobs, "distinct", spec, rows, 64)
    with Server(folder, "--adapter-dir", adapters) as server:
        ours = max(systems.lorakeet_rate(server, jobs(64)) for _ in range(3))
    with systems.peft(spec, adapters, rows) as rate:
        rate(jobs(2))
        theirs = rate(jobs(64))
    return figures | {
        "Lorakeet, tokens/s": ours,
        "PEFT, tokens/s": theirs,
        "Lorakeet over PEFT (target: 10)": ours / theirs,
    }


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["tests", "benchmark"]))
def main(only: str | None) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU, so nothing was checked or measured")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    # The tests mostly compile, so they run side by side. The benchmark runs alone.
    runs = [subprocess.Popen([sys.executable, "-m", "pytest", "-q", *tests]) for tests in TESTS if only != "benchmark"]
    failed = any([run.wait() for run in runs])  # noqa: C419  It must wait for all of them.
    if only != "tests":
        with tempfile.TemporaryDirectory() as folder:
            figures = benchmark(Path(folder), LLAMA_8B)
        for name, value in figures.items():
            print(f"{name}: {value if isinstance(value, bool) else round(value, 2)}")
        failed |= not figures["graphs equal eager"]
    sys.exit(failed)


if __name__ == "__main__":
    main()
