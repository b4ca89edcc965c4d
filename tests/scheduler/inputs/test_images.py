"""Decoding and tiling, against Pillow and transformers' processor."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.models.families.lfm2_vl import IMAGE_TOKENS
from lorakeet.models.tiling import Tiling
from lorakeet.scheduler.inputs.images.decode import decode
from lorakeet.scheduler.inputs.images.tiles import cut
from tests.support import vision
from tests.support.vision import encoded, picture

SETTINGS = [{}, vision.TILING, vision.TILING | {"use_thumbnail": False, "min_tiles": 1}, {"do_image_splitting": False}]


def tiling_with(**settings):
    return Tiling(tokens=IMAGE_TOKENS, **settings)


@pytest.mark.parametrize("settings", SETTINGS)
def test_layouts_equal_the_processors_and_none_passes_the_stated_worst_case(settings):
    theirs = vision.make_processor(**settings).image_processor
    tiling = tiling_with(**settings)
    rng = random.Random(0)
    sides = [1, 2, 15, 16, 17, 48, 80, 127, 128, 181, 256, 512, 724, 725, 1024, 2560, 4000, 8000, 65535]
    sizes = list(itertools.product(sides, sides))
    sizes += [(rng.randint(1, 3000), rng.randint(1, 3000)) for _ in range(500)]
    names = "downsample_factor min_tiles max_tiles min_image_tokens max_image_tokens encoder_patch_size tile_size"
    limits = {name: getattr(theirs, name) for name in [*names.split(), "max_pixels_tolerance"]}
    if not tiling.do_image_splitting:
        limits |= {"min_tiles": 1, "max_tiles": 1}
    for size in sizes:
        layout = tiling.layout(*size)
        _, rows, columns, height, width = theirs._get_split_layout(*size, **limits)
        assert (layout.grid or (1, 1)) == (rows, columns)
        if layout.whole and height * width <= tiling.most_tokens * 32**2:
            assert layout.whole == (height, width)
        assert not layout.whole or 0 < layout.whole[0] * layout.whole[1] <= tiling.most_tokens * 32**2
    assert tiling_with().text(tiling_with().layout(1024, 2560)).count("<image>") == 2810


@pytest.mark.parametrize("settings", [*SETTINGS[:3], vision.TILING | {"resample": 3}])
@pytest.mark.parametrize("size", [(1, 1), (500, 3), (3, 200), (97, 131), (640, 480), (1300, 700)])
def test_ids_and_pixels_equal_the_processors(settings, size):
    processor = vision.make_processor(**settings)
    image = picture(*size)
    expected = processor(text="a<image>b", images=[image], return_tensors="pt")
    text, pieces = cut(decode(encoded(image), 1), tiling_with(**settings))
    assert processor.tokenizer.encode(f"a{text}b", add_special_tokens=False) == expected.input_ids[0].tolist()
    for piece, patches, (rows, columns) in zip(pieces, expected.pixel_values, expected.spatial_shapes, strict=True):
        pixels = patches[: rows * columns].view(rows, columns, 16, 16, 3).transpose(1, 2).flatten(0, 1).flatten(1, 2)
        assert piece.pixels.equal((pixels * 127.5 + 127.5).round().to(torch.uint8))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", m) for m in ("RGB", "L", "CMYK")]
    + [("PNG", "P"), ("PNG", "1"), ("WEBP", "RGB"), ("GIF", "P"), ("BMP", "RGB")],
)
def test_formats_and_modes(kind, mode):
    image = picture(9, 7).resize((90, 70), Image.BILINEAR).convert(mode)
    data = encoded(image, kind, quality=95)
    assert np.abs(decode(data, 1).int().numpy() - np.array(image.convert("RGB"))).mean() < 3
    with pytest.raises(InvalidArgumentError, match="truncated"):
        decode(data[: len(data) // 2], 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(kind):
    upright = picture(9, 7).resize((90, 70), Image.BILINEAR)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=95)
    assert np.abs(decode(data, 1).int().numpy() - np.array(upright)).mean() < 3


def test_transparency_goes_on_white_and_16_bits_are_scaled():
    palette = Image.new("P", (1, 1), 3)
    cases = [
        (encoded(Image.new("RGBA", (1, 1), (0, 0, 255, 102))), [153, 153, 255]),
        (encoded(Image.new("LA", (1, 1), (0, 0))), [255] * 3),
        (encoded(palette, "GIF", transparency=3, optimize=False), [255] * 3),
        (encoded(Image.fromarray(np.array([[100 * 257]], np.uint16))), [100] * 3),
    ]
    for data, expected in cases:
        assert decode(data, 1)[0, 0].tolist() == expected


def test_a_48_megapixel_photo():
    _, pieces = cut(decode(encoded(Image.new("RGB", (8000, 6000), "teal"), "JPEG"), 1), tiling_with())
    assert len(pieces) == 7
