"""Decodes an image file into the upright RGB pixels that its sender sees. All of it blocks.

An image's `number` is its place in the prompt, from 1, and is only for messages.
"""

import contextlib
import io
import warnings

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from lorakeet.common.errors import InvalidArgumentError, first_line

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 80_000_000
MAX_SIDE = 65535
URL_STARTS = (b"http", b"data:", b"file:")
WHITE = 255

# Pillow also checks sizes that appear while decoding, such as a GIF frame's. It refuses at twice this number.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", module=r"PIL\.")


def check_header(data: bytes, number: int) -> None:
    """Checks the image's format and size, without decoding it."""
    _open(data, number).close()


def decode(data: bytes, number: int) -> Tensor:
    """Returns the first frame, as [height, width, 3] uint8."""
    with _open(data, number) as image:
        try:
            image.load()
            _turn_upright(image)
            return torch.from_numpy(np.array(_as_rgb(image)))
        except Exception as error:  # Each decoder has failures of its own.
            raise _damaged(number, error) from error


def _open(data: bytes, number: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise _unrecognized(data, number) from None
    except Image.DecompressionBombError as error:
        raise InvalidArgumentError(f"image {number} is too large: past the limit of {MAX_PIXELS} pixels") from error
    except Exception as error:
        raise _damaged(number, error) from error
    if max(image.size) > MAX_SIDE:
        raise InvalidArgumentError(
            f"image {number} is too large: {image.width} by {image.height} pixels, past the limit of {MAX_SIDE} a side"
        )
    return image


def _unrecognized(data: bytes, number: int) -> InvalidArgumentError:
    message = (
        f"image {number} is not an image in a supported format, or its header is truncated; "
        "the formats are JPEG, PNG, WebP, GIF and BMP"
    )
    if data.startswith(URL_STARTS):
        message += "; URLs are never fetched, so send the file's bytes"
    return InvalidArgumentError(message)


def _damaged(number: int, error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"image {number} is truncated or damaged: {first_line(error)}")


def _turn_upright(image: Image.Image) -> None:
    # Pillow turns the pixels before it rewrites the metadata, and a camera's odd metadata must not cost the photo.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _narrow_16_bit_grey(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


def _narrow_16_bit_grey(image: Image.Image) -> Image.Image:
    """Scales the values to 8 bits, where Pillow would clip them. The transparent value becomes white."""
    values = np.asarray(image)
    is_transparent = values == image.info.get("transparency", -1)
    grey = np.where(is_transparent, WHITE, values >> 8)
    return Image.fromarray(grey.astype(np.uint8))
