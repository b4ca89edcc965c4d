"""What an executor's model must have in common with the scheduler's."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields

from torch import Tensor

from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.architecture import Architecture, by_name

SAMPLED_VALUES = 4096
QUOTED_CHARACTERS = 80
WHOLE_MODEL = (
    "vocab_size",
    "hidden_size",
    "tied",
    "generates",
    "max_positions",
    "final_norm",
    "embedding_scale",
    "per_layer_inputs",
    "logit_scale",
    "logit_softcap",
    "vision",
)


def identify(spec: ModelSpec, dtype: str) -> dict[str, str]:
    """Facts by name. They leave out where the model is, how it is stored and how it is prompted, which may differ."""
    architecture = spec.architecture
    facts = {name: repr(getattr(architecture, name)) for name in WHOLE_MODEL}
    facts["layers"] = str(len(architecture.layers))
    facts |= _layer_facts(architecture)
    facts["dtype"] = dtype
    facts["weights"] = _sample_weights(spec)
    return facts


def differences(executor: Mapping[str, str], scheduler: Mapping[str, str]) -> list[str]:
    found = []
    for name, expected in scheduler.items():
        actual = executor.get(name, "")
        if actual != expected:
            found.append(
                f"{name} is {actual[:QUOTED_CHARACTERS]}, and the scheduler's is {expected[:QUOTED_CHARACTERS]}"
            )
    return found


def _layer_facts(architecture: Architecture) -> dict[str, str]:
    """Each option of each part, such as "self_attn.window". Its value is given once if every layer has the same."""
    by_layer: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for index, layer in enumerate(architecture.layers):
        for residual in layer:
            by_layer[f"{residual.branch.name}.residual_scale"][index] = repr(residual.scale)
            for part in filter(None, (residual.norm, residual.branch, residual.post_norm)):
                for option in fields(part):
                    by_layer[f"{part.name}.{option.name}"][index] = repr(getattr(part, option.name))

    facts = {}
    for name, values in by_layer.items():
        if len(values) == len(architecture.layers) and len(set(values.values())) == 1:
            facts[name] = values[0]
        else:
            facts[name] = ", ".join(f"{value} in layer {index}" for index, value in values.items())
    return facts


def _sample_weights(spec: ModelSpec) -> str:
    """A hash of the start of each weight in the first and the last layer. One expert stands for its stack."""
    stack = spec.architecture.stack
    checkpoint = Checkpoint(spec)
    sample = hashlib.sha256()
    for module in by_name([*stack.units_of(0), *stack.units_of(len(stack.layers) - 1)]).values():
        matrix = checkpoint.matrix(module.stored_modules[0])
        values = matrix if isinstance(matrix, Tensor) else matrix.values
        sample.update(values.flatten()[:SAMPLED_VALUES].float().contiguous().numpy().data)
    return sample.hexdigest()[:16]
