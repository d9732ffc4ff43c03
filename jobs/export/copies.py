"""Copy an image so that any loader gets the pixels that the model saw, in a format that the consumer reads."""

import io
from collections.abc import Collection
from dataclasses import dataclass
from threading import BoundedSemaphore

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jobs.export.image_reader import SourceImage
from jobs.export.metadata import extract_exif, replace_metadata
from prototypes.images.bands import Bands
from prototypes.images.content import ImageContent
from prototypes.images.decoding import DecodedImage, ImageError, decode_image, encode_image, encode_png
from prototypes.images.metadata import read_orientation

# By Pillow's format name, with the canonical suffix first. Ultralytics reads all of these.
SUFFIXES = {
    "JPEG": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
}
UNIVERSAL_FORMATS = ("JPEG", "PNG")
_JPEG_QUALITY = 95
_PNG_BIT_DEPTH_OFFSET = 24
_DECODER_SLOTS = BoundedSemaphore(4)  # Bounds the memory for decoded pixels, which reading threads would multiply.


@dataclass(frozen=True)
class ImageCopy:
    """The content of an exported image."""

    data: bytes
    format: str  # A key of `SUFFIXES`.
    is_converted: bool = False  # It was decoded and encoded again.

    def choose_suffix(self, original_suffix: str) -> str:
        """Return `original_suffix` if consumers accept it for this content, and otherwise the canonical suffix."""
        # Loaders filter by suffix but decode by content, so a PNG named `.jpg` can keep its name.
        accepted_suffixes = {*SUFFIXES[self.format], *SUFFIXES["JPEG"], *SUFFIXES["PNG"]}
        return original_suffix if original_suffix.lower() in accepted_suffixes else SUFFIXES[self.format][0]


def make_copy(
    data: ImageContent,
    source: SourceImage,
    *,
    formats: Collection[str],
    bands: Bands | None,
    keep_metadata: bool,
    is_link: bool,
) -> ImageCopy:
    """Make the copy of an image.

    Args:
        data: The original's content.
        source: The original.
        formats: The keys of `SUFFIXES` that the consumer reads.
        bands: The run's band selection.
        keep_metadata: Keep location data.
        is_link: An image that needs no conversion will be linked, so its metadata need not be removed.

    Returns:
        The original's compressed pixels if they are upright, opaque, 8-bit RGB or grayscale and in one of `formats`.
        Otherwise, the decoder's output as JPEG or PNG.

    Raises:
        UserError: The image cannot be decoded, or its size is not the row's.
    """
    keep_original = keep_metadata or is_link
    try:
        with _DECODER_SLOTS:
            if not isinstance(data, bytes):
                return _convert_image(data, None, source, bands, keep_metadata)
            image = _open_image(data)
            # A TIFF has no separable metadata: its tags, the georeferencing included, describe the pixel data too.
            if image and not bands and _is_plain(image, data) and (keep_original or image.format != "TIFF"):
                format = "JPEG" if image.format == "MPO" else str(image.format)
                if format in formats:
                    source.check_size(image.size)
                    return ImageCopy(data if keep_original else replace_metadata(data, extract_exif(image)), format)
            return _convert_image(data, image, source, bands, keep_metadata)
    except ImageError as error:
        raise ImageError(f"{source.file}: {error}") from error


def make_tile_copy(pixels: NDArray[np.uint8], bands: Bands | None) -> ImageCopy:
    """Encode the `pixels` [height, width, 3] of a raster's tile, which were rendered from `bands`."""
    height, width = pixels.shape[:2]
    return ImageCopy(encode_png(DecodedImage(pixels, width, height, bands=bands)), "PNG", is_converted=True)


def _open_image(data: bytes) -> Image.Image | None:
    try:
        return Image.open(io.BytesIO(data), formats=[*SUFFIXES, "HEIF", "AVIF"])
    except Exception:  # `decode_image` reads more layouts than Pillow, and tolerates malformed metadata.
        return None


def _is_plain(image: Image.Image, data: bytes) -> bool:
    """Test whether a loader that ignores EXIF and transparency gets the same pixels as `decode_image`."""
    if image.mode not in ("RGB", "L") or image.has_transparency_data or read_orientation(image) != 1:
        return False
    if image.format == "TIFF":
        decoded_image = decode_image(data)
        return not decoded_image.is_converted and decoded_image.page_count == 1
    if image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] != 8:
        return False
    return image.format == "MPO" or not getattr(image, "is_animated", False)


def _convert_image(
    data: ImageContent, original: Image.Image | None, source: SourceImage, bands: Bands | None, keep_metadata: bool
) -> ImageCopy:
    decoded_image = decode_image(data, bands=bands)
    source.check_size((decoded_image.width, decoded_image.height))
    exif = extract_exif(original, keep_location=keep_metadata) if original else b""
    # A PNG of a photograph is several times larger than its lossy original.
    if original and original.format in ("JPEG", "MPO", "HEIF", "AVIF") and not decoded_image.is_converted:
        icc_profile = original.info.get("icc_profile") if original.mode == "RGB" else None
        image = Image.fromarray(decoded_image.pixels)
        encoded = encode_image(image, "JPEG", quality=_JPEG_QUALITY, subsampling=0, exif=exif, icc_profile=icc_profile)
        return ImageCopy(encoded, "JPEG", is_converted=True)
    return ImageCopy(replace_metadata(encode_png(decoded_image), exif), "PNG", is_converted=True)
