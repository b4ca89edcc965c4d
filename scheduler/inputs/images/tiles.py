"""Resizes images and cuts them into the tiles that the vision tower reads. All of it blocks."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from lorakeet.common.errors import ContextOverflowError
from lorakeet.models.tiling import Tiling
from lorakeet.scheduler.inputs.images.decode import check_header, decode

# These give the pixels that transformers' processor gives. Pillow's differ by a level here and there.
TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


class TilePixels(NamedTuple):
    pixels: Tensor  # [height, width, 3] uint8
    tokens: int
    digest: bytes  # of the resized pixels, so it covers the settings too


class CutImage(NamedTuple):
    text: str  # that replaces the image's placeholder
    tiles: list[TilePixels]  # in that text's order

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)


def cut_files(files: Sequence[bytes], tiling: Tiling, max_context: float) -> list[CutImage]:
    """Decodes and cuts a prompt's images, and gives up as soon as they pass the context."""
    for number, data in enumerate(files, start=1):  # This is cheap, so a bad last file wastes no decoding.
        check_header(data, number)

    images = []
    tokens = 0
    for number, data in enumerate(files, start=1):
        image = cut(decode(data, number), tiling)
        images.append(image)
        tokens += image.tokens
        if tokens > max_context:
            raise ContextOverflowError(
                f"the prompt is too long: up to image {number} its images take {tokens} tokens, "
                f"and the context holds {max_context}"
            )
    return images


def cut(image: Tensor, tiling: Tiling) -> CutImage:
    """Cuts an image of [height, width, 3] into a grid of tiles, a single tile of the whole, or both."""
    height, width, _ = image.shape
    layout = tiling.layout(height, width)
    tiles = []
    if layout.grid:
        rows, columns = layout.grid
        side = tiling.tile_size
        resized = _resize(image, (rows * side, columns * side), tiling)
        for row in resized.split(side, dim=0):
            tiles.extend(row.split(side, dim=1))
    if layout.whole:
        tiles.append(_resize(image, layout.whole, tiling))
    return CutImage(tiling.text(layout), [_describe(tile.contiguous(), tiling) for tile in tiles])


def _describe(pixels: Tensor, tiling: Tiling) -> TilePixels:
    height, width, _ = pixels.shape
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.numpy().data)
    return TilePixels(pixels, tokens=height * width // tiling.token_side**2, digest=digest.digest())


def _resize(image: Tensor, size: tuple[int, int], tiling: Tiling) -> Tensor:
    resampling = Image.Resampling(tiling.resample)
    if resampling in TORCH_MODES:
        channels_first = image[None].permute(0, 3, 1, 2)
        resized = functional.interpolate(channels_first, size, mode=TORCH_MODES[resampling], antialias=True)
        return resized[0].permute(1, 2, 0)
    height, width = size
    picture = Image.fromarray(image.numpy()).resize((width, height), resampling)
    return torch.from_numpy(np.array(picture))
