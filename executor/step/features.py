"""The image features, in the pages that the scheduler chose."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.vision import TilePixels
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import PAGE_TOKENS, upload
from lorakeet.link.plan import Encoding, Placement
from lorakeet.link.shared_memory import Memory


class Features:
    def __init__(self, model: Model, kernels: Kernels, pages: int) -> None:
        assert model.encoder
        self._encoder = model.encoder
        self._parallel = model.parallel
        self._device = kernels.device
        shape = (pages * PAGE_TOKENS, model.architecture.hidden_size)
        self._table = kernels.allocate(shape, kernels.activation_dtype)

    def encode(self, encodings: Sequence[Encoding], adapters: AdapterPool, memory: Memory) -> None:
        """Each rank of the stage encodes some of the tiles, and a sum gives all of them to every rank."""
        places = [place for encoding in encodings for place in _places(encoding.pages, 0, encoding.count)]
        features = self._table.new_zeros(len(places), self._table.shape[1])
        share = self._parallel.shard.share_of(len(encodings))
        tiles = [self._read_tile(encoding, memory) for encoding in encodings[share]]
        if tiles:
            encoded = self._encoder(tiles, adapters)
            first = sum(encoding.count for encoding in encodings[: share.start])
            features[first : first + len(encoded)] = encoded
        self._table[upload(places, np.int64, self._device)] = self._parallel.all_reduce(features)

    def read(self, placement: Placement) -> Tensor:
        places = _places(placement.pages, placement.offset, placement.count)
        return self._table[upload(places, np.int64, self._device)]

    def _read_tile(self, encoding: Encoding, memory: Memory) -> TilePixels:
        pixels = memory.read(encoding.pixels, pinned=self._device.type == "cuda")
        return TilePixels(encoding.slot, pixels.to(self._device, non_blocking=True))


def _places(pages: Sequence[int], offset: int, count: int) -> list[int]:
    """The table's rows for `count` of a tile's features, from its `offset` on."""
    return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(offset, offset + count)]
