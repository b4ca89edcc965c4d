"""Gives an adapter's vectors their addresses, and writes them into one flat array of lines."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lorakeet.common.errors import AdapterError
from lorakeet.kernels.pool import LINE, Field, entries_in_line, lines
from lorakeet.kernels.sizes import ceil_div
from lorakeet.models.modules import Module

FIRST_ADDRESS = 1  # Address 0 means that a term is absent.

Entries = npt.NDArray[np.int32]  # [..., len(Field)]


class Placed(NamedTuple):
    module: Module
    field: Field
    address: int
    vectors: Tensor


class Placement:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._end = FIRST_ADDRESS
        self._placed: list[Placed] = []
        self._tables: dict[int, Entries] = {}  # by address
        self._by_first_vector: dict[tuple[torch.Size, bytes], Placed] = {}

    def place(self, module: Module, field: Field, vectors: Tensor) -> int:
        count, width = vectors.shape
        address = self._take(count * lines(width))
        self._placed.append(Placed(module, field, address, vectors))
        return address

    def place_once(self, module: Module, field: Field, vectors: Tensor) -> int:
        """As `place`, unless the same values have an address already. A file may repeat a factor for every expert."""
        key = vectors.shape, vectors[0].float().numpy().tobytes()
        earlier = self._by_first_vector.get(key)
        if earlier and (earlier.vectors.is_set_to(vectors) or earlier.vectors.equal(vectors)):
            return earlier.address
        address = self.place(module, field, vectors)
        self._by_first_vector[key] = self._placed[-1]
        return address

    def place_table(self, entries: Entries) -> int:
        address = self._take(ceil_div(len(entries), entries_in_line(self._dtype)))
        self._tables[address] = entries
        return address

    def write(self) -> Tensor:
        """Returns [lines, LINE]."""
        weights = torch.zeros(self._end, LINE, dtype=self._dtype)
        for _, _, address, vectors in self._placed:
            padded_width = lines(vectors.shape[1]) * LINE
            weights.as_strided(vectors.shape, (padded_width, 1), address * LINE).copy_(vectors)
        if not all(extreme.isfinite() for extreme in weights.aminmax()):  # One quick pass nearly always settles it.
            for item in self._placed:
                _check_finite(item, self._dtype)

        # The tables come after that check, since their bits are no numbers of this type.
        for address, entries in self._tables.items():
            words = weights[address:].view(torch.int32).view(-1)
            words[: entries.size] = torch.from_numpy(entries).flatten()
        return weights

    def _take(self, line_count: int) -> int:
        address = self._end
        self._end += line_count
        return address


def _check_finite(item: Placed, dtype: torch.dtype) -> None:
    vectors = item.vectors
    if item.field is Field.SHIFT:  # Minus infinity there takes a token out of the vocabulary.
        vectors = vectors[vectors != -math.inf]
    if not vectors.to(dtype).isfinite().all():
        raise AdapterError(
            f"the weights of {item.module.name} hold NaN or infinity as {dtype}; is --dtype wide enough?"
        )
