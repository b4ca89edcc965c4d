"""The layout of the native kernels' weights.

A panel is PANEL rows of a matrix, transposed, so that the weights which one input multiplies lie side by side.
A packed matrix is [panels, inputs, PANEL]. Its last panel is padded with zeros.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.cpu.calls import constants
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.quantized import Regular, join_nibbles, pick_nibbles
from lorakeet.kernels.sizes import ceil_div, round_up

PANEL: int = constants.PANEL
HALF_PANEL = PANEL // 2
NIBBLES_AT_ONCE = 1 << 22

# Returns zeroed memory of a shape and a dtype.
Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


def to_panels(matrix: Tensor, dtype: torch.dtype, allocate: Allocator, width: int = PANEL) -> Tensor:
    """Returns [panels, inputs, width]. It makes no other copy of the matrix on the way."""
    rows, inputs = matrix.shape
    panels = allocate((ceil_div(rows, width), inputs, width), dtype)
    whole_panels, last_rows = divmod(rows, width)
    whole_rows = rows - last_rows
    panels[:whole_panels] = matrix[:whole_rows].unflatten(0, (whole_panels, width)).transpose(1, 2)
    if last_rows:
        panels[whole_panels, :, :last_rows] = matrix[whole_rows:].T
    return panels


def pack_floats(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, allocate: Allocator) -> Weight:
    outputs, inputs = matrix.shape
    return Weight(data=to_panels(matrix, dtype, allocate), bias=bias, outputs=outputs, inputs=inputs)


def pack_quantized(regular: Regular, inputs: int, bias: Tensor | None, allocate: Allocator) -> Weight:
    values = regular.matrix.values
    scaling = regular.scaling()
    data = _to_nibble_panels(values, allocate) if scaling.code.is_nibble else to_panels(values, torch.int8, allocate)
    scaling = replace(scaling, scales=to_panels(scaling.scales, torch.float32, allocate))
    if scaling.offsets is not None:
        scaling = replace(scaling, offsets=to_panels(scaling.offsets, torch.float32, allocate))
    return Weight(data=data, bias=bias, outputs=len(values), inputs=inputs, scaling=scaling)


def read_rows(weight: Weight, ids: Tensor) -> Tensor:
    """Returns the chosen rows of a packed matrix, as float32."""
    panels = ids // PANEL
    places = ids % PANEL
    scaling = weight.scaling
    if scaling is None:
        return weight.data[panels, :, places].float()
    if scaling.code.is_nibble:
        joined = weight.data[panels, :, places % HALF_PANEL]
        values = pick_nibbles(joined, high=places[:, None] >= HALF_PANEL)
    else:
        values = weight.data[panels, :, places]
    offsets = None if scaling.offsets is None else scaling.offsets[panels, :, places]
    return scaling.apply(values, scaling.scales[panels, :, places], offsets)


def _to_nibble_panels(values: Tensor, allocate: Allocator) -> Tensor:
    """Returns [panels, inputs, HALF_PANEL], with the first half of each panel's rows in the low nibbles.

    It works on a few panels at a time, so no other copy of the whole is made.
    """
    rows, inputs = values.shape
    panels = allocate((ceil_div(rows, PANEL), inputs, HALF_PANEL), torch.int8)
    panels_at_once = ceil_div(NIBBLES_AT_ONCE, PANEL * inputs)
    for source, target in zip(values.split(panels_at_once * PANEL), panels.split(panels_at_once), strict=True):
        padded = functional.pad(source, (0, 0, 0, round_up(len(source), PANEL) - len(source)))
        low, high = padded.unflatten(0, (-1, 2, HALF_PANEL)).unbind(1)
        target.copy_(join_nibbles(low, high).transpose(1, 2))
    return panels
