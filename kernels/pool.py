"""The adapter pool as kernels see it: paged weights, and a directory that says where each update is.

An adapter is one flat array, cut into pages. Every vector in it starts on a line of 64 values and is
padded to whole lines with zeros, so a line never crosses a page and no rank is padded.

A module is one weight of the model, such as one layer's q_proj. For a token of an adapter, a linear module gives

    y = (1 + gain) * (x (W + dense)^T + b + scale * x A^T B^T) + shift

while a norm or a convolution has the weight (w + dense), and adds shift. Every adapter form is written in these terms.

Each expert of a stack is such a linear module, without a dense difference. Their entries are not in the directory,
which every slot pays for, but in a table inside the adapter, as the bytes of int32 [own experts, len(Field)].
Entries may point to the same vectors.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from lorakeet.kernels.sizes import ceil_div

LINE = 64


class Field(IntEnum):
    """The columns of the directory. An address counts lines from the adapter's start, and 0 means absent."""

    RANK = 0
    SCALE = 1  # the bits of a float32
    A = 2  # address of [rank, in]
    B = 3  # address of [rank, out], which is PEFT's B transposed
    DENSE = 4  # address of [out, in], of a norm's [width], or of a convolution's [conv width, channels]
    GAIN = 5  # address of [out]
    SHIFT = 6  # address of [out]
    EXPERTS = 7  # for a stack, the address of its table. Its RANK is the largest there.
    ROWS = 7  # the same column, for the embedding and the head: [changed rows, hidden], which kernels do not read


def lines(width: int) -> int:
    """Returns the number of lines that a vector of `width` values takes."""
    return ceil_div(width, LINE)


def entries_in_line(dtype: torch.dtype) -> int:
    """Returns how many of a stack's entries one line holds."""
    return LINE * dtype.itemsize // (len(Field) * torch.int32.itemsize)


@dataclass(frozen=True, eq=False)
class PagedPool:
    """The weights of the resident adapters. Each adapter has a slot. Slot 0 is the base model's, and stays empty."""

    storage: Tensor  # [pages, lines in a page, LINE]
    page_table: Tensor  # [slots, pages] int32
    directory: Tensor  # [slots, modules, len(Field)] int32

    @classmethod
    def empty(cls) -> "PagedPool":
        """Returns a pool on the CPU that has only slot 0 and module 0."""
        return cls(
            storage=torch.zeros(1, 1, LINE),
            page_table=torch.zeros(1, 1, dtype=torch.int32),
            directory=torch.zeros(1, 1, len(Field), dtype=torch.int32),
        )

    @property
    def modules(self) -> int:
        return self.directory.shape[1]

    @property
    def slot_pages(self) -> int:
        """The most pages that one adapter may have."""
        return self.page_table.shape[1]

    @property
    def page_lines(self) -> int:
        """The number of lines in a page, which is a power of two."""
        return self.storage.shape[1]

    @property
    def page_shift(self) -> int:
        """The base-2 logarithm of `page_lines`."""
        return self.page_lines.bit_length() - 1

    def read(self, slot: int, address: int, vectors: int, width: int) -> Tensor:
        """Copies out [vectors, width] as float32."""
        addresses = torch.arange(address, address + vectors * lines(width), device=self.storage.device)
        pages, offsets = self._locate(slot, addresses)
        padded = self.storage[pages, offsets].view(vectors, -1)
        return padded[:, :width].float()

    def expert_entry(self, slot: int, module: int, expert: int) -> Tensor:
        """Returns what an adapter does to one expert of a stack, as a row of the directory."""
        stack_entry = self.directory[slot, module]
        if not stack_entry[Field.EXPERTS]:
            return torch.zeros_like(stack_entry)
        line, place = divmod(expert, entries_in_line(self.storage.dtype))
        page, offset = self._locate(slot, stack_entry[Field.EXPERTS] + line)
        return self.storage[page, offset].view(torch.int32).view(-1, len(Field))[place]

    def read_rows(self, slot: int, address: int, rows: Tensor, width: int) -> Tensor:
        """Copies out the chosen vectors of a matrix, as float32 [len(rows), width]."""
        starts = address + rows[:, None] * lines(width)
        pages, offsets = self._locate(slot, starts + torch.arange(lines(width), device=rows.device))
        padded = self.storage[pages, offsets].flatten(1)
        return padded[:, :width].float()

    def read_columns(self, slot: int, address: int, vectors: int, width: int, columns: Tensor) -> Tensor:
        """Copies out the chosen values of every vector, as float32 [len(columns), vectors]."""
        starts = address + torch.arange(vectors, device=columns.device) * lines(width)
        pages, offsets = self._locate(slot, starts + columns[:, None] // LINE)
        return self.storage[pages, offsets, columns[:, None] % LINE].float()

    def _locate(self, slot: int, addresses: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the page of each address, and its line within that page."""
        pages = self.page_table[slot][addresses // self.page_lines]
        return pages, addresses % self.page_lines
