"""How the programs of a launch share out a step's spans.

A replayed step has room for far more spans than it usually holds, and a program that finds nothing to do still takes
its turn on a multiprocessor. So the grid's last axis has only a few lanes, and lane i of n takes spans i, i + n, ...
"""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.constants import SPAN_COUNT, SPAN_FIELDS, SPAN_ROW

# They change with the step and the caches, so a kernel that reads spans lists them in `do_not_specialize`.
SPAN_ARGUMENTS = ("spans", "span_room", "row_table", "row_pages")


@triton.jit
def is_span(spans: tl.tensor, index: tl.tensor, span_room: tl.tensor) -> tl.tensor:
    """Padding has no tokens, and comes last."""
    return tl.load(spans + index * SPAN_FIELDS + SPAN_COUNT, index < span_room, other=0) > 0


@triton.jit
def state_of_row(
    state: tl.tensor, state_stride: tl.tensor, span: tl.tensor, row_table: tl.tensor, row_pages: tl.tensor
) -> tl.tensor:
    """Returns the address of the state of a span's row."""
    index = tl.load(row_table + tl.load(span + SPAN_ROW) * row_pages)
    return state + index.to(tl.int64) * state_stride
