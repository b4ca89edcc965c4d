"""Kernels know one update for each module, so the updates of its row ranges are joined into one."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.lora.blend import Term, sum_updates
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.packing.terms import row_norms
from lorakeet.lora.row_ranges import row_ranges
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.modules import Module

RangeUpdate = tuple[LoRALayerWeights, slice]


def whole_update(module: Module, model: LoRAModel, base: Checkpoint) -> LoRALayerWeights | None:
    whole = model.loras.get(module.name)
    ranges = [(model.loras[part.name], rows) for part, rows in row_ranges(module) if part.name in model.loras]
    if not ranges:
        return whole

    updates = [_over_all_rows(lora, rows, module.outputs) for lora, rows in ranges]
    if whole:  # A blend may have both kinds.
        updates.append(whole)
    joined = sum_updates(module.name, [Term(lora, lora.scaling) for lora in updates])
    if any(lora.magnitude is not None for lora, _ in ranges):
        saved = model.overrides.weight(module)
        joined.magnitude = _magnitude(ranges, base.weight(module) if saved is None else saved)
    return joined


def _over_all_rows(lora: LoRALayerWeights, rows: slice, outputs: int) -> LoRALayerWeights:
    margins = (rows.start, outputs - rows.stop)
    padded = replace(lora, lora_b=functional.pad(lora.lora_b.float(), (0, 0, *margins)))
    if lora.bias is not None:
        padded.bias = functional.pad(lora.bias.float(), margins)
    return padded


def _magnitude(ranges: list[RangeUpdate], weight: Tensor) -> Tensor:
    """A row that has no update gets its own norm, which DoRA then leaves as it is."""
    magnitude = row_norms(weight.float())
    for lora, rows in ranges:
        if lora.magnitude is not None:
            magnitude[rows] = lora.magnitude.float()
    return magnitude
