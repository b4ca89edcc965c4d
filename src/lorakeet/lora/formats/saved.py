"""What every format is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.keys import Role, parse_key
from lorakeet.models.architecture import Architecture


@dataclass(frozen=True)
class SavedAdapter:
    tensors: Mapping[str, Tensor]
    config: AdapterConfig
    new_embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    head_settings: Mapping[str, Any] = field(default_factory=dict)  # a classifier's config.json


def deinterleave_heads(tensors: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Undoes the order of a format that rotates neighbouring rows of q and k together.

    A tensor that does not fit its module is left as it is, for the checks to refuse.
    """
    reordered = dict(tensors)
    for name, tensor in tensors.items():
        key = parse_key(name)
        module = architecture.modules.get(key.module)
        if module is None or module.rotary_head_dim is None:
            continue
        has_a_row_for_each_output = key.role is not Role.A and tensor.shape[:1] == (module.outputs,)
        if has_a_row_for_each_output:
            pairs = tensor.unflatten(0, (-1, module.rotary_head_dim // 2, 2))
            reordered[name] = pairs.transpose(1, 2).flatten(0, 2)
    return reordered
