"""Convert between binary masks, polygons and COCO's run-length encoding (RLE).

Every RLE that this module returns is compressed, with `counts` as a string.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools import mask as coco_mask

from prototypes.images.geometry import Box, Rle, Segmentation

_MIN_POLYGON_LENGTH = 6  # Three points, each x and y.
# A compressed run length is a sequence of characters, each with five bits of it, the least significant first.
_FIRST_CHARACTER = 48
_BITS_PER_CHARACTER = 5
_VALUE_MASK = 0x1F
_SIGN_BIT = 0x10
_CONTINUATION_BIT = 0x20

warnings.filterwarnings("ignore", message="__array__ implementation", module="pycocotools")


def to_rle(segmentation: Segmentation, width: int, height: int) -> Rle:
    """Convert any COCO `segmentation` to a compressed RLE. Polygons are rasterized at `width` × `height` pixels."""
    if isinstance(segmentation, list):
        polygons = [polygon for polygon in segmentation if len(polygon) >= _MIN_POLYGON_LENGTH]
        empty_polygon = [0.0] * _MIN_POLYGON_LENGTH
        return _decode_counts(coco_mask.merge(coco_mask.frPyObjects(polygons or [empty_polygon], height, width)))
    if isinstance(segmentation["counts"], list):
        return _decode_counts(coco_mask.frPyObjects(segmentation, *segmentation["size"]))
    return segmentation


def encode_mask(mask: NDArray[np.bool_]) -> Rle:
    """Encode a binary `mask` of shape [height, width]."""
    return _decode_counts(coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8)))


def encode_window(window: ArrayLike, left: int, top: int, height: int, width: int) -> Rle:
    """Encode a mask that is empty outside a window, in time proportional to the window's area.

    Args:
        window: The binary mask inside the window, shape [window_height, window_width].
        left: The window's first column in the image.
        top: The window's first row in the image.
        height: The image height in pixels.
        width: The image width in pixels.

    Returns:
        The mask of the whole image.
    """
    columns, rows = np.nonzero(np.asarray(window).T)
    indices = (columns + left) * height + rows + top  # Column-major, as in COCO.
    run_starts = indices[np.diff(indices, prepend=-2) > 1]
    run_ends = indices[np.diff(indices, append=height * width + 1) > 1] + 1
    return _encode_runs(run_starts, run_ends, height, width)


def encode_box(box: Box, height: int, width: int) -> Rle:
    """Encode a mask that fills `box` in an image of `height` × `width` pixels, in time proportional to its width."""
    left, top, right, bottom = map(round, box)
    column_starts = np.arange(left, right) * height
    return _encode_runs(column_starts + top, column_starts + bottom, height, width)


def decode_window(rle: Rle) -> tuple[NDArray[np.bool_], int, int]:
    """Decode the bounding box of a compressed `rle`, without allocating the whole image.

    Returns:
        The arguments `window`, `left` and `top` of `encode_window`. The window of an empty mask has no pixels.
    """
    height = rle["size"][0]
    offsets = np.cumsum(_decompress_counts(rle["counts"]))
    run_ends = offsets[1::2]
    run_starts = offsets[0::2][: len(run_ends)]
    is_nonempty = run_ends > run_starts
    if not is_nonempty.any():
        return np.zeros((0, 0), np.bool_), 0, 0
    first_columns, first_rows = np.divmod(run_starts[is_nonempty], height)
    last_columns, last_rows = np.divmod(run_ends[is_nonempty] - 1, height)
    spans_columns = (last_columns > first_columns).any()  # Such a run touches the last row and the first.
    left = int(first_columns[0])
    top = 0 if spans_columns else int(first_rows.min())
    window_height = height if spans_columns else int(last_rows.max()) + 1 - top
    window_width = int(last_columns[-1]) + 1 - left
    steps = np.zeros(window_width * window_height + 1, np.int8)
    steps[(first_columns - left) * window_height + first_rows - top] += 1
    steps[(last_columns - left) * window_height + last_rows - top + 1] -= 1
    return steps[:-1].cumsum(dtype=np.int8).view(np.bool_).reshape(window_width, window_height).T, left, top


def decode_mask(rle: Rle) -> NDArray[np.bool_]:
    """Decode a compressed `rle` to a binary mask of shape [height, width]."""
    return coco_mask.decode(rle).astype(bool)


def resize_rle(rle: Rle, width: int, height: int) -> Rle:
    """Resize a compressed `rle` to `width` × `height` pixels, with nearest-neighbor interpolation."""
    if list(rle["size"]) == [height, width]:
        return rle
    window, left, top = decode_window(rle)
    rows, new_top = _resample_interval(top, window.shape[0], rle["size"][0], height)
    columns, new_left = _resample_interval(left, window.shape[1], rle["size"][1], width)
    return encode_window(window[np.ix_(rows, columns)], new_left, new_top, height, width)


def compute_bounds(segmentation: Segmentation) -> Box:
    """Compute the bounding box of `segmentation`, in its own pixels. An empty one gives all zeros."""
    if isinstance(segmentation, list):
        x_values = [x for polygon in segmentation for x in polygon[0::2]] or [0.0]
        y_values = [y for polygon in segmentation for y in polygon[1::2]] or [0.0]
        return min(x_values), min(y_values), max(x_values), max(y_values)
    x, y, width, height = coco_mask.toBbox(to_rle(segmentation, 0, 0)).tolist()
    return x, y, x + width, y + height


def _resample_interval(start: int, length: int, old_size: int, new_size: int) -> tuple[NDArray[np.int64], int]:
    """Return the nearest offset from `start` for each new pixel in the interval, and the first such pixel's index."""
    offsets = (2 * np.arange(new_size) + 1) * old_size // (2 * new_size) - start
    first_index, end_index = offsets.searchsorted([0, length]).tolist()
    return offsets[first_index:end_index], first_index


def _encode_runs(starts: NDArray[np.int64], ends: NDArray[np.int64], height: int, width: int) -> Rle:
    """Encode the foreground runs from the column-major offsets `starts` to the exclusive `ends`."""
    counts = np.diff(np.stack([starts, ends], 1).flatten(), prepend=0, append=height * width).tolist()
    return to_rle({"size": [height, width], "counts": counts if counts[-1] else counts[:-1]}, width, height)


def _decompress_counts(text: str) -> NDArray[np.int64]:
    """Parse the run lengths of a compressed RLE. pycocotools can only decode them to a full-size mask."""
    characters = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - _FIRST_CHARACTER
    ends = np.flatnonzero(characters & _CONTINUATION_BIT == 0) + 1
    lengths = np.diff(ends, prepend=0)
    shifts = _BITS_PER_CHARACTER * (np.arange(len(characters)) - np.repeat(ends - lengths, lengths))
    counts = np.add.reduceat((characters & _VALUE_MASK) << shifts, ends - lengths)
    counts -= (characters[ends - 1] & _SIGN_BIT > 0) * (1 << _BITS_PER_CHARACTER * lengths)
    # From the fourth on, a count is stored as its difference from the one two before it.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def _decode_counts(rle: Rle) -> Rle:
    """Convert the `counts` of pycocotools from bytes to a string, which JSON can hold."""
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}
