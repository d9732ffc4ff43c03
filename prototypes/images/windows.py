"""Decode regions of a TIFF that is too large for memory, with one band selection and one scaling for all of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prototypes.images import limits
from prototypes.images.bands import Bands
from prototypes.images.content import LargeRaster
from prototypes.images.gdal import import_rasterio, open_dataset
from prototypes.images.geometry import Box, PixelBox
from prototypes.images.limits import ImageError
from prototypes.images.rasters import Raster, get_band_indices, is_opacity, scale_alpha
from prototypes.images.sample_scaling import compute_sample_range

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

MAX_RASTER_PIXELS = 32 * 10**9
MAX_RASTER_SIDE = 10**6  # In pixels. Up to here, float32 resolves a sixteenth of a pixel.
OVERVIEW_SIDE = 2048  # In pixels.
_MAX_READ_BYTES = 192 * 2**20  # Of the samples of adjacent windows that are read together.
_MAX_BLOCK_BYTES = 64 * 2**20  # Of one decoded strip or tile, which GDAL holds whole.
# GDAL subsamples line by line, and decodes a row of tiles again for each line unless the row stays in its cache.
_MAX_BLOCK_ROW_BYTES = 16 * 2**20
_STRIP_PIXEL_COUNT = 2**24  # Of each step of `read_full_size`.
_PATCH_COUNT = 128  # The scaling range is computed from this many full-resolution patches.
_PATCH_SIDE = 96


@dataclass(frozen=True)
class Window:
    """A decoded region of a raster.

    Attributes:
        pixels: 8-bit RGB, possibly reduced, shape [height, width, 3].
        region: What `pixels` cover, in pixels of the raster.
        valid_mask: False for pixels without data, shape [height, width]. None if the raster declares none.
    """

    pixels: NDArray[np.uint8]
    region: Box
    valid_mask: NDArray[np.bool_] | None


class WindowReader:
    """Decodes windows of one raster. It keeps no file open, so any thread may use it.

    Args:
        raster: The file.
        bands: The band selection, as for `decode_image`.

    Attributes:
        width: The raster's width in pixels.
        height: The raster's height in pixels.
        overview: The whole raster, with sides of at most `OVERVIEW_SIDE` pixels.

    Raises:
        UserError: The store fails; `ImageError` if the raster is damaged, unsupported, or lacks one of `bands`.
    """

    def __init__(self, raster: LargeRaster, bands: Bands | None = None) -> None:
        import_rasterio(f"a TIFF beyond the limit of {limits.MAX_PIXELS // 10**6} megapixels or 2 GiB of samples")
        layout = raster.layout
        self.width = layout.width
        self.height = layout.height
        self._file = raster.file
        self._layout = layout
        self._check_layout()
        self._band_indices = get_band_indices(layout.band_count, layout.alpha_index, bands)
        self._alpha_index = None if layout.alpha_index in self._band_indices else layout.alpha_index
        self._opaque_value: float | None = None
        self._sample_range: tuple[float, float] | None = None

        bounds = (0, 0, self.width, self.height)
        with open_dataset(self._file) as dataset:
            block_byte_count = math.prod(dataset.block_shapes[0]) * layout.interleaved_pixel_size
            if block_byte_count > _MAX_BLOCK_BYTES:
                raise _make_layout_error(f"its strips or tiles take {block_byte_count // 2**20:,} MiB each")
            samples = self._read_samples(dataset, bounds, _get_reduction(bounds, OVERVIEW_SIDE))
            if samples.alpha is not None:
                if layout.is_premultiplied or is_opacity(samples.alpha, layout.is_georeferenced):
                    self._opaque_value = float(np.nanmax(samples.alpha))
                else:
                    self._alpha_index = None
                    samples = replace(samples, alpha=None)
            if samples.needs_scaling:
                self._sample_range = self._estimate_sample_range(dataset, samples)
        self._overview_samples = samples
        self.overview = Window(self._render_samples(samples), bounds, samples.compute_valid_mask())

    def read_windows(self, boxes: Sequence[PixelBox], max_side: int | None = None) -> Iterator[Window | None]:
        """Decode regions. Consecutive regions of one row are read together, so a strip is decompressed once for them.

        Args:
            boxes: Regions inside the raster.
            max_side: A region with a longer side is reduced to about this many pixels. None reduces none.

        Yields:
            The window of each box, or None if it has no pixel with data.

        Raises:
            UserError: The store fails; `ImageError` if a strip or tile is damaged.
        """
        for (_, _, reduction), row in groupby(boxes, lambda box: (box[1], box[3], _get_reduction(box, max_side))):
            for group in self._split_row(row, reduction):
                yield from self._read_group(group, reduction)

    def read_region(self, box: PixelBox, max_side: int | None = None) -> NDArray[np.uint8]:
        """Decode the region `box`, with or without data, as `read_windows` does with `max_side`."""
        samples, region = self._read_covering_samples(box, _get_reduction(box, max_side))
        return self._render_samples(_crop_samples(samples, region, box)[0])

    def read_full_size(self) -> NDArray[np.uint8]:
        """Decode the whole raster, one horizontal strip at a time. Returns [height, width, 3]."""
        pixels = np.empty((self.height, self.width, 3), np.uint8)
        strip_height = max(1, _STRIP_PIXEL_COUNT // self.width)
        for top in range(0, self.height, strip_height):
            bottom = min(top + strip_height, self.height)
            pixels[top:bottom] = self.read_region((0, top, self.width, bottom))
        return pixels

    def _check_layout(self) -> None:
        layout = self._layout
        if layout.pixel_count > MAX_RASTER_PIXELS or max(self.width, self.height) > MAX_RASTER_SIDE:
            raise ImageError(
                f"{self.width:,}×{self.height:,} pixels is larger than the limit of {MAX_RASTER_PIXELS // 10**9} "
                f"gigapixels, or {MAX_RASTER_SIDE:,} pixels a side; split it into smaller rasters"
            )
        if layout.is_truncated:
            raise ImageError("damaged image: the TIFF file is truncated")
        if not layout.has_raw_samples:
            raise _make_layout_error("its samples are neither gray levels nor RGB")
        if layout.orientation != 1:
            raise _make_layout_error(f"its Orientation tag is {layout.orientation}, not 1")

    def _split_row(self, boxes: Iterable[PixelBox], reduction: float) -> Iterator[list[PixelBox]]:
        """Split `boxes`, which span the same rows, into groups of adjacent boxes within `_MAX_READ_BYTES`."""
        pixel_size = (len(self._band_indices) + 1) * self._layout.sample_size
        group: list[PixelBox] = []
        for box in boxes:
            left, top, right, bottom = box
            if group:
                byte_count = (right - group[0][0]) * (bottom - top) * pixel_size / reduction**2
                if byte_count > _MAX_READ_BYTES or not group[-1][0] <= left <= group[-1][2] <= right:
                    yield group
                    group = []
            group.append(box)
        yield group

    def _read_group(self, boxes: Sequence[PixelBox], reduction: float) -> Iterator[Window | None]:
        samples, region = self._read_covering_samples((*boxes[0][:2], *boxes[-1][2:]), reduction)
        for box in boxes:
            cropped_samples, cropped_region = _crop_samples(samples, region, box)
            valid_mask = cropped_samples.compute_valid_mask()
            has_data = valid_mask is None or valid_mask.any()
            yield Window(self._render_samples(cropped_samples), cropped_region, valid_mask) if has_data else None

    def _read_covering_samples(self, box: PixelBox, reduction: float) -> tuple[Raster, PixelBox]:
        """Return samples that cover `box`, with at most this `reduction`, and the region that they cover."""
        bounds = (0, 0, self.width, self.height)
        if reduction >= _get_reduction(bounds, OVERVIEW_SIDE):
            return self._overview_samples, bounds
        with open_dataset(self._file) as dataset:
            return self._read_samples(dataset, box, reduction), box

    def _read_samples(self, dataset: DatasetReader, box: PixelBox, reduction: float = 1) -> Raster:
        """Read the selected bands of `box`. For a `reduction`, GDAL subsamples the file's nearest overview."""
        left, top, right, bottom = box
        height = math.ceil((bottom - top) / reduction)
        width = math.ceil((right - left) / reduction)
        indices = self._band_indices + ([] if self._alpha_index is None else [self._alpha_index])
        layout = self._layout
        step = (right - left) / width
        block_height, block_width = dataset.block_shapes[0]
        pixel_size = max(layout.interleaved_pixel_size, len(indices) * layout.sample_size)
        is_chunked = reduction > 1 and block_width < self.width
        chunk_width = math.ceil(_MAX_BLOCK_ROW_BYTES / (block_height * pixel_size * step)) if is_chunked else width
        plane_chunks = []
        mask_chunks = []
        for start in range(0, width, chunk_width):
            end = min(start + chunk_width, width)
            window = ((top, bottom), (left + start * step, min(left + end * step, right)))
            shape = (height, end - start)
            plane_chunks.append(dataset.read([index + 1 for index in indices], window=window, out_shape=shape))
            if layout.has_mask:
                mask_chunks.append(dataset.read_masks(1, window=window, out_shape=shape) > 0)
        planes = np.concatenate(plane_chunks, axis=2) if len(plane_chunks) > 1 else plane_chunks[0]
        if planes.dtype.kind == "c":
            planes = np.abs(planes)
        return Raster(
            np.moveaxis(planes[: len(self._band_indices)], 0, 2),
            alpha=None if self._alpha_index is None else planes[-1],
            is_premultiplied=layout.is_premultiplied,
            nodata=layout.nodata,
            valid_mask=np.hstack(mask_chunks) if mask_chunks else None,
            is_white_zero=layout.is_white_zero,
            is_packed=layout.is_packed,
        )

    def _estimate_sample_range(self, dataset: DatasetReader, overview: Raster) -> tuple[float, float] | None:
        """Compute the scaling range from patches at full resolution, since a file's overviews are smoothed.

        The patches are spread over the pixels that have data, and include the overview's darkest and brightest.
        Returns None if `overview` has no data.
        """
        height, width = overview.samples.shape[:2]
        valid_mask = overview.compute_valid_mask()
        valid_indices = np.arange(height * width) if valid_mask is None else np.flatnonzero(valid_mask)
        if not len(valid_indices):
            return None
        brightness = np.nan_to_num(np.fmax.reduce(overview.samples, axis=2).ravel()[valid_indices])
        # Unlike `default_rng`, the stream of `RandomState` is the same in every NumPy version.
        random_indices = np.random.RandomState(0).randint(len(valid_indices), size=_PATCH_COUNT)
        indices = np.unique(valid_indices[[*random_indices, brightness.argmin(), brightness.argmax()]])
        patch_width = min(_PATCH_SIDE, self.width)
        patch_height = min(_PATCH_SIDE, self.height)
        patches = []
        for row, column in zip(*np.divmod(indices, width), strict=True):
            left = int(np.clip((column + 0.5) * self.width / width - patch_width / 2, 0, self.width - patch_width))
            top = int(np.clip((row + 0.5) * self.height / height - patch_height / 2, 0, self.height - patch_height))
            patches.append(self._read_samples(dataset, (left, top, left + patch_width, top + patch_height)))
        masks = [mask for patch in patches if (mask := patch.compute_valid_mask()) is not None]
        samples = np.concatenate([patch.samples for patch in patches])
        sample_range = compute_sample_range(samples, overview.nodata, np.concatenate(masks) if masks else None)
        return sample_range or (float(brightness.min()), float(brightness.max()))

    def _render_samples(self, samples: Raster) -> NDArray[np.uint8]:
        alpha = None if samples.alpha is None else scale_alpha(samples.alpha, self._opaque_value)
        if alpha is not None and alpha.min() == np.iinfo(np.uint8).max:
            alpha = None
        pixels = replace(samples, alpha=alpha, sample_range=self._sample_range).render_opaque()
        if pixels.flags.c_contiguous:
            return pixels
        interleaved = np.empty(pixels.shape, np.uint8)
        for index in range(pixels.shape[2]):  # Several times as fast as `np.ascontiguousarray`.
            interleaved[..., index] = pixels[..., index]
        return interleaved


def decode_large_raster(raster: LargeRaster, bands: Bands | None) -> tuple[NDArray[np.uint8], WindowReader | None]:
    """Decode `bands` of `raster`: at full size if that fits in memory, and otherwise as an overview with a reader."""
    reader = WindowReader(raster, bands)
    return (reader.overview.pixels, reader) if raster.is_windowed else (reader.read_full_size(), None)


def _get_reduction(box: PixelBox, max_side: int | None) -> float:
    """Return the factor by which `box` must be reduced for its longer side to be at most `max_side`."""
    left, top, right, bottom = box
    return max(1, max(right - left, bottom - top) / max_side) if max_side else 1


def _crop_samples(samples: Raster, region: PixelBox, box: PixelBox) -> tuple[Raster, Box]:
    """Crop `samples`, which cover `region`, to the samples nearest to `box`. Also returns what those cover."""
    height, width = samples.samples.shape[:2]
    columns, left, right = _map_interval(box[0], box[2], region[0], region[2], width)
    rows, top, bottom = _map_interval(box[1], box[3], region[1], region[3], height)

    def crop_array(array: NDArray[Any] | None) -> NDArray[Any] | None:
        return None if array is None else array[rows, columns]

    cropped_samples = replace(
        samples,
        samples=samples.samples[rows, columns],
        alpha=crop_array(samples.alpha),
        valid_mask=crop_array(samples.valid_mask),
    )
    return cropped_samples, (left, top, right, bottom)


def _map_interval(start: int, end: int, origin: int, limit: int, sample_count: int) -> tuple[slice, float, float]:
    """Of `sample_count` samples from `origin` to `limit`, select those from `start` to `end`; return their extent."""
    step = (limit - origin) / sample_count
    start_index = min(round((start - origin) / step), sample_count - 1)
    end_index = max(round((end - origin) / step), start_index + 1)
    return slice(start_index, end_index), origin + start_index * step, origin + end_index * step


def _make_layout_error(reason: str) -> ImageError:
    return ImageError(
        f"too large to decode whole, and cannot be read in windows: {reason}; "
        "convert it to a cloud-optimized GeoTIFF of gray levels or RGB"
    )
