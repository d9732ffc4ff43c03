"""Recognize ordinary JPEG files from their headers, so that a faster decoder than Pillow can decode them."""

import io
import struct
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from PIL import Image

from prototypes.images.limits import MAX_PIXELS
from prototypes.images.metadata import AXIS_SWAPPING_ORIENTATIONS, JPEG_SIGNATURE, read_capture_time, read_orientation

_END_OF_IMAGE = b"\xff\xd9"
_SEGMENT_HEADER = struct.Struct(">HH")  # The marker, and the size of all that follows it.
_MARKER_SIZE = 2
_FRAME_HEADER = struct.Struct(">BHHB")  # Bits per sample, height, width, number of components.
_FRAME_COMPONENT_SIZE = 3  # Its id comes first.
_BASELINE_FRAME = 0xFFC0
_START_OF_SCAN = 0xFFDA
_EXIF_OR_XMP = 0xFFE1
_ADOBE = 0xFFEE
_ADOBE_YCBCR_TRANSFORM = b"\x01"  # The segment's last byte.
# Huffman and quantization tables, the restart interval, comments and application segments.
_SKIPPED_MARKERS = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
_MAX_SEGMENT_COUNT = 256
_BITS_PER_SAMPLE = 8
_COMPONENT_IDS = (b"\x01", b"\x01\x02\x03")  # Gray, and YCbCr.


class JpegHeader(NamedTuple):
    """The stored size of a JPEG in pixels, and whether it has EXIF or XMP metadata."""

    width: int
    height: int
    has_metadata: bool


@dataclass(frozen=True)
class EncodedJpeg:
    """A JPEG that has not been decoded yet. It has the attributes of a `DecodedImage` that need no pixels.

    Attributes:
        data: The file's content.
        width: Of the upright image, in pixels.
        height: Likewise.
        orientation: The EXIF orientation, from 1 to 8, which the stored pixels still need.
        captured_at: From EXIF, by the camera's clock.
    """

    data: bytes
    width: int
    height: int
    orientation: int = 1
    captured_at: datetime | None = None
    page_count: int = 1
    bands: None = None

    @classmethod
    def parse(cls, data: bytes) -> EncodedJpeg | None:
        """Parse the file `data`. Returns None if `read_jpeg_header` does, or if the metadata is damaged."""
        header = read_jpeg_header(data)
        if header is None:
            return None
        if not header.has_metadata:
            return cls(data, header.width, header.height)
        try:
            image = Image.open(io.BytesIO(data), formats=["JPEG"])
        except Exception:  # Pillow raises many types for malformed tags.
            return None
        orientation = read_orientation(image)
        width, height = image.size[::-1] if orientation in AXIS_SWAPPING_ORIENTATIONS else image.size
        return cls(data, width, height, orientation, read_capture_time(image))


def read_jpeg_header(data: bytes) -> JpegHeader | None:
    """Read the header of an ordinary JPEG, in a time that does not depend on the file's size.

    Args:
        data: The content of any file.

    Returns:
        None unless it is a well-formed, 8-bit, baseline JPEG in gray or YCbCr, with at most `MAX_PIXELS` pixels, that
        ends with its end-of-image marker. Some decoders would fill the missing part of a truncated file with gray.
    """
    if not (data.startswith(JPEG_SIGNATURE) and data.endswith(_END_OF_IMAGE)):
        return None
    size = None
    has_metadata = False
    offset = len(JPEG_SIGNATURE)
    for _ in range(_MAX_SEGMENT_COUNT):
        payload_start = offset + _SEGMENT_HEADER.size
        if payload_start > len(data):
            break
        marker, segment_size = _SEGMENT_HEADER.unpack_from(data, offset)
        offset += _MARKER_SIZE + segment_size
        if marker == _START_OF_SCAN:
            return JpegHeader(*size, has_metadata) if size and offset + len(_END_OF_IMAGE) <= len(data) else None
        if marker == _BASELINE_FRAME and size is None:
            size = _read_frame_size(data[payload_start:offset])
            if size is None:
                break
        elif marker == _EXIF_OR_XMP:
            has_metadata = True
        elif marker not in _SKIPPED_MARKERS or (
            marker == _ADOBE and not data.endswith(_ADOBE_YCBCR_TRANSFORM, payload_start, offset)
        ):
            break
    return None


def _read_frame_size(payload: bytes) -> tuple[int, int] | None:
    """Return the width and height in a start-of-frame segment, or None if its samples are not ordinary."""
    if payload[_FRAME_HEADER.size :: _FRAME_COMPONENT_SIZE] not in _COMPONENT_IDS:
        return None
    bits_per_sample, height, width, _ = _FRAME_HEADER.unpack_from(payload)
    return (width, height) if bits_per_sample == _BITS_PER_SAMPLE and 0 < width * height <= MAX_PIXELS else None
