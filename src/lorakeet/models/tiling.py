"""How an image of a given size is cut into tiles, and which tokens stand for them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import ConfigDict, Field, PositiveFloat, model_validator

from lorakeet.models.options import MAX_SIZE, Options, Size

# A very thin image keeps its shape past `max_image_tokens`. From this many tokens on, it is squeezed.
THIN_TOKENS = 1024
MAX_TILES = 256  # Every grid of up to this many is tried for each image.

ByColour = float | tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class ImageTokens:
    """How a family's prompts spell an image."""

    placeholder: str  # A caller writes one for each image, and the model reads one for each feature.
    start: str
    tile: str  # with {row} and {column}, which count from 1
    thumbnail: str
    end: str


class Layout(NamedTuple):
    grid: tuple[int, int] | None  # rows and columns of square tiles
    whole: tuple[int, int] | None  # the height and width in pixels of the untiled image, or of the thumbnail


class Tiling(Options):
    """The image processor's settings, under their own names and with its defaults."""

    model_config = ConfigDict(extra="ignore")  # The same files hold the tokenizer's settings and the class names.

    tokens: ImageTokens
    downsample_factor: Size = 2
    encoder_patch_size: Size = 16
    tile_size: Size = 512
    do_image_splitting: bool = True
    min_tiles: int = 2
    max_tiles: int = Field(10, le=MAX_TILES)
    use_thumbnail: bool = True
    use_image_special_tokens: bool = True
    min_image_tokens: int = Field(64, le=MAX_SIZE)
    max_image_tokens: Size = 256
    max_pixels_tolerance: float = 2.0
    resample: int = Field(2, ge=0, le=5)  # one of Pillow's filters
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: ByColour = 0.5
    image_std: ByColour = 0.5

    @property
    def pixel_mean(self) -> tuple[float, ...]:
        """For each colour, on the scale of a byte."""
        return self._in_bytes(self.image_mean if self.do_normalize else 0)

    @property
    def pixel_std(self) -> tuple[float, ...]:
        return self._in_bytes(self.image_std if self.do_normalize else 1)

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.encoder_patch_size * self.downsample_factor

    @property
    def usual_tokens(self) -> int:
        """The tokens of the largest tile that an image of any ordinary shape gives."""
        if self.do_image_splitting:
            return max(self.max_image_tokens, self._tile_tokens)
        return self.max_image_tokens

    @property
    def most_tokens(self) -> int:
        """The tokens of the largest tile that any image gives."""
        return max(4 * self.max_image_tokens, self.usual_tokens, THIN_TOKENS)

    def layout(self, height: int, width: int) -> Layout:
        whole = self._fit(height, width)
        if not self._needs_tiles(height, width):
            return Layout(None, whole)
        grid = self._closest_grid(height, width)
        if grid == (1, 1):
            return Layout(None, whole)
        return Layout(grid, whole if self.use_thumbnail else None)

    def text(self, layout: Layout) -> str:
        """What replaces an image's placeholder."""
        tokens = self.tokens
        text = self._mark(tokens.start)
        rows, columns = layout.grid or (0, 0)
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += self._mark(tokens.tile.format(row=row, column=column))
                text += tokens.placeholder * self._tile_tokens
        if layout.grid and layout.whole:
            text += self._mark(tokens.thumbnail)
        if layout.whole:
            text += tokens.placeholder * (math.prod(layout.whole) // self.token_side**2)
        return text + self._mark(tokens.end)

    @property
    def _tile_tokens(self) -> int:
        return (self.tile_size // self.token_side) ** 2

    def _mark(self, token: str) -> str:
        return token if self.use_image_special_tokens else ""

    def _in_bytes(self, values: ByColour) -> tuple[float, ...]:
        if not isinstance(values, tuple):
            values = (values, values, values)
        if not self.do_rescale:
            return values
        return tuple(value / self.rescale_factor for value in values)

    def _needs_tiles(self, height: int, width: int) -> bool:
        if not self.do_image_splitting or self.min_tiles == self.max_tiles == 1:
            return False
        side = self.token_side
        rounded = [max(self.encoder_patch_size, round(length / side) * side) for length in (height, width)]
        return math.prod(rounded) > self.max_image_tokens * side**2 * self.max_pixels_tolerance

    def _fit(self, height: int, width: int) -> tuple[int, int]:
        """A size of nearly the same shape, in whole tokens, whose area is within the limits."""
        side = self.token_side
        lengths = (height, width)
        tokens = [max(1, round(length / side)) for length in lengths]
        if math.prod(tokens) > self.max_image_tokens:
            shrink = math.sqrt(height * width / (self.max_image_tokens * side**2))
            tokens = [max(1, math.floor(length / shrink / side)) for length in lengths]
        elif math.prod(tokens) < self.min_image_tokens:
            grow = math.sqrt(self.min_image_tokens * side**2 / (height * width))
            tokens = [math.ceil(length * grow / side) for length in lengths]
        longest = self.most_tokens // min(tokens)
        rows, columns = (min(count, longest) for count in tokens)
        return rows * side, columns * side

    def _closest_grid(self, height: int, width: int) -> tuple[int, int]:
        """Of equally close grids, this is the largest that the image would half fill."""
        shape_errors = {}
        for count in range(self.min_tiles, self.max_tiles + 1):
            for rows in range(count, 0, -1):
                columns, rest = divmod(count, rows)
                if not rest:
                    shape_errors[rows, columns] = abs(width / height - columns / rows)
        least_error = min(shape_errors.values())
        closest = [grid for grid, error in shape_errors.items() if error == least_error]
        half_filled = [grid for grid in closest if height * width > 0.5 * self.tile_size**2 * math.prod(grid)]
        return half_filled[-1] if half_filled else closest[0]

    @model_validator(mode="after")
    def _check_colours(self) -> Self:
        if 0 in self.pixel_std:
            raise ValueError("its processor's image_std is 0")
        return self

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        if not self.do_image_splitting:
            return self
        if self.tile_size % self.token_side:
            raise ValueError(
                f"its tile_size, {self.tile_size}, gives a grid of patches that its downsample_factor, "
                f"{self.downsample_factor}, does not divide"
            )
        if not 0 < self.min_tiles <= self.max_tiles:
            raise ValueError("its processor's min_tiles or max_tiles is out of range")
        return self
