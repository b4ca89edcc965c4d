"""One module's change, as the terms of the adapter formula in kernels/pool.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet.common.errors import UnsupportedAdapterError
from lorakeet.kernels.pool import Field
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.lora.overrides import Overrides
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.modules import Kind, Module


@dataclass
class Terms:
    """The terms of the whole module, before any rank takes its share."""

    module: Module
    lora: LoRALayerWeights | None
    vectors: dict[Field, Tensor] = field(default_factory=dict)  # each [count, width]
    row_ids: Tensor | None = None  # the token id of each vector at Field.ROWS, ascending
    experts: dict[int, "Terms"] = field(default_factory=dict)  # of a stack, for those of its experts that change


def stack_terms(stack: Module, loras: Mapping[str, LoRALayerWeights], overrides: Overrides, base: Checkpoint) -> Terms:
    every = [layer_terms(expert, loras.get(expert.name), overrides, base) for expert in stack.stored_modules]
    return Terms(stack, None, experts={index: terms for index, terms in enumerate(every) if terms.vectors})


def layer_terms(module: Module, lora: LoRALayerWeights | None, overrides: Overrides, base: Checkpoint) -> Terms:
    """Replacements are stored as differences from the base, so that a copy of the base costs nothing."""
    terms = Terms(module, lora)
    if lora:
        terms.vectors[Field.A] = lora.lora_a
        terms.vectors[Field.B] = lora.lora_b.T

    weight = overrides.weight(module)
    if weight is not None and not module.adaptable:
        _check_is_copy(module, weight, base.weight(module))
    elif weight is not None:
        dense = difference(weight, base.weight(module))
        if dense.any():
            terms.vectors[Field.DENSE] = _as_vectors(dense, module)

    shifts = []
    bias = overrides.bias(module)
    if bias is not None:
        shifts.append(difference(bias, base.bias(module)))
    if lora and lora.bias is not None:
        shifts.append(lora.bias.float() * lora.scaling)
    if lora and lora.magnitude is not None:
        gain = dora_gain(lora, base.weight(module) if weight is None else weight)
        terms.vectors[Field.GAIN] = gain[None]
        if module.has_bias:  # Kernels scale the base's bias along with the rest, and DoRA does not.
            shifts.append(-gain * base.bias(module).float())
    if shifts:
        shift = torch.stack(shifts).sum(0, keepdim=True)
        if shift.any():
            terms.vectors[Field.SHIFT] = shift
    return terms


def dora_gain(lora: LoRALayerWeights, weight: Tensor) -> Tensor:
    """DoRA's factor for each output, minus 1, which keeps its precision in 16 bits."""
    assert lora.magnitude is not None
    merged = torch.addmm(weight.float(), lora.lora_b.float(), lora.lora_a.float(), alpha=lora.scaling)
    return lora.magnitude.float() / row_norms(merged) - 1


def row_norms(matrix: Tensor) -> Tensor:
    return matrix.square().sum(1).sqrt()


def difference(new: Tensor, old: Tensor) -> Tensor:
    return new.float() - old.float()


def _check_is_copy(module: Module, saved: Tensor, original: Tensor) -> None:
    """A trainer may have held the model in a narrower type than the checkpoint's."""
    if difference(saved, original.to(saved.dtype)).any():
        raise UnsupportedAdapterError(f"it changes {module.weight_name}, of which only the base model's is served")


def _as_vectors(weight: Tensor, module: Module) -> Tensor:
    if module.kind is Kind.CONVOLUTION:
        return weight[:, 0].T  # One vector of channels for each token of its width.
    if module.kind in (Kind.NORM, Kind.VECTOR):
        return weight[None]
    return weight
