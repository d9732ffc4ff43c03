"""Split a large image into a pyramid of overlapping tiles, and merge the tiles' detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from devit_model.ops.boxes import compute_containment, get_box_centers, get_box_sizes
from devit_model.ops.suppression import NMS_IOU
from devit_model.ops.vision import batched_nms
from devit_model.structures.detections import DetectionBatch

TILE_STAGE = "Tiles"  # The name under which progress through an image's tiles is reported.

# These three are fractions or multiples of the tile size.
_MIN_OVERLAP = 0.25  # Between adjacent tiles.
_EDGE_MARGIN = 0.015  # A box this close to an interior edge may be truncated by it.
_MAX_UNSPLIT_LENGTH = 1.25  # A side of the image up to this length is not split.
# An object up to this fraction of the tile size lies wholly inside some tile. The factor 0.9 allows for inexact boxes.
_MAX_CONTAINED_SIZE = 0.9 * (_MIN_OVERLAP - 2 * _EDGE_MARGIN * _MAX_UNSPLIT_LENGTH)
_LEVEL_SCALE = 3  # The ratio of the tile sizes of consecutive pyramid levels.

_MIN_FRAGMENT_CONTAINMENT = 0.9  # The fraction of a fragment's area that lies inside the whole object's box.
_MIN_FRAGMENT_AREA_RATIO = 2  # The whole object's area over the fragment's.
_FRAGMENT_CHUNK_SIZE = 64  # Large boxes compared at once, which bounds memory.
_MIN_INDEXED_BOX_COUNT = 20_000  # With fewer boxes, scanning all of them costs less than importing SciPy.


@dataclass(frozen=True)
class Tile:
    """A rectangular region of an image."""

    box: tuple[int, int, int, int]  # x0, y0, x1, y1 in pixels of the image
    interior_edges: tuple[bool, bool, bool, bool] = (False,) * 4  # Which edges of `box` are not the image's border.
    min_object_size: float = 0.0  # In pixels. Smaller objects lie wholly inside some tile of a finer level.

    @property
    def width(self) -> int:
        return self.box[2] - self.box[0]

    @property
    def height(self) -> int:
        return self.box[3] - self.box[1]

    def crop(self, image: Tensor) -> Tensor:
        """Return a view of this tile's region of `image`, which has shape [..., height, width]."""
        left, top, right, bottom = self.box
        return image[..., top:bottom, left:right]

    def contains_boxes(self, boxes: Tensor) -> Tensor:
        """Test which boxes this tile is responsible for.

        Args:
            boxes: Corners in pixels of the image, shape [box_count, 4].

        Returns:
            Mask [box_count] of the boxes that no interior edge truncates, and whose longer side is at least
            `min_object_size`.
        """
        margins = (boxes - boxes.new_tensor(self.box)) * boxes.new_tensor([1, 1, -1, -1])  # [box_count, 4]
        is_near_edge = margins < _EDGE_MARGIN * max(self.width, self.height)
        is_truncated = (is_near_edge & torch.tensor(self.interior_edges, device=boxes.device)).any(1)
        return ~is_truncated & (get_box_sizes(boxes).amax(1) >= self.min_object_size)


def make_tile_pyramid(height: int, width: int, tile_size: int | None) -> list[Tile]:
    """Cover an image with tiles at several scales. Coarser levels detect the objects that finer tiles truncate.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.
        tile_size: The side of the finest tiles in pixels. None or 0 disables tiling.

    Returns:
        The tiles of each level, finest first. The last tile is always the whole image.
    """
    tiles = []
    min_object_size = 0.0
    while tile_size and max(height, width) > _MAX_UNSPLIT_LENGTH * tile_size:
        for top, bottom in _split_axis(height, tile_size):
            for left, right in _split_axis(width, tile_size):
                interior_edges = (left > 0, top > 0, right < width, bottom < height)
                tiles.append(Tile((left, top, right, bottom), interior_edges, min_object_size))
        min_object_size = _MAX_CONTAINED_SIZE * tile_size
        tile_size *= _LEVEL_SCALE
    return [*tiles, Tile((0, 0, width, height), min_object_size=min_object_size)]


def merge_tile_detections(
    tiles: Sequence[Tile], tile_detections: Sequence[DetectionBatch], thresholds: Tensor, tile_width: int | None = None
) -> DetectionBatch:
    """Merge the detections of a tile pyramid.

    NMS runs within one tile at a time, so it does not compare all pairs of boxes in the image.

    Args:
        tiles: The result of `make_tile_pyramid`. Any but the last may be left out.
        tile_detections: Each tile's detections, in pixels of that tile.
        thresholds: The score threshold of each class, shape [class_count].
        tile_width: The width of the finest tiles in pixels. The default is that of the first of `tiles`.

    Returns:
        The detections in pixels of the image, in order of descending score.
    """
    shifted_detections = [
        replace(detections, boxes=detections.boxes + detections.boxes.new_tensor(tile.box[:2] * 2))
        for tile, detections in zip(tiles, tile_detections, strict=True)
    ]
    if len(tiles) == 1:
        return shifted_detections[0]
    merged = DetectionBatch.concatenate(
        [
            detections[tile.contains_boxes(detections.boxes)]
            for tile, detections in zip(tiles, shifted_detections, strict=True)
        ]
    )
    keep_mask = torch.ones_like(merged.labels, dtype=torch.bool)
    box_index = _BoxIndex(merged.boxes, tiles[-1].box)
    for tile in tiles:
        indices = box_index.find_boxes(merged.boxes.new_tensor([tile.box]))
        indices = indices[keep_mask[indices] & tile.contains_boxes(merged.boxes[indices])]
        in_tile = merged[indices]
        keep_mask[indices] = False
        keep_mask[indices[batched_nms(in_tile.boxes, in_tile.scores, in_tile.labels, NMS_IOU)]] = True
    merged = merged[keep_mask]
    merged = merged[merged.scores.argsort(descending=True, stable=True)]
    return _remove_fragments(merged, _MIN_OVERLAP * (tile_width or tiles[0].width), thresholds)


class _BoxIndex:
    """A spatial index of the centers of `boxes` [box_count, 4], which are clamped to `bounds` if those are given."""

    def __init__(self, boxes: Tensor, bounds: tuple[int, int, int, int] | None = None) -> None:
        self._all_indices = torch.arange(len(boxes))
        self._tree = None
        if len(boxes) >= _MIN_INDEXED_BOX_COUNT:
            from scipy.spatial import KDTree

            centers = get_box_centers(boxes).numpy()
            self._tree = KDTree(centers.clip(bounds[:2], bounds[2:]) if bounds else centers)

    def find_boxes(self, regions: Tensor) -> Tensor:
        """Return sorted indices that include all boxes whose center lies in one of `regions` [region_count, 4]."""
        if self._tree is None:
            return self._all_indices
        radii = get_box_sizes(regions).amax(1) / 2 + 1
        matches = self._tree.query_ball_point(get_box_centers(regions).numpy(), radii.numpy(), p=np.inf)
        return torch.from_numpy(np.unique(np.concatenate([np.array(indices, np.int64) for indices in matches])))


def _split_axis(length: int, tile_size: int) -> list[tuple[int, int]]:
    """Return the start and end of evenly spaced, overlapping intervals that cover `length` pixels."""
    if length <= _MAX_UNSPLIT_LENGTH * tile_size:
        return [(0, length)]
    step_count = math.ceil((length - tile_size) / (tile_size * (1 - _MIN_OVERLAP)))
    starts = [round(step * (length - tile_size) / step_count) for step in range(step_count + 1)]
    return [(start, start + tile_size) for start in starts]


def _remove_fragments(detections: DetectionBatch, min_large_size: float, thresholds: Tensor) -> DetectionBatch:
    """Remove parts of large objects that a tile detected as whole objects.

    A fragment lies inside a box of the same class that has a higher score, reaches its threshold, and is longer than
    `min_large_size` pixels.
    """
    sizes = get_box_sizes(detections.boxes)  # [detection_count, 2]
    areas = sizes.prod(1)
    large_objects = detections[(detections.scores >= thresholds[detections.labels]) & (sizes.amax(1) > min_large_size)]
    is_fragment = torch.zeros_like(detections.labels, dtype=torch.bool)
    box_index = _BoxIndex(detections.boxes)
    for start in range(0, len(large_objects.labels), _FRAGMENT_CHUNK_SIZE):
        chunk = large_objects[start : start + _FRAGMENT_CHUNK_SIZE]
        for indices in box_index.find_boxes(chunk.boxes).split(_MIN_INDEXED_BOX_COUNT):
            nearby = detections[indices]
            # Each mask has shape [nearby_count, chunk_size].
            is_inside = compute_containment(nearby.boxes, chunk.boxes) > _MIN_FRAGMENT_CONTAINMENT
            is_smaller = _MIN_FRAGMENT_AREA_RATIO * areas[indices, None] < get_box_sizes(chunk.boxes).prod(1)
            is_same_class = nearby.labels[:, None] == chunk.labels
            has_lower_score = nearby.scores[:, None] < chunk.scores
            is_fragment[indices] |= (is_inside & is_smaller & is_same_class & has_lower_score).any(1)
    return detections[~is_fragment]
