"""Resizes an image and cuts it into the tiles that the tower reads. It blocks."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from lorakeet.models.tiling import Tiling

# These give the pixels that transformers' processor gives. Pillow's differ by a level here and there.
TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


class Piece(NamedTuple):
    pixels: Tensor  # [height, width, 3] uint8
    tokens: int
    digest: bytes  # of the resized pixels, so it covers the settings too


def cut(image: Tensor, tiling: Tiling) -> tuple[str, list[Piece]]:
    """The text that replaces the image's placeholder, and its tiles in that text's order."""
    layout, size = tiling.layout(image.shape[0], image.shape[1]), tiling.tile_size
    tiles = []
    if layout.grid:
        resized = _resize(image, (layout.grid[0] * size, layout.grid[1] * size), tiling)
        tiles = [tile for row in resized.split(size) for tile in row.split(size, dim=1)]
    if layout.whole:
        tiles.append(_resize(image, layout.whole, tiling))
    return tiling.text(layout), [_piece(tile.contiguous(), tiling) for tile in tiles]


def _piece(pixels: Tensor, tiling: Tiling) -> Piece:
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.numpy().data)
    return Piece(pixels, pixels.shape[0] * pixels.shape[1] // tiling.token_side**2, digest.digest())


def _resize(image: Tensor, size: tuple[int, int], tiling: Tiling) -> Tensor:
    if (resample := Image.Resampling(tiling.resample)) not in TORCH_MODES:
        return torch.from_numpy(np.array(Image.fromarray(image.numpy()).resize(size[::-1], resample)))
    batch = image[None].permute(0, 3, 1, 2)
    return functional.interpolate(batch, size, mode=TORCH_MODES[resample], antialias=True)[0].permute(1, 2, 0)
