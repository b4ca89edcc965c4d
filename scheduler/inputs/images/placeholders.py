"""Fits images into a prompt's text.

The text has one placeholder for each image. That is expanded to one for each token of each of the image's tiles,
and the executor later puts the tiles' features in those places.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.inputs.images.tiles import CutImage, TilePixels
from lorakeet.scheduler.text.vocabulary import Vocabulary


class PlacedTile(NamedTuple):
    start: int  # the position of its first token in the prompt
    tile: TilePixels


@dataclass(frozen=True)
class Placeholder:
    spelling: str  # which the model's family gives

    def check_text(self, text: str, images: int) -> None:
        self._check_count(text.count(self.spelling), images)

    def check_absent(self, ids: list[int], vocabulary: Vocabulary) -> None:
        """Checks the ids of a prompt that has no images."""
        self._check_count(ids.count(self._token_id(vocabulary)), images=0)

    def expand(self, text: str, images: Sequence[CutImage]) -> str:
        """Replaces each placeholder with its image's text."""
        before_first, *after_each = text.split(self.spelling)
        pieces = [before_first]
        for image, following_text in zip(images, after_each, strict=True):
            pieces.append(image.text)
            pieces.append(following_text)
        return "".join(pieces)

    def place_tiles(self, ids: Sequence[int], images: Sequence[CutImage], vocabulary: Vocabulary) -> list[PlacedTile]:
        """Finds where each tile starts among the ids of the expanded text."""
        positions = np.flatnonzero(np.equal(ids, self._token_id(vocabulary)))
        if len(positions) != sum(image.tokens for image in images):
            raise InvalidArgumentError(f"the tokenizer does not keep each {self.spelling} as one token of its own")
        placed_tiles = []
        filled = 0
        for image in images:
            for tile in image.tiles:
                placed_tiles.append(PlacedTile(int(positions[filled]), tile))
                filled += tile.tokens
        return placed_tiles

    def _token_id(self, vocabulary: Vocabulary) -> int:
        """Returns an id that matches no token if an adapter's vocabulary has no placeholder."""
        token_id = vocabulary.token_id(self.spelling)
        return -1 if token_id is None else token_id

    def _check_count(self, count: int, images: int) -> None:
        if count != images:
            raise InvalidArgumentError(
                f"the prompt has {count} {self.spelling} placeholders for {images} images, and needs one for each"
            )
