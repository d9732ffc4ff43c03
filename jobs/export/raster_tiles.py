"""Cut a raster that no trainer can load into tiles, each with its share of the detections."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from jobs.output.tables import BOX_COLUMNS, set_column
from prototypes.images import rle
from prototypes.images.geometry import PixelBox, Rle
from prototypes.images.windows import WindowReader

DEFAULT_TILE_SIZE = 1024  # In pixels.
_MIN_VISIBLE_FRACTION = 0.2  # Of a box's area, for a tile to contain its visible part.


@dataclass(frozen=True)
class RasterTile:
    """The region `box` of a raster, its `pixels` [height, width, 3], and its `candidates` in those pixels."""

    box: PixelBox
    pixels: NDArray[np.uint8]
    candidates: pa.Table


def cut_raster(reader: WindowReader, candidates: pa.Table, tile_size: int) -> Iterator[RasterTile]:
    """Cut a raster into a grid of tiles that do not overlap.

    Args:
        reader: The raster.
        candidates: Its candidates, with the columns of `flatten_candidates`.
        tile_size: The maximum side of a tile in pixels. All tiles have the same size, to within one pixel.

    Yields:
        The tiles that have data, row by row. A box that crosses an edge is clipped.
    """
    x_edges = _compute_edges(reader.width, tile_size)
    y_edges = _compute_edges(reader.height, tile_size)
    boxes = np.column_stack([candidates[name].to_numpy() for name in BOX_COLUMNS])
    # Each has shape [candidate_count, 2]: the first and the last column or row of tiles that a box touches.
    column_ranges = np.searchsorted(x_edges[1:-1], boxes[:, 0::2], side="right").tolist()
    row_ranges = np.searchsorted(y_edges[1:-1], boxes[:, 1::2], side="right").tolist()
    indices_by_corner = defaultdict(list)
    for index, ((first_column, last_column), (first_row, last_row)) in enumerate(
        zip(column_ranges, row_ranges, strict=True)
    ):
        for top in y_edges[first_row : last_row + 1]:
            for left in x_edges[first_column : last_column + 1]:
                indices_by_corner[left, top].append(index)

    regions = [(left, top, right, bottom) for top, bottom in pairwise(y_edges) for left, right in pairwise(x_edges)]
    for region, window in zip(regions, reader.read_windows(regions), strict=True):
        if window:
            indices = np.array(indices_by_corner[region[:2]], np.int64)
            yield RasterTile(region, window.pixels, _clip_candidates(candidates.take(indices), boxes[indices], region))


def _compute_edges(length: int, tile_size: int) -> list[int]:
    tile_count = math.ceil(length / tile_size)
    return [index * length // tile_count for index in range(tile_count + 1)]


def _clip_candidates(candidates: pa.Table, boxes: NDArray[np.float32], region: PixelBox) -> pa.Table:
    """Convert `candidates`, whose corners are `boxes`, to pixels of `region`, and drop those that barely enter it."""
    left, top, right, bottom = region
    clipped = (boxes - [left, top] * 2).clip(0, [right - left, bottom - top] * 2).astype(np.float32)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    is_visible = (clipped[:, 2:] - clipped[:, :2]).prod(1) >= _MIN_VISIBLE_FRACTION * areas
    candidates = candidates.filter(is_visible)
    for name, coordinates in zip(BOX_COLUMNS, clipped[is_visible].T, strict=True):
        candidates = set_column(candidates, name, pa.array(coordinates))
    if "mask" in candidates.column_names:
        masks = [mask and _crop_mask(mask, region) for mask in candidates["mask"].to_pylist()]
        candidates = set_column(candidates, "mask", pa.array(masks, candidates["mask"].type))
    return candidates


def _crop_mask(mask: Rle, region: PixelBox) -> Rle:
    left, top, right, bottom = region
    window, window_left, window_top = rle.decode_window(mask)
    rows = slice(max(top - window_top, 0), max(bottom - window_top, 0))
    columns = slice(max(left - window_left, 0), max(right - window_left, 0))
    origin = (max(window_left - left, 0), max(window_top - top, 0))
    return rle.encode_window(window[rows, columns], *origin, bottom - top, right - left)
