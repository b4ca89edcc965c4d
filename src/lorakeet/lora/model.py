"""A whole adapter: what the server reads from a folder, blends, digests and packs."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora import checks
from lorakeet.lora.classifier import Classifier, split_off_classifier
from lorakeet.lora.config import parse_config
from lorakeet.lora.early_peft import undo_embedding_scale
from lorakeet.lora.experts import match_expert_tensors
from lorakeet.lora.files import find_files
from lorakeet.lora.formats import SavedAdapter, read_saved
from lorakeet.lora.low_rank import read_loras
from lorakeet.lora.overrides import Overrides, read_overrides, warn_of_zero_rows
from lorakeet.lora.tensors import idle_tensors, match_tensors
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.names import module_name

_ids = itertools.count(1)


@dataclass(eq=False, repr=False, kw_only=True)
class LoRAModel:
    """Made by `from_lora_tensors` or `from_local_checkpoint`, which raise AdapterError with the cause."""

    id: int = field(default_factory=lambda: next(_ids))
    # By the module's name in the base checkpoint, without any `language_model` or `vision_model`.
    # A routed expert's is as `model.layers.0.mlp.experts.3.gate_proj`, whatever the layout.
    loras: dict[str, LoRALayerWeights]
    warnings: list[str] = field(default_factory=list)

    # These are internal.
    overrides: Overrides
    invocation_tokens: tuple[int, ...] = ()  # An aLoRA is active from where they last stand in a prompt.
    classifier: Classifier | None = None

    def __post_init__(self) -> None:
        if self.id < 1:
            raise ValueError(f"an adapter's id must be positive, not {self.id}: 0 stands for the base model")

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
        model = cls.from_saved(SavedAdapter(tensors, parse_config(config), embeddings or {}), spec)
        return model._placed(torch.device(device), dtype, lora_model_id)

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
        model = cls.from_saved(read_saved(find_files(Path(folder)), spec.architecture), spec)
        return model._placed(torch.device(device), dtype, lora_model_id)

    @classmethod
    def from_saved(cls, saved: SavedAdapter, spec: ModelSpec) -> Self:
        """Internal. The tensors stay as they were saved, since the server casts them as it packs."""
        config = saved.config
        architecture = spec.architecture
        classifier, tensors = split_off_classifier(saved, spec)
        idle = idle_tensors(tensors, architecture)
        running = {name: tensor for name, tensor in tensors.items() if name not in idle}
        experts = match_expert_tensors(running, config, architecture)
        matched = [*match_tensors(experts.others, spec), *experts.matched]
        overrides = read_overrides(matched, saved.new_embeddings, config, architecture)
        loras = read_loras(matched, config, architecture, overrides.vocab_size)
        if not loras and overrides.is_empty:
            raise _changes_nothing(idle)
        checks.check_invocation(config, loras.keys(), overrides, architecture)

        embedding_lora = loras.get(architecture.embedding.name)
        if embedding_lora and overrides.vocab_size > architecture.vocab_size:
            embedding_lora.embeddings_tensor = overrides.added_rows(architecture.embedding, architecture.vocab_size)
        warnings = [*config.warnings, *experts.warnings, *checks.warnings(config, loras, idle, overrides, spec)]
        warnings += warn_of_zero_rows(overrides, architecture)
        if config.is_early_peft:
            warnings += undo_embedding_scale(loras, overrides, matched, architecture)
        return cls(
            loras=loras,
            warnings=warnings,
            overrides=overrides,
            invocation_tokens=config.invocation_tokens,
            classifier=classifier,
        )

    @property
    def rank(self) -> int:
        """The largest rank of any module."""
        return max((lora.rank for lora in self.loras.values()), default=0)

    def get_lora(self, module: str) -> LoRALayerWeights | None:
        return self.loras.get(module_name(module))

    def check_lora_name(self, module: str) -> bool:
        return self.get_lora(module) is not None

    def clone(self, lora_model_id: int) -> Self:
        """A copy that shares its tensors with this one."""
        return self._with_tensors(lambda _, tensor: tensor, lora_model_id)

    def _placed(self, device: torch.device, dtype: torch.dtype | None, lora_model_id: int | None) -> Self:
        pins_memory = device.type == "cpu" and torch.cuda.is_available()

        def place(name: str, tensor: Tensor) -> Tensor:
            tensor = tensor.detach().to(device, dtype)
            if not tensor.float().isfinite().all():
                raise AdapterError(f"{name} holds NaN or infinity as {tensor.dtype}")
            return tensor.contiguous().pin_memory() if pins_memory else tensor

        return self._with_tensors(place, self.id if lora_model_id is None else lora_model_id)

    def _with_tensors(self, change: Callable[[str, Tensor], Tensor], lora_model_id: int) -> Self:
        """A copy in which each tensor has gone through `change`, which also gets its name."""
        loras = {}
        changed: dict[int, Tensor] = {}  # by the old tensor's id, so that a shared factor stays one
        for name, lora in self.loras.items():
            loras[name] = replace(lora)
            for attribute, value in vars(lora).items():
                if not isinstance(value, Tensor):
                    continue
                if id(value) not in changed:
                    changed[id(value)] = change(f"{name}.{attribute}", value)
                setattr(loras[name], attribute, changed[id(value)])

        overrides = Overrides(self.overrides.vocab_size, table_factors=dict(self.overrides.table_factors))
        for parameter, tensor in self.overrides.parameters.items():
            overrides.parameters[parameter] = change(str(parameter), tensor)
        for table, rows in self.overrides.rows.items():
            overrides.rows[table] = {token: change(table, row) for token, row in rows.items()}
        return replace(self, id=lora_model_id, loras=loras, overrides=overrides)


def _changes_nothing(idle: set[str]) -> AdapterError:
    if idle:
        return AdapterError(
            f"all of its tensors belong to modules that never run here, such as {quoted(min(idle))}, "
            "so it would serve the base model"
        )
    return AdapterError("it holds no tensors, so it would serve the base model; was it saved from a wrapped model?")
