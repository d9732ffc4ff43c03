"""Type aliases for the boxes and masks of annotations. This module has no dependencies."""

from typing import Any

Box = tuple[float, float, float, float]  # x0, y0, x1, y1
PixelBox = tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive
Rle = dict[str, Any]  # COCO's run-length encoding: {"size": [height, width], "counts": ...}
Segmentation = list[list[float]] | Rle  # COCO's polygons, each [x, y, x, y, ...], or an RLE.
