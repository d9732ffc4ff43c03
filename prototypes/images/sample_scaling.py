"""Scale high-bit-depth samples to 8 bits, over a range that excludes no-data values and outliers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prototypes.images.limits import ImageError

_TAIL_PERCENT = 0.5  # The percentile range excludes this percentage of the samples at each end.
_FENCE_MARGIN = 0.5  # An outlier is further from the percentile range than this multiple of its width.
# The width of the percentile range over the mean difference of adjacent pixels is 4.6 for Gaussian noise.
_MAX_NOISE_RATIO = 8
_MIN_SPARSE_OUTLIER_COUNT = 16  # On a featureless background, this many isolated outliers are points or thin lines.
_MAX_MAGNITUDE = 1e30  # Larger values are fill values, such as the lowest float32, even if no tag declares them.
_STATISTICS_PIXEL_COUNT = 2**20  # Percentiles are computed on a grid of at most about this many pixels.
_BLOCK_PIXEL_COUNT = 2**18  # Samples are converted to floating point in blocks of rows, which bounds memory.

_Floats = NDArray[np.floating[Any]]


def scale_samples(
    samples: NDArray[Any],
    nodata: float | None = None,
    valid_mask: NDArray[np.bool_] | None = None,
    invert: bool = False,
    sample_range: tuple[float, float] | None = None,
) -> NDArray[np.uint8]:
    """Scale samples linearly to 0–255, with one range for all bands so that hues are preserved.

    Without outliers, the range is the minimum and maximum of the valid samples.

    Args:
        samples: Integer or floating-point samples, shape [height, width, bands].
        nodata: The sample value that marks missing data. Non-finite values always do.
        valid_mask: False for pixels without data, shape [height, width].
        invert: Whether the lowest value is white.
        sample_range: The values that map to 0 and 255. None computes them from `samples`.

    Returns:
        Samples of the same shape. Pixels without data are 0.

    Raises:
        ImageError: If no sample is finite, and neither `nodata` nor `valid_mask` declares missing data.
    """
    masked = _MaskedSamples(samples, nodata, valid_mask)
    pixels = np.zeros(samples.shape, np.uint8)
    sample_range = sample_range or _compute_range(masked)
    if sample_range is None:
        if nodata is None and valid_mask is None:
            raise ImageError("no pixel has a finite value")
        return pixels
    has_lookup_table = samples.dtype.kind in "iu" and samples.dtype.itemsize <= 2
    for rows in masked.iterate_blocks():
        if has_lookup_table:
            table = _make_lookup_table(samples.dtype.kind == "i", sample_range, invert)
            has_data = find_valid_pixels(samples[rows], nodata)
            if valid_mask is not None:
                has_data &= valid_mask[rows]
            for index in range(samples.shape[2]):  # A negative sample indexes from the table's end.
                np.multiply(table.take(samples[rows, :, index]), has_data, out=pixels[rows, :, index])
            continue
        values = masked.get_values(rows)
        if nodata is not None:
            # In a pixel that has data in other bands, the no-data value is a saturated sample.
            np.copyto(values, samples[rows], where=~np.isnan(values).all(axis=2, keepdims=True), casting="unsafe")
        pixels[rows] = _scale_values(values, sample_range, invert)
    return pixels


def compute_sample_range(
    samples: NDArray[Any], nodata: float | None, valid_mask: NDArray[np.bool_] | None
) -> tuple[float, float] | None:
    """Return the range that `scale_samples` computes for `samples`, `nodata` and `valid_mask`; None without data."""
    return _compute_range(_MaskedSamples(samples, nodata, valid_mask))


def find_valid_pixels(samples: NDArray[Any], nodata: float | None) -> NDArray[np.bool_]:
    """Test which pixels of `samples` [height, width, bands] have a band that is neither `nodata` nor a fill value."""
    is_valid = np.zeros(samples.shape[:2], np.bool_)
    for band in np.moveaxis(samples, 2, 0):
        has_data = np.abs(band) <= _MAX_MAGNITUDE if band.dtype.kind == "f" else np.ones(band.shape, np.bool_)
        if nodata is not None and abs(nodata) <= _MAX_MAGNITUDE:
            is_integer = band.dtype.kind in "iu" and float(nodata).is_integer()
            has_data &= band != (int(nodata) if is_integer else nodata)  # Integers compare without a cast.
        is_valid |= has_data
    return is_valid


def _scale_values(values: _Floats, sample_range: tuple[float, float], invert: bool) -> _Floats:
    """Map `sample_range` to the integers from 0 to 255, and NaN to 0, in place."""
    low, high = sample_range
    values.clip(low, high, out=values)
    values -= low
    values /= (high - low) or 1
    values *= 255
    if invert:
        np.subtract(255, values, out=values)
    return np.fmax(values.round(out=values), 0, out=values)


@lru_cache(8)
def _make_lookup_table(is_signed: bool, sample_range: tuple[float, float], invert: bool) -> NDArray[np.uint8]:
    """Scale all 16-bit integers, in the order of their bit patterns."""
    values = np.arange(2**16, dtype=np.uint16).view(np.int16 if is_signed else np.uint16)
    return _scale_values(values.astype(np.float32), sample_range, invert).astype(np.uint8)


@dataclass(frozen=True)
class _MaskedSamples:
    samples: NDArray[Any]
    nodata: float | None
    valid_mask: NDArray[np.bool_] | None

    def iterate_blocks(self) -> Iterator[slice]:
        height, width = self.samples.shape[:2]
        row_count = max(1, _BLOCK_PIXEL_COUNT // width)
        return (slice(start, start + row_count) for start in range(0, height, row_count))

    def get_values(self, rows: slice, columns: slice = slice(None)) -> _Floats:
        """Return a floating-point copy of a region, in which samples without data are NaN."""
        values = self.samples[rows, columns].astype(np.result_type(self.samples.dtype, np.float32))
        if self.samples.dtype.kind == "f":
            values[np.abs(values) > _MAX_MAGNITUDE] = np.nan
        if self.nodata is not None and abs(self.nodata) <= _MAX_MAGNITUDE:
            values[values == self.nodata] = np.nan
        if self.valid_mask is not None:
            values[~self.valid_mask[rows, columns]] = np.nan
        return values


@dataclass(frozen=True)
class _Tail:
    """The samples above a fence. For the lower tail, all values are negated."""

    max_inlier: float
    outliers: _Floats
    has_cluster: bool  # Some 2×2 pixels are all outliers, which excludes hot pixels, rows and columns.


def _compute_range(masked: _MaskedSamples) -> tuple[float, float] | None:
    """Return the values that map to 0 and 255, or None if no sample is valid."""
    height, width = masked.samples.shape[:2]
    stride = math.ceil(math.sqrt(height * width / _STATISTICS_PIXEL_COUNT))
    grid = masked.get_values(slice(None, None, stride), slice(None, None, stride))
    values = grid[~np.isnan(grid)]
    if not values.size:  # The valid pixels, if any, lie between the grid's rows and columns.
        values = np.concatenate([block[~np.isnan(block)] for block in map(masked.get_values, masked.iterate_blocks())])
    if not values.size:
        return None
    # Rounding inward excludes at least one sample at each end, however small the image is.
    low, high = sorted(
        (
            float(np.percentile(values, _TAIL_PERCENT, method="higher")),
            float(np.percentile(values, 100 - _TAIL_PERCENT, method="lower")),
        )
    )
    neighbors = masked.get_values(slice(None, None, stride), slice(1, None, stride))
    differences = np.abs(grid[:, : neighbors.shape[1]].clip(low, high) - neighbors.clip(low, high))
    noise = float(np.nansum(differences, dtype=np.float64)) / max(1, int((~np.isnan(differences)).sum()))
    is_featureless = high - low <= _MAX_NOISE_RATIO * noise
    return (
        -_compute_upper_bound(masked, -1, -high, -low, is_featureless),
        _compute_upper_bound(masked, 1, low, high, is_featureless),
    )


def _compute_upper_bound(masked: _MaskedSamples, sign: int, low: float, high: float, is_featureless: bool) -> float:
    """Extend the percentile range [`low`, `high`] of `sign` × samples upward, to the value that maps to its end."""
    fence = high + _FENCE_MARGIN * (high - low)
    tail = _scan_tail(masked, sign, fence)
    if not tail.outliers.size:
        return tail.max_inlier
    if is_featureless and (tail.has_cluster or low == high):
        # The outliers are the image's only content. The median one maps to at least half of the range.
        median = float(np.percentile(tail.outliers, 50, method="lower"))
        return float(tail.outliers.max(where=tail.outliers <= low + 2 * (median - low), initial=median))
    if tail.has_cluster or (is_featureless and tail.outliers.size >= _MIN_SPARSE_OUTLIER_COUNT):
        return fence  # The outliers saturate, and the margin separates them from all other samples.
    return tail.max_inlier


def _scan_tail(masked: _MaskedSamples, sign: int, fence: float) -> _Tail:
    max_inlier = -math.inf
    outliers = []
    has_cluster = False
    for rows in masked.iterate_blocks():
        values = masked.get_values(slice(rows.start, rows.stop + 1))  # One more row, for clusters across blocks.
        values *= sign
        is_outlier = values > fence
        if is_outlier.any():
            row_count = rows.stop - rows.start
            outliers.append(values[:row_count][is_outlier[:row_count]])
            vertical_pairs = is_outlier[1:] & is_outlier[:-1]
            has_cluster |= bool((vertical_pairs[:, 1:] & vertical_pairs[:, :-1]).any())
            values[is_outlier] = np.nan
        max_inlier = float(np.fmax.reduce(values, axis=None, initial=max_inlier))
    return _Tail(max_inlier, np.concatenate(outliers) if outliers else np.empty(0), has_cluster)
