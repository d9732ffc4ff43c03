"""Read image metadata, or remove it. Metadata that fails to parse is treated as absent."""

import re
import struct
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from PIL import ExifTags, Image

from prototypes.images.high_bit_depth import PNG_SIGNATURE

AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
JPEG_SIGNATURE = b"\xff\xd8"
# Inside entropy-coded data, 0xFF is followed only by 0 or by a restart code.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_MARKER_SIZE = 2
_JPEG_SIZE_FIELD_SIZE = 2
_JPEG_END_OF_IMAGE = 0xD9
_JPEG_START_OF_SCAN = 0xDA
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}  # Application segments and comments.
_JPEG_COLOR_SPACE_SEGMENTS = (b"JFIF\0", b"Adobe")
_MIN_COLOR_SPACE_SEGMENT_SIZE = 12
EXIF_PREFIX = b"Exif\0\0"
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_PNG_CHUNK_HEADER_SIZE = 8  # The size and type fields.
_PNG_CRC_SIZE = 4
_PNG_CHUNK_OVERHEAD = _PNG_CHUNK_HEADER_SIZE + _PNG_CRC_SIZE
_AVIF_EXIF_ITEM = re.compile(rb"(infe\x02.{7})Exif", re.DOTALL)


class JpegSegment(NamedTuple):
    """The byte range of a segment in a JPEG file, from its marker to its last byte."""

    marker_code: int  # The byte after 0xFF.
    start: int
    end: int

    @property
    def payload_start(self) -> int:
        return self.start + _JPEG_MARKER_SIZE + _JPEG_SIZE_FIELD_SIZE

    @property
    def is_metadata(self) -> bool:
        """Whether this is an application segment or a comment."""
        return self.marker_code in _JPEG_METADATA_MARKERS


class PngChunk(NamedTuple):
    """The byte range of a chunk in a PNG file, from its size field to the end of its CRC."""

    type: bytes
    start: int
    end: int

    @property
    def payload_start(self) -> int:
        return self.start + _PNG_CHUNK_HEADER_SIZE


class StrippedImage(NamedTuple):
    """The result of `strip_metadata`."""

    data: bytes  # The file without metadata.
    exif: bytes | None  # The EXIF block that it had.


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF or XMP orientation of `image`, from 1 to 8; 1 if it is absent or invalid."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in range(1, 9) else 1  # type: ignore[arg-type]
    except Exception:  # Pillow raises many types for malformed tags.
        return 1


def read_capture_time(image: Image.Image) -> datetime | None:
    """Return the EXIF capture time of `image`, by the camera's clock; None if it is absent or invalid."""
    try:
        exif = image.getexif()
        for tag in (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized):
            if text := exif.get_ifd(ExifTags.IFD.Exif).get(tag) or exif.get(tag):
                return datetime(*map(int, re.findall(r"\d+", text)[:6]))  # type: ignore[arg-type]
    except Exception:  # Pillow raises many types for malformed tags, and a clock that was never set gives year 0.
        return None
    return None


def strip_metadata(data: bytes) -> StrippedImage:
    """Remove the metadata that Pillow parses while it opens or loads a JPEG, PNG or AVIF file.

    Args:
        data: The file's content.

    Returns:
        A file with the same pixel data, and the removed EXIF block. Files of other formats are unchanged.
    """
    if data.startswith(JPEG_SIGNATURE):
        return _strip_jpeg(data)
    if data.startswith(PNG_SIGNATURE):
        return _strip_png(data)
    if data[4:8] == b"ftyp":
        # Decoders skip items of unknown type, and the container stores the orientation outside the EXIF item.
        return StrippedImage(_AVIF_EXIF_ITEM.sub(rb"\1skip", data, count=1), None)
    return StrippedImage(data, None)


def iterate_jpeg_segments(data: bytes) -> Iterator[JpegSegment]:
    """Yield the segments of the JPEG file `data`, between the start-of-image and end-of-image markers.

    A start-of-scan segment includes its entropy-coded data. In a truncated file, the last segment ends with `data`.
    """
    offset = len(JPEG_SIGNATURE)
    while (marker := _JPEG_MARKER.search(data, offset)) and marker[0][1] != _JPEG_END_OF_IMAGE:
        marker_code = marker[0][1]
        size = int.from_bytes(data[marker.end() : marker.end() + _JPEG_SIZE_FIELD_SIZE])  # It includes the size field.
        offset = min(marker.end() + max(size, _JPEG_SIZE_FIELD_SIZE), len(data))
        if marker_code == _JPEG_START_OF_SCAN:
            next_marker = _JPEG_MARKER.search(data, offset)
            offset = next_marker.start() if next_marker else len(data)
        yield JpegSegment(marker_code, marker.start(), offset)


def iterate_png_chunks(data: bytes) -> Iterator[PngChunk]:
    """Yield the chunks of the PNG file `data`, up to and including IEND.

    In a truncated file, the last chunk ends with `data`.
    """
    offset = len(PNG_SIGNATURE)
    chunk_type = b""
    while chunk_type != b"IEND" and offset + _PNG_CHUNK_OVERHEAD <= len(data):
        size, chunk_type = struct.unpack_from(">I4s", data, offset)
        end = min(offset + size + _PNG_CHUNK_OVERHEAD, len(data))
        yield PngChunk(chunk_type, offset, end)
        offset = end


def _strip_jpeg(data: bytes) -> StrippedImage:
    parts = [JPEG_SIGNATURE]
    exif = None
    offset = len(JPEG_SIGNATURE)
    for segment in iterate_jpeg_segments(data):
        if segment.marker_code == _JPEG_START_OF_SCAN:
            break
        payload = data[segment.payload_start : segment.end]
        if exif is None and payload.startswith(EXIF_PREFIX):
            exif = payload
        is_color_space = payload[:5] in _JPEG_COLOR_SPACE_SEGMENTS and len(payload) >= _MIN_COLOR_SPACE_SEGMENT_SIZE
        if not segment.is_metadata or is_color_space:
            parts.append(data[segment.start : segment.end])
        offset = segment.end
    return StrippedImage(b"".join([*parts, data[offset:]]), exif)


def _strip_png(data: bytes) -> StrippedImage:
    parts = [PNG_SIGNATURE]
    exif = None
    for chunk in iterate_png_chunks(data):
        if chunk.type in _PNG_PIXEL_CHUNKS:
            parts.append(data[chunk.start : chunk.end])
        elif chunk.type == b"eXIf":
            exif = data[chunk.payload_start : chunk.end - _PNG_CRC_SIZE]
    return StrippedImage(b"".join(parts), exif)
