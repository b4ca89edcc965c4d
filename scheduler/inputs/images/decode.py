"""An image file, as the upright RGB pixels that its sender sees. It blocks."""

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

# Pillow also checks sizes that appear while decoding, such as a GIF frame's. It refuses at twice this number.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", module=r"PIL\.")


def check_header(data: bytes, number: int) -> None:
    _open(data, number).close()


def decode(data: bytes, number: int) -> Tensor:
    """[height, width, 3] uint8, of the first frame."""
    with _open(data, number) as file:
        try:
            file.load()
            return torch.from_numpy(np.array(_as_rgb(_upright(file))))
        except Exception as error:  # Each decoder has failures of its own.
            raise InvalidArgumentError(f"image {number} is truncated or damaged: {first_line(error)}") from error


def _open(data: bytes, number: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        hint = "; URLs are never fetched, so send the file's bytes" * data.startswith((b"http", b"data:", b"file:"))
        raise InvalidArgumentError(
            f"image {number} is not an image in a supported format, or its header is truncated; "
            f"the formats are JPEG, PNG, WebP, GIF and BMP{hint}"
        ) from None
    except Image.DecompressionBombError as error:
        raise InvalidArgumentError(f"image {number} is too large: past the limit of {MAX_PIXELS} pixels") from error
    except Exception as error:
        raise InvalidArgumentError(f"image {number} is truncated or damaged: {first_line(error)}") from error
    if max(image.size) > MAX_SIDE:
        raise InvalidArgumentError(
            f"image {number} is too large: {image.width} by {image.height} pixels, past the limit of {MAX_SIDE} a side"
        )
    return image


def _upright(image: Image.Image) -> Image.Image:
    # The pixels turn before the metadata is rewritten, and a camera's odd metadata must not cost the photo.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip instead of scaling.
        values = np.asarray(image)
        grey = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
