"""This executor's share of the model. Today that is all of it, and layers already go through it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Parallel:
    layers: range
    rank: int = 0
    size: int = 1

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sums what each rank's share of a row-parallel layer gave."""
        if self.size > 1:
            torch.distributed.all_reduce(partial)
        return partial
