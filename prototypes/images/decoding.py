"""The one image decoder: bytes in, upright 8-bit RGB out."""

import io
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from prototypes.images import high_bit_depth
from prototypes.images.bands import Bands, format_bands, parse_bands
from prototypes.images.content import TIFF_SIGNATURES, ImageContent, LargeRaster, read_image_content
from prototypes.images.jpeg import EncodedJpeg
from prototypes.images.limits import MAX_PIXELS, ImageError, ImageTooLargeError
from prototypes.images.metadata import AXIS_SWAPPING_ORIENTATIONS, read_capture_time, read_orientation, strip_metadata
from prototypes.images.rasters import Raster, composite_on_white, is_opacity, select_bands
from prototypes.images.windows import WindowReader, decode_large_raster
from prototypes.storage import StoragePath, Url, is_system_path

__all__ = [
    "MAX_PIXELS",
    "AnyImage",
    "DecodedImage",
    "ImageError",
    "convert_pil_image",
    "decode_image",
    "encode_image",
    "encode_png",
    "is_image_name",
    "read_image",
    "to_decoded_image",
]

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF", "GIF", "JPEG2000", "PPM")
_BANDS_KEY = "devit:bands"  # A PNG text chunk with the band selection that the PNG was rendered from.
_TRANSPOSITIONS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ROW_REVERSING_ORIENTATIONS = (3, 4, 7, 8)  # The upright image's first row is the last stored row or column.
_STRIP_PIXEL_COUNT = 2**20
_JPEG_SCALE_DENOMINATORS = (8, 4, 2)
_RAW_RGB_HEADER = re.compile(rb"P6\n([1-9]\d{0,5}) ([1-9]\d{0,5})\n255\n")  # Binary PPM, as video frames are read.

register_heif_opener()
_SUFFIXES = {suffix for suffix, format in Image.registered_extensions().items() if format in _PILLOW_FORMATS}
# Pillow refuses at twice its limit, and only warns before that.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # Malformed metadata.


@dataclass(frozen=True)
class DecodedImage:
    """Pixels, possibly reduced, and the size of the upright full-size image, to which all boxes refer."""

    pixels: NDArray[np.uint8]  # [height, width, 3], at the decoded size
    width: int
    height: int
    captured_at: datetime | None = None  # From EXIF, by the camera's clock.
    page_count: int = 1  # Of a TIFF, without overviews and masks. Only the first page is decoded.
    bands: Bands | None = None  # The band selection that produced `pixels`.
    is_converted: bool = False  # Samples were scaled or bands selected, so other decoders produce different pixels.
    windows: WindowReader | None = None  # Reads a raster beyond `MAX_PIXELS`, of which `pixels` is an overview.


AnyImage = Url | StoragePath | bytes | Image.Image | NDArray[Any]


def is_image_name(path: str) -> bool:
    """Test whether the relative `path` has an image suffix, and is not a hidden or system file."""
    return posixpath.splitext(path)[1].lower() in _SUFFIXES and not is_system_path(path)


def to_decoded_image(
    image: AnyImage, decoder: Callable[[ImageContent], DecodedImage] | None = None, bands: Bands | None = None
) -> DecodedImage:
    """Convert any supported image argument to a `DecodedImage`.

    Args:
        image: A path or URL, a file's content, a PIL image, or an array of shape [height, width] or
            [height, width, bands]. Of four bands, the last is alpha; two, or more than four, require `bands`.
        decoder: Decodes a file's content, in place of `decode_image` with `bands`.
        bands: The band selection, as for `decode_image`.

    Returns:
        The upright 8-bit RGB image.

    Raises:
        UserError: If the file cannot be read; `ImageError` if `image` cannot be decoded.
    """
    if isinstance(image, np.ndarray):
        return _convert_array(image, bands)
    if isinstance(image, Image.Image):
        return convert_pil_image(image, bands)
    if isinstance(image, bytes):
        return decoder(image) if decoder else decode_image(image, bands=bands)
    if not isinstance(image, str | os.PathLike | StoragePath):
        raise ImageError(f"a {type(image).__name__} is not an image; give a path, bytes, a PIL image or a NumPy array")
    file = StoragePath.from_url(image)
    try:
        content = read_image_content(file)
        return decoder(content) if decoder else decode_image(content, bands=bands)
    except ImageError as error:
        raise ImageError(f"{file}: {error}") from error


def read_image(file: StoragePath, min_decode_size: int | None = None, bands: Bands | None = None) -> DecodedImage:
    """Read `file`, and decode it with `min_decode_size` and `bands`. Error messages name the file."""

    def decode_whole_image(content: ImageContent) -> DecodedImage:
        if isinstance(content, LargeRaster) and content.is_windowed:
            raise ImageTooLargeError
        return decode_image(content, min_decode_size, bands)

    return to_decoded_image(file, decode_whole_image)


def encode_image(image: Image.Image, format: str, **options: Any) -> bytes:
    """Encode `image` in a Pillow `format`, with that format's save `options`."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_png(image: DecodedImage) -> bytes:
    """Encode the pixels of `image` as a PNG that records `image.bands`, so that they are not selected twice."""
    metadata = PngImagePlugin.PngInfo()
    if image.bands:
        metadata.add_text(_BANDS_KEY, format_bands(image.bands))
    return encode_image(Image.fromarray(image.pixels), "PNG", compress_level=1, pnginfo=metadata)


def decode_image(data: ImageContent, min_decode_size: int | None = None, bands: Bands | None = None) -> DecodedImage:
    """Decode an image file, whose format is detected from its content.

    Args:
        data: The file's content, or another result of `read_image_content`.
        min_decode_size: If given, a JPEG may be decoded at a reduced size, with sides of at least this many pixels.
        bands: 1-based band numbers: three for red, green and blue, or one for grayscale. None selects the first
            three bands, or the first if there are fewer.

    Returns:
        The upright 8-bit RGB image, composited on white.

    Raises:
        ImageError: For every failure, whichever exception a codec raises.
    """
    if isinstance(data, LargeRaster):
        pixels, windows = decode_large_raster(data, bands)
        layout = data.layout
        return DecodedImage(pixels, layout.width, layout.height, bands=bands, is_converted=True, windows=windows)
    if not data:
        raise ImageError("the file is empty")
    with _convert_exceptions():
        if not bands and (image := _decode_upright_jpeg(data, min_decode_size) or _decode_raw_rgb(data)):
            return image
        if data.startswith(TIFF_SIGNATURES):
            return _decode_tiff(data, bands)
        try:
            return _decode_file(data, min_decode_size, bands)
        except ImageError, Image.DecompressionBombError, MemoryError:
            raise
        except Exception:  # The cause may be metadata that fails to parse.
            stripped = strip_metadata(data)
            if stripped.data == data:
                raise
        return _decode_file(stripped.data, min_decode_size, bands, stripped.exif)


def convert_pil_image(image: Image.Image, bands: Bands | None = None) -> DecodedImage:
    """Convert a PIL image as `decode_image` converts a file.

    Args:
        image: An image of any mode, loaded or not.
        bands: The band selection, as for `decode_image`.

    Returns:
        The upright 8-bit RGB image, composited on white.

    Raises:
        ImageError: If `image` cannot be loaded, or lacks one of `bands`.
    """
    with _convert_exceptions():
        return _convert_pil(image, bands)


@contextmanager
def _convert_exceptions() -> Iterator[None]:
    """Raise every exception as an `ImageError`: codecs raise arbitrary types for malformed input."""
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError("not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError from error
    except MemoryError as error:
        raise ImageError("not enough memory to decode the image") from error
    except Exception as error:
        raise ImageError(f"damaged image: {str(error) or type(error).__name__}") from error


def _decode_upright_jpeg(data: bytes, min_decode_size: int | None) -> DecodedImage | None:
    """Decode an ordinary JPEG to the same pixels as Pillow, without its two copies. None leaves `data` to Pillow."""
    jpeg = EncodedJpeg.parse(data)
    if jpeg is None or jpeg.orientation != 1:
        return None
    import imagecodecs

    max_denominator = min(jpeg.width, jpeg.height) // min_decode_size if min_decode_size else 1
    denominator = next((value for value in _JPEG_SCALE_DENOMINATORS if value <= max_denominator), 1)
    try:
        pixels = imagecodecs.jpeg8_decode(data, outcolorspace="RGB", scale=denominator)
    except imagecodecs.Jpeg8Error:
        return None
    return DecodedImage(pixels, jpeg.width, jpeg.height, jpeg.captured_at)


def _decode_raw_rgb(data: bytes) -> DecodedImage | None:
    """Copy the pixels of an 8-bit binary PPM. None leaves `data` to Pillow."""
    header = _RAW_RGB_HEADER.match(data)
    if header is None:
        return None
    width, height = map(int, header.groups())
    if width * height > MAX_PIXELS or len(data) - header.end() != 3 * width * height:
        return None
    pixels = np.frombuffer(data, np.uint8, offset=header.end()).reshape(height, width, 3)
    return DecodedImage(pixels.copy(), width, height)  # torch requires a writable array.


def _open_with_pillow(data: bytes, exif: bytes | None = None) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    if exif:
        image.info["exif"] = exif
    xmp = image.info.get("xmp", b"")
    if image.format == "TIFF" and not isinstance(xmp, bytes):  # With a tag of another type, Pillow fails to load.
        image.info["xmp"] = str(xmp).encode()
    return image


def _decode_file(
    data: bytes, min_decode_size: int | None, bands: Bands | None, exif: bytes | None = None
) -> DecodedImage:
    if (raster := high_bit_depth.read_raster(data, bands)) is not None:
        metadata = None
        if data.startswith(high_bit_depth.PNG_SIGNATURE):  # Of this branch's formats, only PNG has EXIF.
            metadata = _open_with_pillow(data, exif)
            metadata.load()  # The EXIF chunk may follow the pixel data.
        decoded_image = _convert_raster(raster, bands, metadata)
        return replace(decoded_image, is_converted=decoded_image.is_converted or raster.alpha is None)
    image = _open_with_pillow(data, exif)
    if not min_decode_size or image.format not in ("JPEG", "MPO"):
        return _convert_pil(image, bands)
    width, height = _get_upright_size(image, read_orientation(image))
    image.draft(None, (min_decode_size, min_decode_size))
    return replace(_convert_pil(image, bands), width=width, height=height)


def _decode_tiff(data: bytes, bands: Bands | None) -> DecodedImage:
    from prototypes.images.tiff import TiffImage  # Imports tifffile.

    try:
        tiff = TiffImage(data)
    except Exception:  # Pillow tolerates other header faults than tifffile, or else names the fault.
        return _convert_pil(_open_with_pillow(data), bands)
    if not tiff.has_raw_samples:
        return replace(_convert_pil(_open_with_pillow(data), bands), page_count=tiff.page_count)
    if tiff.is_plain:
        with suppress(Exception):  # tifffile supports more compression schemes, and parses metadata only on request.
            image = _open_with_pillow(data)
            if image.mode != "RGBA" or is_opacity(np.asarray(image.getchannel("A")), tiff.is_georeferenced):
                return replace(_convert_pil(image, bands), page_count=tiff.page_count)
    raster = tiff.read_raster(bands)
    metadata = Image.new("L", (0, 0))
    metadata.getexif().update(tiff.read_exif())
    decoded_image = _convert_raster(raster, bands, metadata)
    return replace(decoded_image, page_count=tiff.page_count, is_converted=True)


def _convert_pil(image: Image.Image, bands: Bands | None) -> DecodedImage:
    if image.format != "TIFF":
        image.load()  # Reading a PNG's EXIF would load it too, and would hide a decoding error.
    captured_at = read_capture_time(image)
    image.load()  # Pillow applies a TIFF's orientation here, and then removes the tag.
    orientation = read_orientation(image)

    rendered_bands = _read_rendered_bands(image)
    if bands and rendered_bands and bands != rendered_bands:
        raise ImageError(f"bands = {format_bands(bands)}, but it was rendered from {format_bands(rendered_bands)}")
    is_high_bit_depth = image.mode.startswith(("I", "F"))
    is_converted = is_high_bit_depth or bool(bands and not rendered_bands)
    if is_high_bit_depth:
        raster = select_bands(np.asarray(image), False, bands)
        image = replace(raster, nodata=image.info.get("transparency")).render()
    elif is_converted:
        if image.mode not in ("L", "LA", "RGB", "RGBA", "CMYK"):
            image = image.convert("RGBA" if image.has_transparency_data else "L" if image.mode == "1" else "RGB")
        image = select_bands(np.asarray(image), image.mode.endswith("A"), bands).render()
    return _make_decoded_image(image, orientation, captured_at, bands or rendered_bands, is_converted)


def _read_rendered_bands(image: Image.Image) -> Bands | None:
    try:
        return parse_bands(image.info.get(_BANDS_KEY))
    except ValueError:
        return None


def _convert_raster(raster: Raster, bands: Bands | None, metadata: Image.Image | None = None) -> DecodedImage:
    """Render `raster`, with the orientation and the capture time of the image `metadata`."""
    orientation = 1 if metadata is None else read_orientation(metadata)
    captured_at = None if metadata is None else read_capture_time(metadata)
    return _make_decoded_image(
        raster.render(), orientation, captured_at, bands, raster.needs_scaling or bands is not None
    )


def _get_upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    """Return the width and height of `image` after its EXIF `orientation` is applied."""
    return (image.height, image.width) if orientation in AXIS_SWAPPING_ORIENTATIONS else image.size


def _convert_array(samples: NDArray[Any], bands: Bands | None) -> DecodedImage:
    has_default_bands = samples.shape[2:] in ((), (1,), (3,), (4,))
    if samples.ndim not in (2, 3) or not samples.size or not (bands or has_default_bands):
        raise ImageError(
            f"an array of shape {samples.shape} is not an image; give height × width × 1, 3 or 4 channels, or set bands"
        )
    if samples.dtype.kind not in "biuf":
        raise ImageError(f"an array of dtype {samples.dtype} is not an image; give integers or floats")
    if samples.dtype.kind == "f" and not np.isfinite(samples).any():
        raise ImageError("the array is not an image: no pixel has a finite value")
    with _convert_exceptions():
        return _convert_raster(select_bands(samples, samples.shape[2:] == (4,), bands), bands)


def _make_decoded_image(
    image: Image.Image, orientation: int, captured_at: datetime | None, bands: Bands | None, is_converted: bool
) -> DecodedImage:
    """Convert `image` to an upright RGB array, one horizontal strip at a time.

    Transposing, compositing and exporting to NumPy each copy their input. With strips, the only full-size buffers are
    `image` and the result.
    """
    width, height = _get_upright_size(image, orientation)
    pixels = np.empty((height, width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXEL_COUNT // max(width, 1))
    for top in range(0, height, strip_height):
        bottom = min(top + strip_height, height)
        strip = image if strip_height >= height else _crop_upright_rows(image, orientation, top, bottom)
        pixels[top:bottom] = np.asarray(_convert_to_upright_rgb(strip, orientation))
    return DecodedImage(pixels, width, height, captured_at, bands=bands, is_converted=is_converted)


def _crop_upright_rows(image: Image.Image, orientation: int, top: int, bottom: int) -> Image.Image:
    """Crop the region of `image` that becomes the rows from `top` to `bottom` once `orientation` is applied."""
    _, height = _get_upright_size(image, orientation)
    is_reversed = orientation in _ROW_REVERSING_ORIENTATIONS
    start = height - bottom if is_reversed else top
    end = height - top if is_reversed else bottom
    if orientation in AXIS_SWAPPING_ORIENTATIONS:
        return image.crop((start, 0, end, image.height))
    return image.crop((0, start, image.width, end))


def _convert_to_upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])  # `ImageOps.exif_transpose` fails on malformed tags.
    return composite_on_white(image)
