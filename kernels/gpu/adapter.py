"""Reads one adapter through its page table. pool.py describes its lines and addresses."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.constants import LINE


@triton.jit
def load_vectors(
    storage: tl.tensor,
    pages: tl.tensor,  # the adapter's row of the pool's page table
    address: tl.tensor,
    vectors: tl.tensor,
    wanted: tl.tensor,  # for each of `vectors`; the others read as zeros
    first_line: tl.tensor,
    vector_lines: tl.tensor,
    LINES: tl.constexpr,
    page_shift: tl.tensor,
) -> tl.tensor:
    """Returns [len(vectors), LINES * LINE]: some lines of the chosen vectors of the matrix at `address`."""
    lines = first_line + tl.arange(0, LINES)
    addresses = address + vectors[:, None] * vector_lines + lines[None, :]
    mask = wanted[:, None] & (lines[None, :] < vector_lines)
    page = tl.load(pages + (addresses >> page_shift), mask, other=0).to(tl.int64)
    line_in_page = addresses & ((1 << page_shift) - 1)
    starts = ((page << page_shift) + line_in_page) * LINE

    # If the values were reshaped instead, Triton would leave a product's operand unswizzled in shared memory.
    offsets = starts[:, :, None] + tl.arange(0, LINE)[None, None, :]
    offsets = tl.reshape(offsets, (vectors.shape[0], LINES * LINE))
    offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, LINE)), (1, LINE))
    in_vector = tl.arange(0, LINES * LINE) < (vector_lines - first_line) * LINE
    return tl.load(storage + offsets, wanted[:, None] & in_vector[None, :], other=0.0)


@triton.jit
def load_vector(
    storage: tl.tensor,
    pages: tl.tensor,
    address: tl.tensor,
    first_line: tl.tensor,
    vector_lines: tl.tensor,
    LINES: tl.constexpr,
    page_shift: tl.tensor,
) -> tl.tensor:
    """Returns float32 [1, LINES * LINE]: some lines of the vector at `address`, or zeros if the address is 0."""
    vector_zero = tl.arange(0, 1)
    present = vector_zero + address > 0  # The sum has the shape [1], which load_vectors needs.
    values = load_vectors(storage, pages, address, vector_zero, present, first_line, vector_lines, LINES, page_shift)
    return values.to(tl.float32)


@triton.jit
def load_value(
    storage: tl.tensor, pages: tl.tensor, address: tl.tensor, index: tl.tensor, page_shift: tl.tensor
) -> tl.tensor:
    """Returns one value of the vector at `address` as float32, or zero if the address is 0."""
    present = address > 0
    line = address + index // LINE
    page = tl.load(pages + (line >> page_shift), present, other=0).to(tl.int64)
    line_in_page = line & ((1 << page_shift) - 1)
    start = ((page << page_shift) + line_in_page) * LINE
    return tl.load(storage + start + index % LINE, present, other=0.0).to(tl.float32)
