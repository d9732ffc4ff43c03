"""Metadata that fails to parse never fails an image."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from prototypes.images.decoding import ImageError, decode_image, to_decoded_image
from prototypes.images.metadata import iterate_jpeg_segments, iterate_png_chunks
from tests.tools import encode_test_image, get_reference_directory, open_sample_image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

IMAGE = open_sample_image("coffee.png").resize((48, 32))
JPEG = encode_test_image(IMAGE, "JPEG")
ASCII, SHORT, LONG, RATIONAL, UNDEFINED = 2, 3, 4, 5, 7


def make_exif(*entries):
    """Encode (tag, type, count, 4-byte value) entries, followed by orientation 6."""
    entries = sorted([*entries, (274, SHORT, 1, b"\x06\0\0\0")])
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + directory + b"\0\0\0\0"


def insert_jpeg_segments(*segments):
    encoded_segments = (bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data for marker, data in segments)
    return JPEG[:2] + b"".join(encoded_segments) + JPEG[2:]


def make_png_chunk(chunk_type, data, crc=None):
    crc = zlib.crc32(chunk_type + data) if crc is None else crc
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", crc)


MALFORMED_ENTRIES = {
    "resolution-as-text": [(282, ASCII, 3, b"72\0\0"), (296, SHORT, 1, b"\x02\0\0\0")],
    "resolution-as-byte": [(282, UNDEFINED, 1, b"H\0\0\0"), (296, SHORT, 1, b"\x02\0\0\0")],
    "exif-pointer-past-the-end": [(34665, LONG, 1, b"\xff\xff\xff\x7f")],
    "exif-pointer-as-text": [(34665, ASCII, 3, b"ab\0\0")],
    "value-past-the-end": [(37377, RATIONAL, 1, b"\xff\xff\0\0")],
    "time-as-number": [(36867, SHORT, 1, b"\x01\0\0\0")],
}


@pytest.mark.parametrize("min_decode_size", [None, 20])
def test_reference_photos_with_malformed_exif_tags_decode_upright(min_decode_size):
    files = sorted((get_reference_directory("input_cases") / "exif-odd-tag/photos").iterdir())
    decoded_images = [decode_image(file.read_bytes(), min_decode_size) for file in files]
    assert [(decoded.width, decoded.height) for decoded in decoded_images] == [(100, 160)] * 4
    for decoded in decoded_images:
        np.testing.assert_array_equal(decoded.pixels, decoded_images[0].pixels)


@pytest.mark.parametrize("entries", MALFORMED_ENTRIES.values(), ids=MALFORMED_ENTRIES)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_the_orientation_is_applied_despite_malformed_tags(format, entries):
    decoded = decode_image(encode_test_image(IMAGE, format, exif=make_exif(*entries)))
    np.testing.assert_array_equal(decoded.pixels, np.rot90(decode_image(encode_test_image(IMAGE, format)).pixels, -1))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("replacement", [b"XX*\0\x08\0\0\0", b"II*\0\xff\xff\xff\xff", b"II+\0\x08\0\0\0"])
def test_an_unparsable_exif_block_is_ignored(format, replacement):
    exif = Image.Exif()
    exif[271] = "camera"
    data = encode_test_image(IMAGE, format, exif=exif.tobytes())
    header = exif.tobytes()[6:14]
    assert data.count(header) == 1
    np.testing.assert_array_equal(decode_image(data.replace(header, replacement)).pixels, decode_image(data).pixels)


@pytest.mark.parametrize(
    "segment",
    [
        (0xE0, b"JFIF\0"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0garbage"),
        (0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
        (0xEE, b"Adobe"),
        (0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff\xfe<"),
    ],
    ids=["jfif", "icc", "mpf", "photoshop", "adobe", "xmp"],
)
def test_a_malformed_jpeg_segment_is_ignored(segment):
    decoded = decode_image(insert_jpeg_segments(segment, (0xE1, make_exif())))
    np.testing.assert_array_equal(decoded.pixels, np.rot90(decode_image(JPEG).pixels, -1))


@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"iCCP", b"name\0\x07garbage"),
        make_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(b" " * 2**22)),
        make_png_chunk(b"tEXt", b"Comment\0text", crc=0),
        make_png_chunk(b"pHYs", b"\0"),
        make_png_chunk(b"tEXt", b"devit:bands\0garbage"),
    ],
    ids=["icc", "oversized-text", "crc", "resolution", "bands"],
)
@pytest.mark.parametrize("offset", [33, -12], ids=["before-pixels", "after-pixels"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_malformed_png_chunk_is_ignored(chunk, offset, dtype):
    data = imagecodecs.png_encode(np.array(IMAGE, dtype))
    chunks = chunk + make_png_chunk(b"eXIf", make_exif()[6:])
    decoded = decode_image(data[:offset] + chunks + data[offset:])
    np.testing.assert_array_equal(decoded.pixels, np.rot90(decode_image(data).pixels, -1))


@pytest.mark.parametrize(
    "tag",
    [(700, "H", 2, (1, 2)), (700, "s", 0, "<x/>"), (34675, "H", 1, 7), (42113, "s", 0, "none")],
    ids=["xmp", "xmp-text", "icc", "nodata"],
)
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "CMYK", "P"])
def test_a_malformed_tiff_tag_is_ignored(tag, mode):
    image = IMAGE.convert(mode)
    options = {"photometric": {"CMYK": "separated", "P": "palette"}.get(mode, "rgb")}
    if mode == "P":
        options["colormap"] = np.resize(np.array(image.getpalette(), "u2"), (256, 3)).T * 257
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.array(image), extratags=[(274, "H", 1, 6), tag], **options)
    np.testing.assert_array_equal(decode_image(buffer.getvalue()).pixels, np.rot90(np.array(image.convert("RGB")), -1))


@pytest.mark.parametrize("error", [KeyError(1), struct.error("format"), ZeroDivisionError(), MemoryError()])
def test_every_exception_of_a_codec_becomes_an_image_error(monkeypatch, error):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr(Image, "open", raise_error)
    monkeypatch.setattr("imagecodecs.jpeg8_decode", raise_error)
    with pytest.raises(ImageError):
        decode_image(JPEG)


def test_a_truncated_pil_image_raises_an_image_error():
    with pytest.raises(ImageError, match="truncated"):
        to_decoded_image(Image.open(io.BytesIO(encode_test_image(IMAGE)[:500])))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_jpeg_segments_cover_the_file_up_to_its_end_marker(options):
    data = encode_test_image(IMAGE, "JPEG", comment=b"\xff\xd9", **options)
    segments = list(iterate_jpeg_segments(data + JPEG))
    assert b"".join(data[segment.start : segment.end] for segment in segments) == data[2:-2]
    assert [data[segment.payload_start :][:2] for segment in segments if segment.is_metadata] == [b"JF", b"\xff\xd9"]


def test_png_chunks_end_at_iend_or_at_truncated_data():
    data = encode_test_image(IMAGE)
    assert list(iterate_png_chunks(data + data))[-1] == (b"IEND", len(data) - 12, len(data))
    *_, last_chunk = iterate_png_chunks(data[:-20])
    assert (last_chunk.type, last_chunk.end) == (b"IDAT", len(data) - 20)
