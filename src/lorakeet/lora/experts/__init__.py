"""Reads LoRA on routed experts. Every layout becomes ordinary updates, of one expert's gate, up or down each.

A factor that several of them share stays one tensor.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.experts.flat import read_flat
from lorakeet.lora.experts.stacked import Block, Stacked
from lorakeet.lora.keys import WHOLE_ROLES, Key, Role, parse_key
from lorakeet.lora.tensors import Matched, check_shape, check_storage
from lorakeet.models.architecture import Architecture
from lorakeet.models.names import module_name
from lorakeet.models.parts.experts import DOWN, EXPERTS, GATE, GATE_UP, UP

PROJECTION = f"(?P<projection>{GATE_UP}|{GATE}|{UP}|{DOWN})"
# A key, around the name of the experts. PEFT wraps them once for each parameter that it adapts.
AROUND_EXPERTS = re.compile(rf"(?P<path>.*\.{EXPERTS})(?P<wrappers>(\.base_layer)*)\.(?P<rest>.*)")
FLAT_FACTOR = re.compile(r"lora_[AB]\b.*")
STACKED_BIAS = re.compile(rf"{PROJECTION}_bias")
STACKED_WEIGHT = re.compile(rf"{PROJECTION}|(modules_to_save|original_module)\..*")
MODULE_ENDING = re.compile(rf"\.((?P<expert>0|[1-9][0-9]{{0,8}})\.)?{PROJECTION}")


class ExpertTensors(NamedTuple):
    matched: list[Matched]
    others: dict[str, Tensor]  # the adapter's tensors that belong to no routed expert
    warnings: list[str]


def match_expert_tensors(
    tensors: Mapping[str, Tensor], config: AdapterConfig, architecture: Architecture
) -> ExpertTensors:
    if not architecture.mixtures and config.experts.target_parameters:
        raise UnsupportedAdapterError("target_parameters is served on a mixture of experts, and this model is dense")
    others = {}
    found: list[Stacked] = []
    flat: defaultdict[Block, dict[tuple[int, Role], tuple[str, Tensor]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        around = AROUND_EXPERTS.fullmatch(name)
        if not around or module_name(around["path"]) not in architecture.mixtures:
            others[name] = tensor
            continue
        check_storage(name, tensor)
        path = around["path"].removeprefix("base_model.model.")
        block = Block(path, *architecture.mixtures[module_name(path)])
        if FLAT_FACTOR.fullmatch(around["rest"]):
            depth = around["wrappers"].count(".")
            role = parse_key(f"{path}.{around['rest']}").role
            first_name, _ = flat[block].setdefault((depth, role), (name, tensor))
            if first_name != name:
                raise AdapterError(f"the tensors {quoted(first_name)} and {quoted(name)} stand for the same factor")
        else:
            found += _read_named(name, around["rest"], tensor, block)

    warnings: set[str] = set()
    for block, factors in flat.items():
        found += read_flat(block, factors, config.experts, warnings)
    return ExpertTensors(_match_each_expert(found), others, sorted(warnings))


def _read_named(name: str, rest: str, tensor: Tensor, block: Block) -> Iterator[Stacked]:
    """Reads a tensor whose key names its projection. `rest` follows the name of the experts."""
    count = block.part.count
    bias = STACKED_BIAS.fullmatch(rest)
    if bias:
        check_shape(quoted(name), tensor, (count, block.stack(bias["projection"]).outputs))
        path = f"{block.path}.{bias['projection']}"
        yield Stacked(name, block, bias["projection"], range(count), tensor, Role.BASE, path, parameter="bias")
        return
    if STACKED_WEIGHT.fullmatch(rest):
        raise _saved_whole(name)

    key = parse_key(name)
    if key.role is Role.TRAINING:
        return
    ending = MODULE_ENDING.fullmatch(key.module.removeprefix(module_name(block.path)))
    if not ending or key.role is Role.TOKEN_ROWS:
        raise AdapterError(f"it adapts {quoted(key.path)}, which is no expert's gate, up or down projection")
    if key.role in WHOLE_ROLES and key.parameter == "weight":
        raise _saved_whole(name)
    if key.transposed and tensor.dim() >= 2:
        tensor = tensor.mT

    if ending["expert"] is None:
        if tensor.dim() != 3 or len(tensor) not in (1, count):
            raise AdapterError(
                f"{quoted(name)} has the shape {list(tensor.shape)}, but a factor of all the experts needs three axes, "
                f"of which the first is {count}, or 1 if they share it"
            )
        experts = range(count)
    else:
        expert = int(ending["expert"])
        if expert >= count:
            raise AdapterError(f"it adapts {quoted(key.path)}, but the model has only {count} experts")
        experts = range(expert, expert + 1)
        tensor = tensor[None]
    yield Stacked(name, block, ending["projection"], experts, tensor, key.role, key.path, key.parameter)


def _match_each_expert(found: list[Stacked]) -> list[Matched]:
    matched = []
    spellings: dict[tuple[str, Role, str], str] = {}
    for stacked in found:
        for module, tensor in stacked.by_module():
            first_spelling = spellings.setdefault((module.name, stacked.role, stacked.parameter), stacked.name)
            if first_spelling != stacked.name:
                raise AdapterError(
                    f"the tensors {quoted(first_spelling)} and {quoted(stacked.name)} both stand for {module.name}"
                )
            key = Key(module.name, stacked.role, stacked.parameter, stacked.path, transposed=False)
            matched.append(Matched(key, module, tensor))
    return matched


def _saved_whole(name: str) -> UnsupportedAdapterError:
    return UnsupportedAdapterError(f"{quoted(name)} replaces the weights of routed experts, which take only LoRA")
