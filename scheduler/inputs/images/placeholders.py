"""Fits images into a prompt's text.

The text has one placeholder for each image. That is expanded to one for each token of each of the image's tiles,
and the executor later puts the tiles' features in those places.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.models.tiling import PLACEHOLDER
from lorakeet.scheduler.inputs.images.tiles import CutImage, TilePixels
from lorakeet.scheduler.text.vocabulary import Vocabulary


class PlacedTile(NamedTuple):
    start: int  # the position of its first token in the prompt
    tile: TilePixels


def check_placeholders_in_text(text: str, images: int) -> None:
    _check_counts(placeholders=text.count(PLACEHOLDER), images=images)


def check_no_placeholders(ids: list[int], vocabulary: Vocabulary) -> None:
    """Checks the ids of a prompt that has no images."""
    _check_counts(placeholders=ids.count(_placeholder_id(vocabulary)), images=0)


def expand_placeholders(text: str, images: Sequence[CutImage]) -> str:
    """Replaces each placeholder with its image's text."""
    before_first, *after_each = text.split(PLACEHOLDER)
    pieces = [before_first]
    for image, following_text in zip(images, after_each, strict=True):
        pieces.append(image.text)
        pieces.append(following_text)
    return "".join(pieces)


def place_tiles(ids: Sequence[int], images: Sequence[CutImage], vocabulary: Vocabulary) -> list[PlacedTile]:
    """Finds where each tile starts among the ids of the expanded text."""
    positions = np.flatnonzero(np.equal(ids, _placeholder_id(vocabulary)))
    if len(positions) != sum(image.tokens for image in images):
        raise InvalidArgumentError(f"the tokenizer does not keep each {PLACEHOLDER} as one token of its own")
    placed_tiles = []
    filled = 0
    for image in images:
        for tile in image.tiles:
            placed_tiles.append(PlacedTile(int(positions[filled]), tile))
            filled += tile.tokens
    return placed_tiles


def _placeholder_id(vocabulary: Vocabulary) -> int:
    """Returns an id that matches no token if an adapter's vocabulary has no placeholder."""
    return vocabulary.token_id(PLACEHOLDER) or -1


def _check_counts(placeholders: int, images: int) -> None:
    if placeholders != images:
        raise InvalidArgumentError(
            f"the prompt has {placeholders} {PLACEHOLDER} placeholders for {images} images, and needs one for each"
        )
