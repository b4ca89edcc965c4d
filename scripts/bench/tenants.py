"""Seeded random adapters, and the requests that use them."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tqdm import trange

from lorakeet.loading.spec import ModelSpec
from scripts.load.jobs import Job

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
WORKLOADS = ("single", "base", "identical", "distinct")
WORK = Path("build/bench")


def write_adapters(
    spec: ModelSpec, out: Path, count: int, ranks: Sequence[int] = (16,), targets: Sequence[str] = PROJECTIONS
) -> Path:
    """Adapter i is out/a{i}, in bfloat16, with the ranks taken in turn. Those that exist are kept."""
    architecture = spec.architecture
    modules = [module for name, module in architecture.modules.items() if name.endswith(tuple(targets))]
    for index in trange(count, desc="Writing adapters", leave=False, delay=1):
        folder = out / f"a{index}"
        if (folder / "adapter_config.json").exists():
            continue
        rank = ranks[index % len(ranks)]
        rng = torch.Generator().manual_seed(index)
        tensors = {}
        for module in modules:
            a = torch.randn(rank, module.inputs, generator=rng) / module.inputs**0.5
            b = torch.randn(module.outputs, rank, generator=rng) * 0.1 / rank**0.5
            path = module.name
            if architecture.vision and path not in architecture.visual_modules:
                path = path.replace("model.", "model.language_model.")
            for half, tensor in (("A", a), ("B", b)):
                tensors[f"base_model.model.{path}.lora_{half}.weight"] = tensor.bfloat16()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
        (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": list(targets)}))
    return out


def make_jobs(workload: str, spec: ModelSpec, requests: int, prompt_tokens: int, output_tokens: int) -> list[Job]:
    """The prompts are new each time, so no cache helps anyone."""
    adapters = {
        "single": ["a0"],
        "lone": [""],
        "base": [""] * requests,
        "identical": ["a0"] * requests,
        "distinct": [f"a{index}" for index in range(requests)],
    }
    return [Job(random_prompt(spec, prompt_tokens), output_tokens, adapter) for adapter in adapters[workload]]


def random_prompt(spec: ModelSpec, tokens: int) -> list[int]:
    return random.choices(range(100, spec.architecture.vocab_size), k=tokens)
