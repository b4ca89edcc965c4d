"""Turns every way of storing experts into one: a gate, an up and a down matrix for each expert, under its number."""

import re
from dataclasses import replace

from torch import Tensor

from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.tensors import Index, Stored
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Module
from lorakeet.models.parts.experts import DOWN, EXPERTS, GATE, GATE_UP, UP

# A tensor of all a layer's experts: their path, a projection, and an ending.
STACKED = re.compile(rf"(.*\.{EXPERTS})\.({GATE_UP}|{GATE}|{UP}|{DOWN})(.*)")
# What each ending is called after the name of one expert's module.
TENSOR_NAMES = {
    "": "weight",
    ".weight": "weight",
    "_bias": "bias",
    ".bias": "bias",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
    "_blocks": "weight_blocks",
    "_scales": "weight_scales",
}
TRANSPOSED_ENDINGS = ("", "_scale", "_scale_inv")  # in a family that stores its experts transposed


def unstack(index: Index, architecture: Architecture) -> None:
    """Replaces each tensor of all a layer's experts by one for each. An unknown one stays, for the checks to refuse."""
    for name in list(index):
        match = STACKED.fullmatch(name)
        if not match or match[1] not in architecture.mixtures or match[3] not in TENSOR_NAMES:
            continue
        path, projection, ending = match.groups()
        part, _ = architecture.mixtures[path]
        stack = index.pop(name)
        if stack.shape[:1] != (part.count,):
            raise ValueError(f"{name} has the shape {list(stack.shape)}, but the config has {part.count} experts")
        transposed = part.stored_transposed and ending in TRANSPOSED_ENDINGS and len(stack.shape) == 3
        for expert in range(part.count):
            _add(index, f"{path}.{expert}.{projection}.{TENSOR_NAMES[ending]}", _one_expert(stack, expert, transposed))


def gate_ups(architecture: Architecture) -> list[Module]:
    """The modules that a checkpoint may have in place of each expert's gate and up."""
    stacks = [part.stack(scope, GATE_UP) for part, scope in architecture.mixtures.values()]
    return [module for stack in stacks for module in stack.stored_modules]


def part_gates_from_ups(index: Index, architecture: Architecture) -> None:
    """A quantized matrix must have been joined with its scales before."""
    for part, scope in architecture.mixtures.values():
        for module in part.stack(scope, GATE_UP).stored_modules:
            expert = module.name.removesuffix(GATE_UP)
            for parameter, shape in (("weight", module.weight_shape), ("bias", (module.outputs,))):
                name = f"{module.name}.{parameter}"
                whole = index.pop(name, None)
                if whole is None:
                    continue
                if whole.shape != shape:
                    raise ValueError(f"{name} has the shape {list(whole.shape)}, but the config needs {list(shape)}")
                for projection, rows in part.gate_and_up_rows.items():
                    _add(index, f"{expert}{projection}.{parameter}", _half(whole, rows))


def _add(index: Index, name: str, stored: Stored) -> None:
    if name in index:
        raise ValueError(f"it has two tensors for {name}")
    index[name] = stored


def _one_expert(stack: Stored, expert: int, transposed: bool) -> Stored:
    def read() -> Tensor:
        tensor = stack.tensor()[expert]  # The file is mapped, so only this expert's pages are read.
        return tensor.T if transposed else tensor

    shape = stack.shape[1:]
    return replace(stack, shape=shape[::-1] if transposed else shape, read=read)


def _half(whole: Stored, rows: slice) -> Stored:
    def read() -> Tensor | Quantized:
        value = whole.read()
        return value[rows] if isinstance(value, Tensor) else value[rows, :]

    return replace(whole, shape=(whole.shape[0] // 2, *whole.shape[1:]), read=read)
