"""The image features, in the pages that the scheduler chose."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lorakeet.executor.model.adapter_pool import AdapterPool
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.vision import Picture
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import PAGE_TOKENS, upload
from lorakeet.link.plan import Encoding, Placement
from lorakeet.link.shared_memory import Memory


class Features:
    def __init__(self, model: Model, kernels: Kernels, pages: int) -> None:
        assert model.encoder
        self._encoder, self._parallel, self._device = model.encoder, model.parallel, kernels.device
        self._rows = kernels.allocate((pages * PAGE_TOKENS, model.spec.hidden_size), kernels.activation_dtype)

    def encode(self, encodings: Sequence[Encoding], adapters: AdapterPool, memory: Memory) -> None:
        """A stage's ranks each have the whole tower, and share the tiles out."""
        share, pinned = self._parallel.shard.part_of(len(encodings)), self._device.type == "cuda"
        places = [place for encoding in encodings for place in _places(encoding.pages, 0, encoding.count)]
        features = self._rows.new_zeros(len(places), self._rows.shape[1])
        if mine := encodings[share]:
            pictures = [
                Picture(e.slot, memory.read(e.pixels, pinned).to(self._device, non_blocking=True)) for e in mine
            ]
            encoded, first = self._encoder(pictures, adapters), sum(e.count for e in encodings[: share.start])
            features[first : first + len(encoded)] = encoded
        self._rows[upload(places, np.int64, self._device)] = self._parallel.all_reduce(features)

    def read(self, placement: Placement) -> Tensor:
        places = _places(placement.pages, placement.offset, placement.count)
        return self._rows[upload(places, np.int64, self._device)]


def _places(pages: Sequence[int], offset: int, count: int) -> list[int]:
    return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(offset, offset + count)]
