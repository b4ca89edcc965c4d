"""The index of model families. Each is one file in this folder, which defines FAMILY."""

from importlib import import_module
from typing import Any

from lorakeet.models.family import Family

INDEX = (
    "llama",
    "mistral",
    "ministral3",
    "mistral3",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_5_text",
    "qwen3_5",
    "qwen3_moe",
    "qwen3_5_moe_text",
    "qwen3_5_moe",
    "gemma2",
    "gemma3_text",
    "gemma3",
    "gemma4_text",
    "gemma4",
    "phi3",
    "granite",
    "smollm3",
    "olmo2",
    "olmo3",
    "lfm2",
    "lfm2_vl",
    "lfm2_moe",
    "gpt_oss",
)

FAMILIES: list[Family[Any]] = [import_module(f"{__name__}.{name}").FAMILY for name in INDEX]
