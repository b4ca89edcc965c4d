"""The image features, in the pages that the scheduler chose."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lorakeet.executor.adapter_pool import AdapterPool
from lorakeet.executor.models.vision import ImageEncoder, Picture
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import PAGE_TOKENS, upload
from lorakeet.plan import Encoding, Placement
from lorakeet.shared_memory import SharedMemoryReader


class Features:
    def __init__(self, encoder: ImageEncoder, kernels: Kernels, pages: int, width: int) -> None:
        self._encoder, self._device = encoder, kernels.device
        self._rows = kernels.allocate((pages * PAGE_TOKENS, width), kernels.activation_dtype)

    def encode(self, encodings: Sequence[Encoding], adapters: AdapterPool, memory: SharedMemoryReader) -> None:
        pinned = self._device.type == "cuda"
        pictures = [
            Picture(e.slot, memory.read(e.pixels, pinned).to(self._device, non_blocking=True)) for e in encodings
        ]
        places = [place for encoding in encodings for place in _places(encoding.pages, 0, encoding.count)]
        self._rows[upload(places, np.int64, self._device)] = self._encoder(pictures, adapters)

    def read(self, placement: Placement) -> Tensor:
        places = _places(placement.pages, placement.offset, placement.count)
        return self._rows[upload(places, np.int64, self._device)]


def _places(pages: Sequence[int], offset: int, count: int) -> list[int]:
    return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(offset, offset + count)]
