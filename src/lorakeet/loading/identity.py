"""What an executor's model must have in common with the scheduler's."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields

from torch import Tensor

from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec

SAMPLED_VALUES = 4096


def identify(spec: ModelSpec, dtype: str) -> dict[str, str]:
    """Its shape, and a hash of the start of each tensor in its first and last layers."""
    checkpoint, sample = Checkpoint(spec), hashlib.sha256()
    for name in spec.modules:
        if name.startswith(("model.layers.0.", f"model.layers.{spec.layers - 1}.")):
            matrix = checkpoint.matrix(f"{name}.weight")
            values = matrix if isinstance(matrix, Tensor) else matrix.values
            sample.update(values.flatten()[:SAMPLED_VALUES].float().contiguous().numpy().data)
    shape = {field.name: repr(getattr(spec, field.name)) for field in fields(spec) if field.repr}
    return shape | {"dtype": dtype, "weights": sample.hexdigest()[:16]}


def differences(executor: Mapping[str, str], scheduler: Mapping[str, str]) -> list[str]:
    names = [name for name in scheduler if executor.get(name) != scheduler[name]]
    return [f"{name} is {executor.get(name, '')[:80]}, and the scheduler's is {scheduler[name][:80]}" for name in names]
