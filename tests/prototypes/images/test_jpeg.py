"""The fast path for ordinary JPEGs agrees with Pillow, on intact and on damaged files."""

import random
from datetime import datetime

import numpy as np
import pytest
from PIL import ExifTags, Image

from prototypes.images.decoding import ImageError, decode_image
from prototypes.images.jpeg import EncodedJpeg
from tests.tools import encode_test_image, open_sample_image

PHOTO = open_sample_image("astronaut.png").resize((203, 141))


def decode_with_both_paths(data, min_decode_size=None):
    """Return the size and pixels, or the error message, with the fast path and then with Pillow alone."""
    outcomes = []
    with pytest.MonkeyPatch.context() as patch:
        for _ in range(2):
            try:
                image = decode_image(data, min_decode_size)
                outcomes.append((image.width, image.height, image.pixels.shape, image.pixels.tobytes()))
            except ImageError as error:
                outcomes.append(str(error))
            patch.setattr(EncodedJpeg, "parse", lambda data: None)
    return outcomes


@pytest.mark.parametrize("min_decode_size", [None, 100, 70, 30, 10])
@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", "4:4:4"), ("RGB", "4:2:2"), ("RGB", "4:2:0"), ("L", -1)])
def test_pixels_equal_those_of_pillow(mode, subsampling, min_decode_size):
    data = encode_test_image(PHOTO.convert(mode), "JPEG", subsampling=subsampling)
    assert EncodedJpeg.parse(data) == EncodedJpeg(data, 203, 141)
    actual, expected = decode_with_both_paths(data, min_decode_size)
    assert actual == expected


def test_damaged_files_give_the_result_of_pillow(capfd):
    original = encode_test_image(PHOTO, "JPEG")
    generator = random.Random(0)
    for _ in range(300):
        offset = generator.randrange(2, generator.choice([700, len(original) - 4]))
        suffix = generator.choice([original[offset + 1 :], original[offset + 200 :], b"", b"\xff\xd9"])
        actual, expected = decode_with_both_paths(original[:offset] + generator.randbytes(1) + suffix)
        assert actual == expected, offset
    assert capfd.readouterr().err == ""


def test_size_is_upright_and_the_capture_time_is_read():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.DateTimeOriginal] = "2024:05:06 07:08:09"
    data = encode_test_image(PHOTO, "JPEG", exif=exif)
    assert EncodedJpeg.parse(data) == EncodedJpeg(data, 141, 203, 6, datetime(2024, 5, 6, 7, 8, 9))


@pytest.mark.parametrize(
    "data",
    [
        encode_test_image(PHOTO, "JPEG", progressive=True),
        encode_test_image(PHOTO, "JPEG", keep_rgb=True),
        encode_test_image(PHOTO.convert("CMYK"), "JPEG"),
        encode_test_image(PHOTO, "JPEG")[:-100],
        encode_test_image(PHOTO, "PNG"),
        b"\xff\xd8\xff\xd9",
    ],
    ids=["progressive", "rgb", "cmyk", "truncated", "png", "no frame"],
)
def test_other_files_are_left_to_pillow(data):
    assert EncodedJpeg.parse(data) is None


def test_raw_ppm_gives_writable_pixels_and_is_refused_if_truncated():
    data = encode_test_image(PHOTO, "PPM")
    pixels = decode_image(data).pixels
    assert np.array_equal(pixels, np.asarray(PHOTO))
    assert pixels.flags.writeable
    with pytest.raises(ImageError, match="damaged"):
        decode_image(data[:-1])
