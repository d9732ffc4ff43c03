"""Read an image file into memory, unless it is a TIFF that must be decoded window by window."""

import hashlib
import io
import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO

from devit_model.errors import UserError
from prototypes.images import limits
from prototypes.images.limits import ImageError
from prototypes.storage import StoragePath, compute_sha256

if TYPE_CHECKING:
    from prototypes.images.tiff import TiffLayout

MAX_BUFFERED_FILE_BYTES = 4 * 2**30  # Larger than an uncompressed image at the decoder's pixel limit.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_UNPROBED_FILE_BYTES = 64 * 2**20  # A file up to this size is read with one request, before its header is parsed.
_TIFF_NAME = re.compile(r"\.tiff?($|\?)", re.IGNORECASE)  # A signed URL ends in a query.


@dataclass(frozen=True)
class LargeRaster:
    """A reference to a TIFF `file` that exceeds the limits for decoding in memory, with the `layout` in its header."""

    file: StoragePath
    layout: TiffLayout

    @property
    def is_windowed(self) -> bool:
        """Whether even its 8-bit RGB pixels exceed the limit, so that only an overview of them is held in memory."""
        return exceeds_pixel_limit(self.layout.width, self.layout.height)

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 of the file in hexadecimal, computed in one streaming pass."""
        with self.file.open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


type ImageContent = bytes | LargeRaster


def exceeds_pixel_limit(width: int, height: int) -> bool:
    """Test whether an image of `width` × `height` pixels can only be processed in windows."""
    return width * height > limits.MAX_PIXELS


def is_tiff_name(path: str) -> bool:
    """Test whether the path or URL `path` has a TIFF suffix."""
    return bool(_TIFF_NAME.search(path))


def read_image_content(file: StoragePath, file_size: int | None = None) -> ImageContent:
    """Read an image file for `decode_image`.

    Args:
        file: An image file of any format.
        file_size: Its size in bytes, if it is known. This saves a request.

    Returns:
        The file's bytes, or a `LargeRaster` if it is a TIFF that is too large to decode in memory.

    Raises:
        UserError: The file cannot be read, or exceeds `MAX_BUFFERED_FILE_BYTES` and is not a TIFF.
    """
    if file_size is None and is_tiff_name(file.name):
        file_size = file.get_details()["size"]
    if file_size is None or file_size <= _MAX_UNPROBED_FILE_BYTES:
        data = file.read()
        return _probe_raster(file, io.BytesIO(data), len(data)) or data
    with file.open() as stream:
        raster = _probe_raster(file, stream, file_size)
    if raster is None and file_size > MAX_BUFFERED_FILE_BYTES:
        raise UserError(f"{file}: larger than the limit of {MAX_BUFFERED_FILE_BYTES // 2**30} GiB")
    return raster or file.read()


def compute_content_sha256(content: ImageContent) -> str:
    """Return the SHA-256 of the file whose `content` is given. A `LargeRaster` is read for it, which may fail."""
    return content.sha256 if isinstance(content, LargeRaster) else compute_sha256(content)


def get_buffered_size(content: ImageContent) -> int:
    """Return the number of bytes of `content` that are in memory."""
    return 0 if isinstance(content, LargeRaster) else len(content)


def _probe_raster(file: StoragePath, stream: BinaryIO, file_size: int) -> LargeRaster | None:
    """Parse the header in `stream`. Returns None for any other format, and for a TIFF that fits in memory."""
    if stream.read(len(TIFF_SIGNATURES[0])) not in TIFF_SIGNATURES:
        return None
    from prototypes.images.tiff import TiffImage  # Imports tifffile.

    stream.seek(0)
    try:
        layout = TiffImage(stream).read_layout()
    except Exception as error:  # `decode_image` reports a damaged header.
        if isinstance(error, UserError) and not isinstance(error, ImageError):
            raise
        return None
    is_large = (
        exceeds_pixel_limit(layout.width, layout.height)
        or layout.decoded_byte_count > limits.MAX_SAMPLE_BYTES
        or file_size > MAX_BUFFERED_FILE_BYTES
    )
    return LargeRaster(file, layout) if is_large else None
