"""Matches each of an adapter's tensors to the module of the model that it changes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.keys import WHOLE_ROLES, Key, Role, parse_key, regular_key
from lorakeet.lora.row_ranges import row_ranges
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Module, Unit, members
from lorakeet.models.names import module_name

# These only explain why a module is missing.
CLASSIFIER_NAMES = {"score", "classifier", "qa_outputs", "v_head"}
EXPERTS_NAME = "experts"


@dataclass(frozen=True)
class Matched:
    key: Key
    unit: Unit
    tensor: Tensor  # in PEFT's orientation


def idle_tensors(names: Iterable[str], architecture: Architecture) -> set[str]:
    """Those of modules that never run, such as the towers of a model whose text half is served."""
    return {name for name in names if architecture.never_runs(module_name(regular_key(name, architecture)))}


def match_tensors(tensors: Mapping[str, Tensor], spec: ModelSpec) -> list[Matched]:
    architecture = spec.architecture
    parts = {part.name: part for module in architecture.modules.values() for part, _ in row_ranges(module)}
    matched = []
    spellings: dict[tuple[str, Role, str], str] = {}
    for name, tensor in tensors.items():
        key = parse_key(regular_key(name, architecture))
        if key.role is Role.TRAINING:
            continue
        unit = architecture.find(key.module) or parts.get(key.module)
        if unit is None:
            raise _missing_module(name, key, spec)
        if key.module in parts and key.role in WHOLE_ROLES:
            raise UnsupportedAdapterError(
                f"it saves {key.path} whole, which in {spec.name} is only some rows of a module; those take only LoRA"
            )
        check_storage(name, tensor)
        for module in _smallest_parts(unit):
            first_spelling = spellings.setdefault((module.name, key.role, key.parameter), name)
            if first_spelling != name:
                raise AdapterError(
                    f"the tensors {quoted(first_spelling)} and {quoted(name)} both stand for {module.name}"
                )
        if key.transposed and tensor.dim() == 2:
            tensor = tensor.t()
        matched.append(Matched(key, unit, tensor))
    return matched


def output_rows(unit: Unit) -> Iterator[tuple[Module, slice]]:
    """Each module of a fused layer, with its rows of the layer's outputs."""
    start = 0
    for module in members(unit):
        yield module, slice(start, start + module.outputs)
        start += module.outputs


def output_size(unit: Unit) -> int:
    return sum(module.outputs for module in members(unit))


def check_storage(name: str, tensor: Tensor) -> None:
    if tensor.numel() == 0:
        raise AdapterError(
            f"{quoted(name)} is empty, which means that DeepSpeed ZeRO-3 shards were not gathered before saving"
        )
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
        raise AdapterError(f"{quoted(name)} must be a dense tensor of floats, not {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise AdapterError(
            f"{name} has the shape {list(tensor.shape)}, but the model needs {list(shape)}; "
            "was it trained on another base model or vocabulary size?"
        )


def row_count(tensor: Tensor) -> int:
    """Its length, also if it is a scalar, whose shape is then refused."""
    return len(tensor) if tensor.dim() else 0


def _smallest_parts(unit: Unit) -> Iterator[Module]:
    for module in members(unit):
        if module.row_names:
            yield from (part for part, _ in row_ranges(module))
        else:
            yield module


def _missing_module(name: str, key: Key, spec: ModelSpec) -> AdapterError:
    segments = key.path.split(".")
    if CLASSIFIER_NAMES.intersection(segments):
        return UnsupportedAdapterError(
            f"{quoted(name)} belongs to a classification head; one is served only as the whole score.weight, "
            "under the task_type SEQ_CLS"
        )
    if EXPERTS_NAME in segments:
        return UnsupportedAdapterError(f"{quoted(name)} adapts expert weights, where {spec.name} has none")
    return AdapterError(f"it adapts {quoted(key.path)}, which {spec.name} does not have")
