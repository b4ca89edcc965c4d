"""The timed model and its adapters. Their weights are drawn on the device, and no base weight is written to disk."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import safetensors.torch
from torch import Tensor

from lorakeet.link.shared_memory import create_memory_file
from lorakeet.loading import checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.loading.tensors import Index, Stored
from lorakeet.lora.config import parse_config
from lorakeet.lora.formats import SavedAdapter
from lorakeet.lora.model import LoRAModel
from lorakeet.models.modules import Kind, Module
from scripts.gpu_check.bench import Bench

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
ADAPTER_STRENGTH = 0.2  # the size of an adapter's update, beside the base product's


def write_config(bench: Bench, folder: Path) -> ModelSpec:
    sizes = bench.sizes
    config = {
        "model_type": "llama",
        "dtype": bench.dtype_name,
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "max_position_embeddings": sizes.max_positions,
        "tie_word_embeddings": False,
    }
    if sizes.experts:
        config |= {
            "model_type": "qwen3_moe",
            "num_experts": sizes.experts,
            "num_experts_per_tok": sizes.chosen,
            "moe_intermediate_size": sizes.intermediate,
            "norm_topk_prob": True,
        }
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSpec.from_pretrained(folder)


@contextmanager
def weights_on_device(bench: Bench, spec: ModelSpec) -> Iterator[None]:
    """Within the block, this process's loader gets new random tensors in place of the checkpoint's."""
    index: Index = {}
    for module in spec.architecture.stored_modules:
        index[module.weight_name] = Stored(module.weight_shape, bench.dtype_name, partial(_draw_weight, bench, module))
    with mock.patch.object(checkpoint, "index_by_name", return_value=index):
        yield


@contextmanager
def weights_in_memory(bench: Bench, spec: ModelSpec) -> Iterator[None]:
    """Within the block, any process can load the model. Its shards are links to files in this process's memory."""
    modules = list(spec.architecture.modules.values())
    shards = [f"model-{number}.safetensors" for number in range(len(modules))]
    index = {
        "metadata": {},
        "weight_map": {module.weight_name: shard for module, shard in zip(modules, shards, strict=True)},
    }
    (spec.folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def fill(file: BinaryIO, module: Module) -> None:
        file.write(safetensors.torch.save({module.weight_name: _draw_weight(bench, module).cpu()}, {"format": "pt"}))
        file.flush()

    with ExitStack() as open_files:
        files = [open_files.enter_context(os.fdopen(create_memory_file(shard), "wb")) for shard in shards]
        with ThreadPoolExecutor(bench.sizes.workers) as threads:
            list(threads.map(fill, files, modules))
        for shard, file in zip(shards, files, strict=True):
            (spec.folder / shard).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        yield


def draw_adapter(bench: Bench, spec: ModelSpec, rank: int) -> LoRAModel:
    saved = SavedAdapter(_adapter_tensors(bench, spec, rank), parse_config(_adapter_config(rank)))
    return LoRAModel.from_saved(saved, spec)


def write_adapter(bench: Bench, spec: ModelSpec, rank: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    safetensors.torch.save_file(_adapter_tensors(bench, spec, rank), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(_adapter_config(rank)))


def _draw_weight(bench: Bench, module: Module) -> Tensor:
    if module.kind is Kind.NORM:
        return 1 + bench.random(*module.weight_shape, scale=0.1)
    outputs, inputs = module.weight_shape
    return bench.random(outputs, inputs, scale=inputs**-0.5)


def _adapter_tensors(bench: Bench, spec: ModelSpec, rank: int) -> dict[str, Tensor]:
    tensors = {}
    for name, module in spec.architecture.modules.items():
        if name.endswith(PROJECTIONS):
            experts = (module.experts,) if module.experts else ()
            a = bench.random(*experts, rank, module.inputs, scale=module.inputs**-0.5)
            b = bench.random(*experts, module.outputs, rank, scale=ADAPTER_STRENGTH * rank**-0.5)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.cpu()
            tensors[f"base_model.model.{name}.lora_B.weight"] = b.cpu()
    return tensors


def _adapter_config(rank: int) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(PROJECTIONS),
    }
