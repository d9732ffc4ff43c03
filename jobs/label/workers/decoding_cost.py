"""Estimate from an image's header how much memory and time its decoding takes."""

import io
from dataclasses import dataclass

from PIL import Image

from prototypes.images.content import ImageContent, LargeRaster
from prototypes.images.jpeg import read_jpeg_header
from prototypes.storage.timeouts import call_with_timeout

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "JPEG2000", "PPM")
_PIXELS_PER_FILE_BYTE = 2  # Assumed where Pillow cannot parse the header, as in a TIFF of many bands.
_PEAK_BYTES_PER_PIXEL = 8  # Pillow's image, and the array that is copied from it.
_JPEG_REDUCTION = 16  # Of the pixel count. A JPEG large enough to matter is reduced by at least this.
_MIN_PIXELS_PER_SECOND = 250_000


@dataclass(frozen=True)
class DecodingCost:
    """The properties of an image file that determine the cost of decoding it.

    Attributes:
        pixel_count: Width times height.
        is_reducible: Whether it is a baseline JPEG, which can be decoded at a lower resolution in less memory.
    """

    pixel_count: int = 0
    is_reducible: bool = False

    @classmethod
    def from_header(cls, data: ImageContent, timeout_seconds: float) -> DecodingCost:
        """Parse the header of the image file `data`. A damaged header is left for the decoder to report.

        Raises:
            OperationTimeoutError: Parsing takes longer than `timeout_seconds`.
        """
        if isinstance(data, LargeRaster):
            return cls(data.layout.pixel_count)
        if header := read_jpeg_header(data):
            return cls(header.width * header.height, is_reducible=True)
        return call_with_timeout(lambda: cls._parse_with_pillow(data), timeout_seconds)

    @classmethod
    def _parse_with_pillow(cls, data: bytes) -> DecodingCost:
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except Exception:
            return cls(_PIXELS_PER_FILE_BYTE * len(data))
        return cls(image.width * image.height, image.format in ("JPEG", "MPO") and not image.info.get("progressive"))

    @property
    def max_seconds(self) -> float:
        """The time by which the decoding timeout is extended."""
        return self.pixel_count / _MIN_PIXELS_PER_SECOND

    def estimate_peak_bytes(self, reduces_jpegs: bool) -> int:
        """Estimate the peak memory of decoding. `reduces_jpegs`: the detector decodes JPEGs at a lower resolution."""
        reduction = _JPEG_REDUCTION if reduces_jpegs and self.is_reducible else 1
        return _PEAK_BYTES_PER_PIXEL * self.pixel_count // reduction
