"""Before version 0.18, PEFT passed over the scale of an embedding module that multiplies its own output.

The executor scales the adapted table as a whole, so what such an adapter left unscaled is divided by that scale here.
"""

from collections.abc import Mapping, Sequence

from lorakeet.lora.keys import Role
from lorakeet.lora.overrides import Overrides
from lorakeet.lora.tensors import Matched
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.architecture import Architecture


def undo_embedding_scale(
    loras: Mapping[str, LoRALayerWeights], overrides: Overrides, matched: Sequence[Matched], architecture: Architecture
) -> list[str]:
    """Changes `loras` and `overrides` to what was trained, and returns a warning for each table that this affects."""
    if not architecture.embedding_scales_itself:
        return []
    with_trained_rows = {item.unit.name for item in matched if item.key.role is Role.TOKEN_ROWS}
    warnings = []
    for table, scale in _scales(architecture).items():
        if table in with_trained_rows:  # PEFT looked every token up in a bare copy of the table.
            overrides.table_factors[table] = 1 / scale
            warnings.append(_warning(f"every row of {table}"))
        elif table in loras:
            loras[table].scaling /= scale
            loras[table].norm_factor = scale
            warnings.append(_warning(f"its update of {table}"))
    return warnings


def _scales(architecture: Architecture) -> dict[str, float]:
    scales = {architecture.embedding.name: architecture.embedding_scale}
    per_layer = architecture.per_layer_inputs
    if per_layer:
        scales[per_layer.embedding.name] = per_layer.embedding_scale
    return scales


def _warning(unscaled: str) -> str:
    return (
        f"adapter_config.json has no peft_version, so {unscaled} is served without the embedding's scale, "
        "as PEFT before 0.18 trained it; if a later version did, add that field"
    )
