"""Decide whether to tile an image that is much larger than the bank's examples.

Such an image shows either a similar scene at a higher resolution, which needs no tiles, or a larger area at the
examples' resolution, which does.
"""

from collections.abc import Sequence

from torch import Tensor

from devit_model.ops.boxes import get_box_centers, get_box_sizes
from devit_model.structures.detections import DetectionBatch
from prototypes.bank.schema import TilingConfig
from prototypes.images.tiling import Tile, make_tile_pyramid
from prototypes.inference.tile_detector import TileDetector
from prototypes.settings import MIN_TILE_SIZE

_MIN_IMAGE_SCALE = 1.9  # An image is a candidate for tiling from this multiple of the examples' longest side.
_PROBE_TILE_COUNT = 3
_MAX_PROBE_OBJECT_SCALE = 2  # Only boxes below this multiple of their class's example size select the probe tiles.
_MIN_PROBE_DETECTION_RATIO = 0.5  # Of the probe tiles' accepted detections to the whole image's in the same regions.


def select_tile_size(
    detections: DetectionBatch, tiling_config: TilingConfig, tile_detector: TileDetector
) -> int | None:
    """Select the tile size of one image. Only for a large image with small objects does this run the model.

    Args:
        detections: The candidates of the whole image, with boxes in full-size pixels.
        tiling_config: The sizes of the bank's example images and objects.
        tile_detector: Runs the model on a few probe tiles of the image.

    Returns:
        The examples' image size in pixels if the probe tiles of that size detect enough objects; otherwise None.
    """
    image = tile_detector.image
    engine = tile_detector.engine
    tile_size = max(tiling_config.image_side, MIN_TILE_SIZE)
    longest_side = max(image.width, image.height)
    if longest_side < _MIN_IMAGE_SCALE * max(tile_size, engine.config.max_size):
        return None

    boxes = detections.boxes
    accepted_mask = _reaches_threshold(detections, engine.thresholds)
    example_sizes = boxes.new_tensor(tiling_config.object_sides)[detections.labels]
    object_scales = get_box_sizes(boxes).prod(1).sqrt() / example_sizes
    # The objects have grown with the image if their scale is geometrically closer to the image's scale than to 1.
    if accepted_mask.any() and object_scales[accepted_mask].median() > (longest_side / tile_size) ** 0.5:
        return None

    pyramid = make_tile_pyramid(image.height, image.width, tile_size)
    finest_tiles = [tile for tile in pyramid if not tile.min_object_size]
    is_small = object_scales < _MAX_PROBE_OBJECT_SCALE
    probe_tiles = _select_probe_tiles(finest_tiles, boxes[is_small], detections.scores[is_small])
    probe_results = tile_detector.detect(probe_tiles)
    tiled_count = sum(int(_reaches_threshold(result, engine.thresholds).sum()) for result in probe_results)
    untiled_count = sum(int(tile.contains_boxes(boxes[accepted_mask]).sum()) for tile in probe_tiles)
    return tile_size if tiled_count > _MIN_PROBE_DETECTION_RATIO * untiled_count else None


def _reaches_threshold(detections: DetectionBatch, thresholds: Tensor) -> Tensor:
    return detections.scores >= thresholds[detections.labels]


def _select_probe_tiles(tiles: Sequence[Tile], boxes: Tensor, scores: Tensor) -> list[Tile]:
    """Select the tiles with the highest total score of the boxes that are centered in them."""
    center_boxes = get_box_centers(boxes).repeat(1, 2)  # [box_count, 4], of zero size
    return sorted(tiles, key=lambda tile: -float(scores[tile.contains_boxes(center_boxes)].sum()))[:_PROBE_TILE_COUNT]
