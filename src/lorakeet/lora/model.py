"""A whole adapter."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lorakeet.common.adapter_files import CONFIG, NEW_EMBEDDINGS, WEIGHTS
from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import ModelSpec, module_name
from lorakeet.lora import files
from lorakeet.lora.assemble import Contents, assemble
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.weights import LoRALayerWeights

_ids = itertools.count(1)


class LoRAModel:
    """Made by `from_lora_tensors` or `from_local_checkpoint`, which raise AdapterError with the cause."""

    def __init__(self, contents: Contents, lora_model_id: int | None = None) -> None:
        self.id = next(_ids) if lora_model_id is None else lora_model_id
        if self.id < 1:
            raise ValueError(f"an adapter's id must be positive, not {self.id}: 0 stands for the base model")
        self._contents = contents

    @classmethod
    def from_lora_tensors(
        cls,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        spec: ModelSpec,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        *,
        lora_model_id: int | None = None,
        embeddings: Mapping[str, Tensor] | None = None,
    ) -> Self:
        """`config` and `embeddings` are the contents of adapter_config.json and new_embeddings.safetensors."""
        contents = assemble(tensors, embeddings or {}, AdapterConfig.parse(config), spec)
        return cls(_placed(contents, torch.device(device), dtype), lora_model_id)

    @classmethod
    def from_local_checkpoint(
        cls,
        folder: str | Path,
        spec: ModelSpec,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        *,
        lora_model_id: int | None = None,
    ) -> Self:
        contents = read_contents(files.find_files(Path(folder)), spec)
        return cls(_placed(contents, torch.device(device), dtype), lora_model_id)

    @property
    def loras(self) -> dict[str, LoRALayerWeights]:
        """By the module's name in the base checkpoint, without any `language_model` or `vision_model`."""
        return self._contents.loras

    @property
    def rank(self) -> int:
        """The largest of any module."""
        return self._contents.rank

    @property
    def warnings(self) -> list[str]:
        return self._contents.warnings

    def get_lora(self, module: str) -> LoRALayerWeights | None:
        return self.loras.get(module_name(module))

    def check_lora_name(self, module: str) -> bool:
        return self.get_lora(module) is not None

    def clone(self, lora_model_id: int) -> Self:
        """A copy that shares its tensors with this one."""
        return type(self)(_with_tensors(self._contents, lambda _, tensor: tensor), lora_model_id)


def read_contents(found: files.Files, spec: ModelSpec) -> Contents:
    config = AdapterConfig.parse(files.parse_json(CONFIG, files.read_text(found, CONFIG)))
    return assemble(files.read_tensors(found, WEIGHTS), files.read_tensors(found, NEW_EMBEDDINGS), config, spec)


def _placed(contents: Contents, device: torch.device, dtype: torch.dtype | None) -> Contents:
    pin = device.type == "cpu" and torch.cuda.is_available()

    def place(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(device, dtype)
        if not tensor.float().isfinite().all():
            raise AdapterError(f"{name} holds NaN or infinity as {tensor.dtype}")
        return tensor.contiguous().pin_memory() if pin else tensor

    return _with_tensors(contents, place)


def _with_tensors(contents: Contents, change: Callable[[str, Tensor], Tensor]) -> Contents:
    loras = {}
    for name, lora in contents.loras.items():
        changed: dict[str, Any] = {k: change(f"{name}.{k}", v) for k, v in vars(lora).items() if isinstance(v, Tensor)}
        loras[name] = replace(lora, **changed)
    return replace(
        contents,
        loras=loras,
        replaced={key: change(".".join(key), tensor) for key, tensor in contents.replaced.items()},
        rows={name: {token: change(name, row) for token, row in rows.items()} for name, rows in contents.rows.items()},
    )
