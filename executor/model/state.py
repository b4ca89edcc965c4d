"""What a branch keeps from step to step: how it declares that, and how it finds it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorakeet.kernels.step import Step


@dataclass(frozen=True)
class PagedState:
    """What a branch keeps for each page of tokens."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None  # If set, a token reads only this many tokens, itself and those before it.


@dataclass(frozen=True)
class RecurrentState:
    """What a branch keeps for each row, however long the row is."""

    shape: tuple[int, ...]
    dtype: torch.dtype


State = PagedState | RecurrentState


@dataclass(frozen=True)
class Cache:
    """The memory of one state, for all rows. A recurrent state is a single page, in the table's only column."""

    pages: Tensor  # [pages, *the state's shape]. Each page is contiguous, but other states may lie between them.
    page_table: Tensor  # [rows, pages of a row] int32

    def seen_by(self, step: Step) -> Step:
        """Returns the step with which a kernel finds these pages."""
        return replace(step, page_table=self.page_table)


Caches = Mapping[str, Cache]  # by the name under which a branch declared the state
