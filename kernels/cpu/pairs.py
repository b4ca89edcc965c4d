"""The layout of a bfloat16 model's matrices, for processors that multiply two 16-bit terms in one instruction.

It is that of panels.py, with a pair of neighbouring columns in place of each column. The panels are dealt out in turn
to a few streams, because a core reads several runs of memory faster than one. So the data are
[STREAMS, panels of a stream, pairs, PANEL, 2].

Where only integers are multiplied so, each chunk of a row is rounded to 16-bit multiples of a step. Inputs are rounded
likewise. The step keeps a chunk's length within LONGEST_CHUNK, so no dot product of two chunks overflows 32 bits. That
moves a weight by about 1e-4 of its chunk's root mean square, which is a tenth of what rounding it to bfloat16 did.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.cpu.calls import constants
from lorakeet.kernels.cpu.panels import PANEL, Allocator
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.sizes import ceil_div, round_up

CHUNK: int = constants.CHUNK
STREAMS: int = constants.PAIR_STREAMS
LONGEST_CHUNK: int = constants.LONGEST_CHUNK
ROWS_DEALT = STREAMS * PANEL  # in one turn
VALUES_AT_ONCE = 1 << 19

# What the builds that have such a product multiply.
DTYPE_OF_BUILD = {
    "avx2": torch.int16,
    "avx_vnni": torch.int16,
    "avx512": torch.int16,
    "avx512_vnni": torch.int16,
    "avx512_bf16": torch.bfloat16,
}


@dataclass(frozen=True, kw_only=True)
class PairWeight(Weight):
    steps: Tensor | None  # [panels, chunks, PANEL], for integers


def pack_pairs(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, allocate: Allocator) -> PairWeight:
    """It works on a few rows at a time, so no other copy of the whole is made."""
    outputs, inputs = matrix.shape
    turns = ceil_div(outputs, ROWS_DEALT)
    pairs = ceil_div(inputs, 2)
    data = allocate((STREAMS, turns, pairs, PANEL, 2), dtype)
    words = data.view(torch.int32)[..., 0]
    steps = None
    if dtype is torch.int16:
        steps = allocate((turns * STREAMS, ceil_div(inputs, CHUNK), PANEL), torch.float32)

    turns_at_once = ceil_div(VALUES_AT_ONCE, ROWS_DEALT * inputs)
    for first in range(0, turns, turns_at_once):
        end = min(turns, first + turns_at_once)
        rows = matrix[first * ROWS_DEALT : end * ROWS_DEALT].to(torch.bfloat16)
        values = functional.pad(rows, (0, round_up(inputs, CHUNK) - inputs, 0, -len(rows) % ROWS_DEALT)).contiguous()
        if steps is not None:
            values, own_steps = _round_to_integers(values)
            steps[first * STREAMS : end * STREAMS] = own_steps.unflatten(0, (-1, PANEL)).transpose(1, 2)
        own_words = values.view(torch.int32)[:, :pairs].unflatten(0, (-1, STREAMS, PANEL))
        words[:, first:end] = own_words.permute(1, 0, 3, 2)
    return PairWeight(data=data, bias=bias, outputs=outputs, inputs=inputs, steps=steps)


def read_rows(weight: PairWeight, ids: Tensor) -> Tensor:
    """Returns the chosen rows of bfloat16 pairs, as float32."""
    if weight.steps is not None:
        raise TypeError("pairs of integers are not the stored rows; a table is packed by pack_table")
    panels = ids // PANEL
    places = ids % PANEL
    pairs = weight.data[panels % STREAMS, panels // STREAMS, :, places]
    return pairs.flatten(1)[:, : weight.inputs].float()


def _round_to_integers(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int16 multiples of each chunk's step, and the [rows, chunks] steps. The rows are whole chunks."""
    chunks = rows.float().unflatten(1, (-1, CHUNK))
    to_fit = chunks.abs().amax(2) / torch.iinfo(torch.int16).max
    to_be_short = torch.linalg.vector_norm(chunks, dim=2) / LONGEST_CHUNK
    steps = torch.maximum(to_fit, to_be_short).clamp_(min=torch.finfo(torch.float32).tiny)
    integers = chunks.div_(steps[:, :, None]).round_().to(torch.int16)
    return integers.flatten(1), steps
