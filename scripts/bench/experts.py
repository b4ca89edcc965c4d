"""Races a mixture of experts: against llama.cpp without adapters, and against itself and PEFT with 8 of them.

The model has some of Qwen3-30B-A3B's layers, SmolLM2's vocabulary and random weights. Each adapter has rank 16, on
attention and on every expert. The first run writes 3.2 GB of files for each layer.

Example: python -m scripts.bench.experts --layers 6
"""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import torch
from safetensors.torch import save_file

from lorakeet.loading.spec import ModelSpec
from lorakeet.models.parts.experts import DOWN, GATE_UP
from scripts.bench import converters, gguf_cache, systems
from scripts.bench.choices import names_option
from scripts.bench.markdown import print_table
from scripts.bench.race import ADAPTERS, OURS, PEER, WARM_UP, WORKLOADS
from scripts.bench.shapes import QWEN3_MOE, write_model
from scripts.bench.tenants import WORK
from scripts.load.jobs import Job
from scripts.server import Server

RANK = 16
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
PEFT_WAYS = ("unmerged", "merged")
WITHOUT_ADAPTERS = {"base": WORKLOADS["base"], "lone": replace(WORKLOADS["single"], mix="lone")}


def write_adapters(spec: ModelSpec, out: Path) -> Path:
    """Adapter i is out/a{i}, as PEFT saves one that has `target_parameters`. Those that exist are kept."""
    architecture = spec.architecture
    modules = {name: module for name, module in architecture.modules.items() if name.endswith(ATTENTION)}
    for path, (part, scope) in architecture.mixtures.items():
        modules[f"{path}.base_layer"] = part.stack(scope, GATE_UP)
        modules[path] = part.stack(scope, DOWN)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "target_modules": ATTENTION,
        "target_parameters": [f"experts.{GATE_UP}", f"experts.{DOWN}"],
    }
    for index in range(ADAPTERS):
        folder = out / f"a{index}"
        if (folder / "adapter_config.json").exists():
            continue
        torch.manual_seed(index)
        tensors = {}
        for path, module in modules.items():
            ranks = RANK * max(1, module.experts)
            a = torch.randn(ranks, module.inputs) / module.inputs**0.5
            b = torch.randn(module.outputs, ranks) * 0.1 / RANK**0.5
            tensors[f"base_model.model.{path}.lora_A.weight"] = a.bfloat16()
            tensors[f"base_model.model.{path}.lora_B.weight"] = b.bfloat16()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return out


def race(model: Path, spec: ModelSpec, adapters: Path, rounds: int, with_peer: bool) -> dict[tuple[str, str], float]:
    """Returns the best rate of each engine and workload."""
    rates: defaultdict[tuple[str, str], float] = defaultdict(float)
    with ExitStack() as stack:
        flags = ("--adapter-dir", adapters, "--kv-memory", "256MiB", "--adapter-memory", "3GiB")
        server = stack.enter_context(Server(model, *flags))
        click.echo(f"{model.name}: {OURS} is ready in {server.ready_seconds:.0f} s", err=True)
        ours = partial(systems.lorakeet_rate, server)
        ours(WARM_UP.jobs(spec))
        entries = [(OURS, ours, WITHOUT_ADAPTERS | {"distinct": WORKLOADS["distinct"]})]
        if with_peer:
            peer = stack.enter_context(systems.llama_server(model, [], ADAPTERS))
            entries.append((PEER, peer.rate, WITHOUT_ADAPTERS))
        for _ in range(rounds):
            for engine, rate, workloads in entries:
                for name, workload in workloads.items():
                    rates[engine, name] = max(rates[engine, name], rate(workload.jobs(spec)))
    return rates


def peft_rates(spec: ModelSpec, adapters: Path, job: Job) -> dict[str, float]:
    """PEFT cannot mix such adapters in a batch, so it takes requests in turn, and the rate of one is that of all."""
    model = systems.load_peft(spec, [adapters / job.adapter], torch.bfloat16)
    prompt = torch.tensor([job.prompt])
    generate = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0)
    generate(max_new_tokens=1)
    rates = {}
    for way in PEFT_WAYS:
        started = time.perf_counter()
        if way == "merged":
            model.merge_adapter()
        generate(min_new_tokens=job.output_tokens, max_new_tokens=job.output_tokens)
        if way == "merged":
            model.unmerge_adapter()
        rates[way] = job.output_tokens / (time.perf_counter() - started)
    return rates


def print_rates(rates_by_kind: dict[str, dict[tuple[str, str], float]]) -> None:
    rows = []
    for kind, rates in rates_by_kind.items():
        for name in (*WITHOUT_ADAPTERS, "distinct"):
            ours = rates[OURS, name]
            theirs = rates.get((PEER, name))
            peer_cells = [f"{theirs:.1f}", f"{ours / theirs:.2f}"] if theirs else ["-", "-"]
            rows.append([kind, name, f"{ours:.1f}", *peer_cells, f"{ours / rates[OURS, 'base']:.2f}"])
    print_table(["Weights", "Workload", OURS, PEER, f"{OURS} ÷ {PEER}", "÷ base"], rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--layers", type=click.IntRange(1), default=6)
@names_option("--kinds", ("Q4_K_M", gguf_cache.UNQUANTIZED))
@click.option("--peer/--no-peer", "with_peer", default=True, help="Whether llama.cpp runs too.")
@click.option("--peft/--no-peft", "with_peft", default=True)
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(layers: int, kinds: Sequence[str], with_peer: bool, with_peft: bool, rounds: int) -> None:
    folder = WORK / f"Qwen3-MoE-{layers}"
    shape = replace(QWEN3_MOE, config=QWEN3_MOE.config | {"num_hidden_layers": layers})
    spec = ModelSpec.from_pretrained(write_model(shape, folder / "model"))
    adapters = write_adapters(spec, folder / "adapters")
    converters.convert(spec.folder, [], folder)
    files = {kind: gguf_cache.base_file(spec, folder, kind) for kind in kinds}

    rates = {kind: race(file, spec, adapters, rounds, with_peer) for kind, file in files.items()}
    print_rates(rates)
    if with_peft:
        for way, rate in peft_rates(spec, adapters, WORKLOADS["distinct"].jobs(spec)[0]).items():
            ratios = ", ".join(f"{own[OURS, 'distinct'] / rate:.1f} in {kind}" for kind, own in rates.items())
            print(f"PEFT in bfloat16, {way}: {rate:.2f} tokens a second. Distinct ÷ PEFT: {ratios}.")


if __name__ == "__main__":
    main()
