"""Adapters for a model that is already loaded, and perhaps rebuilt as some trainer has it. The model is the oracle."""

import warnings

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support import local, tiny

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def train(model, folder, save_options=None, **options):
    """Moves every trainable parameter, saves the adapter, and returns the adapted model."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["o_proj"]} | options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.06 * torch.randn_like(parameter)
        adapted.save_pretrained(folder, **save_options or {})
    return adapted.eval()


def edit_tensors(folder, change):
    tensors = change(load_file(folder / WEIGHTS))
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / WEIGHTS)


def rename(folder, old, new):
    edit_tensors(folder, lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()})


def without_peft_version(folder):
    tiny.edit_json(folder / CONFIG, remove=["peft_version"])


class _SideBySide(torch.nn.Module):
    def __init__(self, block, names):
        super().__init__()
        self.parts = lambda: [getattr(block, name) for name in names]  # PEFT replaces them later.

    def forward(self, inputs):
        return torch.cat([part(inputs) for part in self.parts()], dim=-1)


def split_rows(model, fused_name, sizes):
    """Gives each range of a module's rows a linear layer of its own. `sizes` has their heights, by name."""
    for block in [block for block in model.modules() if hasattr(block, fused_name)]:
        weights = getattr(block, fused_name).weight.detach().split(list(sizes.values()))
        for name, weight in zip(sizes, weights, strict=True):
            part = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
            part.weight = torch.nn.Parameter(weight.clone())
            setattr(block, name, part)
        setattr(block, fused_name, _SideBySide(block, list(sizes)))
    return model


def qwen3_5_as_tinker_has_it(base):
    return split_rows(tiny.load_model(base), "in_proj_qkv", {"in_proj_q": 48, "in_proj_k": 48, "in_proj_v": 160})


def assert_served(base, folder, oracle, tokens=local.TOKENS):
    served = local.score(base, folder, tokens, adapter_memory=16 << 20)
    assert (served - local.expected(oracle, tokens)).abs().max() < 2e-3
