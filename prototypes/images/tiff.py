"""Read TIFF files of any sample type and band layout.

tifffile parses only the bytes that it is given. Its `series` interface, which follows OME-XML references to other
files, is not used.
"""

import io
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT

from prototypes.images.bands import Bands
from prototypes.images.limits import ImageError, check_image_size
from prototypes.images.rasters import Raster, get_band_indices, is_opacity

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A damaged file is reported by its exception.

_COLOR_BAND_COUNTS: dict[int, int] = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MAX_STREAMED_BYTES = 32 * 2**30  # Bounds the decoding time: unselected bands are decoded, though not kept.
_READ_BUFFER_SIZE = 16 * 2**20
# Vendor extensions make tifffile load or rewrite pages when a file is opened. The standard tags suffice.
_STANDARD_TIFF_OPTIONS: dict[str, Any] = {"is_ome": False, "is_lsm": False, "is_scanimage": False}


@dataclass(frozen=True)
class TiffLayout:
    """What the header of a TIFF's first page says about its samples."""

    width: int
    height: int
    band_count: int
    sample_size: int  # In bytes, once decoded.
    interleaved_pixel_size: int  # The bytes of one pixel in a decoded strip or tile.
    orientation: int  # As in EXIF.
    alpha_index: int | None
    is_premultiplied: bool
    nodata: float | None
    has_mask: bool
    has_raw_samples: bool
    is_white_zero: bool
    is_packed: bool  # The samples have fewer than 8 bits.
    is_georeferenced: bool
    is_truncated: bool

    @property
    def pixel_count(self) -> int:
        return self.width * self.height

    @property
    def decoded_byte_count(self) -> int:
        """The size of the samples of three bands, or of the only one, and of the alpha band."""
        selected_count = len(get_band_indices(self.band_count, self.alpha_index, None)) + (self.alpha_index is not None)
        return self.pixel_count * selected_count * self.sample_size


class TiffImage:
    """The first page of a TIFF file."""

    def __init__(self, data: bytes | BinaryIO) -> None:
        """Parse the header in `data`, a file's content or stream. tifffile raises many types for a damaged one."""
        self._file = tifffile.TiffFile(io.BytesIO(data) if isinstance(data, bytes) else data, **_STANDARD_TIFF_OPTIONS)
        self._page = self._file.pages.first
        self._mask_page: tifffile.TiffPage | None = None
        self.page_count = 1  # Without overviews and masks.
        with suppress(Exception):  # The first page is usable even if a later one is damaged.
            for index in range(1, len(self._file.pages)):
                page = self._file.pages.get(index)
                assert isinstance(page, tifffile.TiffPage)
                if not (page.is_reduced or page.is_mask):
                    self.page_count += 1
                elif page.is_mask and self.page_count == 1 and page.shape == self._page.shaped[2:4]:
                    self._mask_page = page

    @property
    def has_raw_samples(self) -> bool:
        """Whether the samples are gray levels or RGB once decompressed, and not palette indices, CMYK or Lab."""
        return self._color_band_count is not None and isinstance(self._page.bitspersample, int)

    @property
    def is_plain(self) -> bool:
        """Whether the page has at most 8 unsigned bits a sample, and is grayscale, RGB or interleaved RGBA."""
        page = self._page
        is_8_bit = page.bitspersample <= 8 and page.sampleformat == SAMPLEFORMAT.UINT
        is_rgba = page.photometric == PHOTOMETRIC.RGB and page.shaped[4] == 4 and self._find_alpha() == (3, False)
        return is_8_bit and (is_rgba or page.samplesperpixel == self._color_band_count)

    @property
    def is_georeferenced(self) -> bool:
        """Whether the page has GeoTIFF tags."""
        return self._page.is_geotiff

    def read_layout(self) -> TiffLayout:
        """Summarize the header. Raises `ImageError` if the sample type is not supported."""
        page = self._page
        _, _, height, width, interleaved_count = page.shaped
        sample_size = _get_dtype(page).itemsize
        alpha_index, is_premultiplied = self._find_alpha()
        return TiffLayout(
            width=width,
            height=height,
            band_count=page.samplesperpixel,
            sample_size=sample_size,
            interleaved_pixel_size=interleaved_count * sample_size,
            orientation=self._read_orientation(),
            alpha_index=alpha_index,
            is_premultiplied=is_premultiplied,
            nodata=self._read_nodata(),
            has_mask=self._mask_page is not None,
            has_raw_samples=self.has_raw_samples,
            is_white_zero=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_packed=page.bitspersample < 8,
            is_georeferenced=page.is_geotiff,
            is_truncated=self._is_truncated(page),
        )

    def read_exif(self) -> Image.Exif:
        """Read the orientation and the capture time. A tag that fails to parse is omitted."""
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = self._read_orientation()
        for tag in (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized):
            with suppress(Exception):
                exif[tag] = self._page.tags.valueof("ExifTag")[tag.name]
        return exif

    def read_raster(self, bands: Bands | None) -> Raster:
        """Decode the selected bands.

        Args:
            bands: The band selection, as for `get_band_indices`.

        Returns:
            The samples, with the page's alpha band, no-data value and mask.

        Raises:
            ImageError: If the page lacks one of `bands`, exceeds a size limit, or is truncated.
        """
        page = self._page
        alpha_index, is_premultiplied = self._find_alpha()
        indices = get_band_indices(page.samplesperpixel, alpha_index, bands)
        alpha_indices = [] if alpha_index is None or alpha_index in indices else [alpha_index]
        samples = self._read_bands(page, indices + alpha_indices)
        if samples.dtype.kind == "c":  # Radar images hold amplitude and phase.
            samples = np.abs(samples)
        has_alpha = bool(alpha_indices) and (is_premultiplied or is_opacity(samples[..., -1], page.is_geotiff))
        return Raster(
            samples[..., : len(indices)],
            alpha=samples[..., -1] if has_alpha else None,
            is_premultiplied=is_premultiplied,
            nodata=self._read_nodata(),
            valid_mask=None if self._mask_page is None else self._read_bands(self._mask_page, [0])[..., 0] > 0,
            is_white_zero=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_packed=page.bitspersample < 8,
        )

    @property
    def _color_band_count(self) -> int | None:
        if self._page.photometric == PHOTOMETRIC.YCBCR and self._page.compression == COMPRESSION.JPEG:
            return 3 if self._page.planarconfig == tifffile.PLANARCONFIG.CONTIG else None  # The codec returns RGB.
        return _COLOR_BAND_COUNTS.get(self._page.photometric)

    def _find_alpha(self) -> tuple[int | None, bool]:
        """Return the index of the band that is tagged as alpha, if any, and whether colors are premultiplied."""
        page = self._page
        first_extra_index = page.samplesperpixel - len(page.extrasamples)
        for index, sample_type in enumerate(page.extrasamples, first_extra_index):
            if sample_type in _ALPHA_TYPES and index > 0:
                return index, sample_type == EXTRASAMPLE.ASSOCALPHA
        is_untagged_rgba = page.photometric == PHOTOMETRIC.RGB and first_extra_index == page.samplesperpixel == 4
        return 3 if is_untagged_rgba else None, False

    def _read_orientation(self) -> int:
        with suppress(Exception):
            return int(self._page.tags.valueof("Orientation", 1))
        return 1

    def _is_truncated(self, page: tifffile.TiffPage) -> bool:
        ends = [offset + size for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
        return len(ends) < math.prod(page.chunked) or max(ends) > self._file.filehandle.size

    def _read_nodata(self) -> float | None:
        # `page.nodata` is 0 for an absent tag, and also for the lowest float32.
        with suppress(TypeError, ValueError):
            return float(str(self._page.tags.valueof("GDAL_NODATA")).replace(",", "."))
        return None

    def _read_bands(self, page: tifffile.TiffPage, indices: list[int]) -> NDArray[Any]:
        """Decode one strip or tile at a time, keeping the bands `indices`. Returns [height, width, len(indices)]."""
        dtype = _get_dtype(page)
        _, _, height, width, interleaved_count = page.shaped
        sample_size = dtype.itemsize
        segment_size = math.prod(page.chunks) * sample_size
        check_image_size(width, height, max(height * width * len(indices) * sample_size, segment_size))
        check_image_size(width, height, math.prod(page.chunked) * segment_size, _MAX_STREAMED_BYTES)
        if self._is_truncated(page):
            raise ImageError("damaged image: the TIFF file is truncated")

        samples = np.empty((height, width, len(indices)), dtype)
        for segment, position, shape in page.segments(maxworkers=1, buffersize=_READ_BUFFER_SIZE):
            plane, depth, top, left, _ = position
            if depth:  # Of a volume, only the first slice is kept.
                continue
            region = samples[top : top + shape[1], left : left + shape[2]]
            for output_index, band_index in enumerate(indices):
                band_plane, band_offset = divmod(band_index, interleaved_count)
                if band_plane != plane:
                    continue
                if segment is None:  # A sparse file omits segments without data.
                    with np.errstate(all="ignore"):
                        region[..., output_index] = np.array(self._read_nodata() or 0).astype(dtype)
                else:
                    region[..., output_index] = segment[0, : region.shape[0], : region.shape[1], band_offset]
        return samples


def _get_dtype(page: tifffile.TiffPage) -> np.dtype[Any]:
    if page.dtype is None:
        raise ImageError(f"unsupported TIFF samples: {page.bitspersample} bits of format {page.sampleformat}")
    return page.dtype
