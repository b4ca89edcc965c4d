"""The index of model families. Each is one file in this folder, which defines FAMILY."""

from importlib import import_module
from typing import Any

from lorakeet.models.family import Family

INDEX = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "lfm2",
    "lfm2_vl",
)

FAMILIES: list[Family[Any]] = [import_module(f"{__name__}.{name}").FAMILY for name in INDEX]
