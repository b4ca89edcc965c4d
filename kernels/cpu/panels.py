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
from lorakeet.kernels.quantized import Quantized, join_nibbles, pick_nibbles
from lorakeet.kernels.sizes import ceil_div, round_up

PANEL: int = constants.PANEL
HALF_PANEL = PANEL // 2

# Returns zeroed memory of a shape and a dtype.
Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


def to_panels(matrix: Tensor, dtype: torch.dtype, allocate: Allocator, panel_rows: int = PANEL) -> Tensor:
    """Returns [panels, inputs, panel_rows]. It makes no other copy of the matrix on the way."""
    rows, inputs = matrix.shape
    panels = allocate((ceil_div(rows, panel_rows), inputs, panel_rows), dtype)
    whole_panels, last_rows = divmod(rows, panel_rows)
    whole_rows = rows - last_rows
    panels[:whole_panels] = matrix[:whole_rows].unflatten(0, (whole_panels, panel_rows)).transpose(1, 2)
    if last_rows:
        panels[whole_panels, :, :last_rows] = matrix[whole_rows:].T
    return panels


def pack_floats(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, allocate: Allocator) -> Weight:
    outputs, inputs = matrix.shape
    return Weight(data=to_panels(matrix, dtype, allocate), bias=bias, outputs=outputs, inputs=inputs)


def pack_quantized(matrix: Quantized, bias: Tensor | None, allocate: Allocator) -> Weight:
    values, scaling = matrix.regular()
    if scaling.code.is_nibble:
        data = to_panels(_join_half_panels(values), torch.int8, allocate, panel_rows=HALF_PANEL)
    else:
        data = to_panels(values, torch.int8, allocate)
    scaling = replace(scaling, scales=to_panels(scaling.scales, torch.float32, allocate))
    if scaling.zeros is not None:
        scaling = replace(scaling, zeros=to_panels(scaling.zeros, torch.float32, allocate))
    return Weight(data=data, bias=bias, outputs=len(matrix), inputs=len(matrix.groups), scaling=scaling)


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
    zeros = None if scaling.zeros is None else scaling.zeros[panels, :, places]
    return scaling.apply(values, scaling.scales[panels, :, places], zeros)


def _join_half_panels(values: Tensor) -> Tensor:
    """Puts the first half of each panel's rows in the low nibbles, and the second half in the high nibbles."""
    padding = round_up(len(values), PANEL) - len(values)
    padded = functional.pad(values, (0, 0, 0, padding))
    low, high = padded.unflatten(0, (-1, 2, HALF_PANEL)).unbind(1)
    return join_nibbles(low, high).flatten(0, 1)
