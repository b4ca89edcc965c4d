"""The adapter pool as kernels see it: paged weights, and a directory that says where each update is.

An adapter is one flat array, cut into pages. Every vector in it starts on a line of 64 values and is
padded to whole lines with zeros, so a line never crosses a page and no rank is padded.

A part is one module of the model, such as one layer's q_proj. For a token of an adapter, a linear part gives

    y = (1 + gain) * (x (W + dense)^T + b + scale * x A^T B^T) + shift

while a norm or a convolution has the weight (w + dense), and adds shift. Every adapter form is written in these terms.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

LINE = 64


class Field(IntEnum):
    """The columns of the directory. An address counts lines from the adapter's start, and 0 means absent."""

    RANK = 0
    SCALE = 1  # the bits of a float32
    A = 2  # address of [rank, in]
    B = 3  # address of [rank, out], which is PEFT's B transposed
    DENSE = 4  # address of [out, in], of a norm's [width], or of a convolution's [taps, width]
    GAIN = 5  # address of [out]
    SHIFT = 6  # address of [out]
    ROWS = 7  # address of [changed rows, hidden], for the embedding and the head; kernels do not read it


def lines(width: int) -> int:
    return -(-width // LINE)


@dataclass(frozen=True)
class PagedPool:
    storage: Tensor  # [pages, lines in a page, LINE]
    page_table: Tensor  # [slots, pages] int32. Slot 0 is the base model and stays empty.
    directory: Tensor  # [slots, parts, len(Field)] int32

    @property
    def page_lines(self) -> int:
        """A power of two."""
        return self.storage.shape[1]

    def read(self, slot: int, address: int, vectors: int, width: int) -> Tensor:
        """Copies out [vectors, width] as float32."""
        wanted = torch.arange(address, address + vectors * lines(width), device=self.storage.device)
        return self.storage[self._locate(slot, wanted)].view(vectors, -1)[:, :width].float()

    def read_rows(self, slot: int, address: int, rows: Tensor, width: int) -> Tensor:
        """Copies out the chosen vectors of a matrix, as float32 [len(rows), width]."""
        wanted = address + rows[:, None] * lines(width) + torch.arange(lines(width), device=rows.device)
        return self.storage[self._locate(slot, wanted)].flatten(1)[:, :width].float()

    def read_columns(self, slot: int, address: int, vectors: int, width: int, columns: Tensor) -> Tensor:
        """Copies out the chosen values of every vector, as float32 [len(columns), vectors]."""
        starts = address + torch.arange(vectors, device=columns.device) * lines(width)
        pages, offsets = self._locate(slot, starts + columns[:, None] // LINE)
        return self.storage[pages, offsets, columns[:, None] % LINE].float()

    def _locate(self, slot: int, wanted: Tensor) -> tuple[Tensor, Tensor]:
        return self.page_table[slot][wanted // self.page_lines], wanted % self.page_lines
