"""How LFM2-VL cuts an image of a given size into tiles, and which tokens stand for them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

PLACEHOLDER = "<image>"
# A very thin image keeps its shape past `max_image_tokens`. From this many tokens on, it is squeezed.
THIN_TOKENS = 1024


class Layout(NamedTuple):
    """Sizes are (height, width) in pixels."""

    grid: tuple[int, int] | None  # rows and columns of square tiles
    whole: tuple[int, int] | None  # the untiled image, or the thumbnail


@dataclass(frozen=True)
class Tiling:
    """The processor's settings, under their own names and with its defaults."""

    downsample_factor: int = 2
    encoder_patch_size: int = 16
    tile_size: int = 512
    do_image_splitting: bool = True
    min_tiles: int = 2
    max_tiles: int = 10
    use_thumbnail: bool = True
    use_image_special_tokens: bool = True
    min_image_tokens: int = 64
    max_image_tokens: int = 256
    max_pixels_tolerance: float = 2.0
    resample: int = 2
    image_mean: tuple[float, ...] = (127.5,) * 3  # Both are on the scale of a byte.
    image_std: tuple[float, ...] = (127.5,) * 3

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.encoder_patch_size * self.downsample_factor

    @property
    def usual_tokens(self) -> int:
        """Of the largest tile that an image of any ordinary shape gives."""
        return max(self.max_image_tokens, self._tile_tokens * self.do_image_splitting)

    @property
    def most_tokens(self) -> int:
        """Of the largest tile that any image gives."""
        return max(4 * self.max_image_tokens, self.usual_tokens, THIN_TOKENS)

    def layout(self, height: int, width: int) -> Layout:
        side, whole = self.token_side, self._fit(height, width)
        area = math.prod(max(self.encoder_patch_size, round(length / side) * side) for length in (height, width))
        splits = self.do_image_splitting and not self.min_tiles == self.max_tiles == 1
        if not splits or area <= self.max_image_tokens * side**2 * self.max_pixels_tolerance:
            return Layout(None, whole)
        if (grid := self._grid(height, width)) == (1, 1):
            return Layout(None, whole)
        return Layout(grid, whole if self.use_thumbnail else None)

    def text(self, layout: Layout) -> str:
        """What replaces an image's placeholder."""
        pieces = [("<|image_start|>", 0)]
        rows, columns = layout.grid or (0, 0)
        for row in range(1, rows + 1):
            pieces += [(f"<|img_row_{row}_col_{column}|>", self._tile_tokens) for column in range(1, columns + 1)]
        if layout.whole:
            pieces.append(("<|img_thumbnail|>" if layout.grid else "", math.prod(layout.whole) // self.token_side**2))
        pieces.append(("<|image_end|>", 0))
        return "".join(mark * self.use_image_special_tokens + PLACEHOLDER * count for mark, count in pieces)

    @property
    def _tile_tokens(self) -> int:
        return (self.tile_size // self.token_side) ** 2

    def _fit(self, height: int, width: int) -> tuple[int, int]:
        """A size of nearly the same shape, in whole tokens, whose area is within the limits."""
        side, lengths = self.token_side, (height, width)
        tokens = [max(1, round(length / side)) for length in lengths]
        if math.prod(tokens) > self.max_image_tokens:
            shrink = math.sqrt(height * width / (self.max_image_tokens * side**2))
            tokens = [max(1, math.floor(length / shrink / side)) for length in lengths]
        elif math.prod(tokens) < self.min_image_tokens:
            grow = math.sqrt(self.min_image_tokens * side**2 / (height * width))
            tokens = [math.ceil(length * grow / side) for length in lengths]
        longest = self.most_tokens // min(tokens)
        return min(tokens[0], longest) * side, min(tokens[1], longest) * side

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """The closest shape. Of equally close ones, the largest that the image would half fill."""
        counts = range(self.min_tiles, self.max_tiles + 1)
        grids = [(rows, count // rows) for count in counts for rows in range(count, 0, -1) if count % rows == 0]
        errors = {grid: abs(width / height - grid[1] / grid[0]) for grid in grids}
        closest = [grid for grid in grids if errors[grid] == min(errors.values())]
        filled = [grid for grid in closest if height * width > 0.5 * self.tile_size**2 * math.prod(grid)]
        return filled[-1] if filled else closest[0]
