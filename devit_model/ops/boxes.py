"""Box geometry, IoU, and pooling over boxes.

A box is x0, y0, x1, y1. A shape that starts with "..." may have a leading batch dimension.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.backends.device import make_constant
from devit_model.backends.onednn import batched_linear
from devit_model.constants import PATCH_SIZE
from devit_model.ops.vision import box_iou, roi_align


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the width and height [..., box_count, 2] of `boxes` [..., box_count, 4]."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centers(boxes: Tensor) -> Tensor:
    """Return the center x and y [box_count, 2] of `boxes` [box_count, 4]."""
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def clip_boxes(boxes: Tensor, height: float, width: float) -> Tensor:
    """Clip `boxes` [..., 4] to an image of `height` × `width`."""
    return clip_to_bounds(boxes, make_constant([width, height] * 2, boxes.device).to(boxes.dtype))


def clip_to_bounds(boxes: Tensor, bounds: Tensor) -> Tensor:
    """Clip `boxes` [..., 4] to their images, whose width, height, width and height are `bounds` [..., 4]."""
    return boxes.clamp(min=0).minimum(bounds)


def flip_boxes_horizontally(boxes: Tensor, width: float) -> Tensor:
    """Mirror `boxes` [box_count, 4] left to right in an image that is `width` wide."""
    flipped_boxes = boxes[:, [2, 1, 0, 3]]
    flipped_boxes[:, 0::2] = width - flipped_boxes[:, 0::2]
    return flipped_boxes


def expand_boxes(boxes: Tensor, ratio: float, min_margin: float = 0.0) -> Tensor:
    """Add the same margin to all four sides of each box (DE-ViT, Eq. 7).

    Args:
        boxes: Shape [box_count, 4].
        ratio: The margin, as a fraction of the box's shorter side.
        min_margin: Lower bound of the margin, in the units of `boxes`.

    Returns:
        Shape [box_count, 4], not clipped to the image.
    """
    margins = (ratio * get_box_sizes(boxes).amin(1, keepdim=True)).clamp(min=min_margin)
    return torch.cat([boxes[:, :2] - margins, boxes[:, 2:] + margins], 1)


def to_region_coordinates(boxes: Tensor, regions: Tensor) -> Tensor:
    """Normalize `boxes` so that the box in the same row of `regions` spans [0, 1]. Both are [box_count, 4]."""
    return (boxes - regions[:, :2].repeat(1, 2)) / get_box_sizes(regions).clamp(min=1e-6).repeat(1, 2)


def from_region_coordinates(boxes: Tensor, regions: Tensor) -> Tensor:
    """Invert `to_region_coordinates`: convert the normalized `boxes` to the units of `regions`."""
    return regions[:, :2].repeat(1, 2) + boxes * get_box_sizes(regions).repeat(1, 2)


def compute_max_iou(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Compute the maximum IoU [box_count] of each of `boxes` with `other_boxes`, or 0 if `other_boxes` is empty."""
    return F.pad(box_iou(boxes, other_boxes).nan_to_num(), (0, 1)).amax(1)


def compute_paired_iou(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Compute the IoU [..., box_count] of each of `boxes` with the box in the same row of `other_boxes`."""
    intersections = _compute_intersection_areas(boxes, other_boxes)
    unions = get_box_sizes(boxes).prod(-1) + get_box_sizes(other_boxes).prod(-1) - intersections
    return intersections / unions.clamp(min=1e-9)


def compute_containment(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Compute the fraction of each box's area that lies inside each other box (intersection over area).

    Args:
        boxes: Shape [..., box_count, 4].
        other_boxes: Shape [..., other_count, 4].

    Returns:
        Shape [..., box_count, other_count].
    """
    boxes = boxes[..., None, :]
    intersections = _compute_intersection_areas(boxes, other_boxes[..., None, :, :])
    return intersections / get_box_sizes(boxes).prod(-1).clamp(min=1e-6)


def _compute_intersection_areas(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    top_left = boxes[..., :2].maximum(other_boxes[..., :2])
    bottom_right = boxes[..., 2:].minimum(other_boxes[..., 2:])
    return (bottom_right - top_left).clamp(min=0).prod(-1)


def compute_cell_coverage(boxes: Tensor, row_count: int, column_count: int) -> Tensor:
    """Compute the fraction of each grid cell that lies inside each box.

    Args:
        boxes: In units of cells, shape [..., box_count, 4].
        row_count: Height of the grid.
        column_count: Width of the grid.

    Returns:
        Shape [..., box_count, row_count, column_count].
    """

    def compute_axis_coverage(starts: Tensor, ends: Tensor, cell_count: int) -> Tensor:
        cell_starts = torch.arange(cell_count, device=boxes.device)
        return (ends[..., None] - cell_starts).clamp(0, 1) - (starts[..., None] - cell_starts).clamp(0, 1)

    x0, y0, x1, y1 = boxes.unbind(-1)
    row_coverage = compute_axis_coverage(y0, y1, row_count)
    column_coverage = compute_axis_coverage(x0, x1, column_count)
    return row_coverage[..., None] * column_coverage[..., None, :]


def rasterize_boxes(boxes: Tensor, regions: Tensor, size: int, soft: bool) -> Tensor:
    """Draw each box as a mask on a grid that spans its region (DE-ViT, Eq. 8).

    Args:
        boxes: Shape [box_count, 4].
        regions: One for each box, in the same units, shape [box_count, 4].
        size: The side of the grid in cells.
        soft: If true, a cell's value is the fraction of it inside the box. Otherwise it is 1 if its center is inside.

    Returns:
        Shape [box_count, 1, size, size].
    """
    grid_boxes = to_region_coordinates(boxes, regions) * size
    if soft:
        return compute_cell_coverage(grid_boxes, size, size)[:, None]
    cell_centers = torch.arange(size, device=boxes.device) + 0.5
    # [box_count, 2 (x, y), size]
    is_inside = (grid_boxes[:, :2, None] <= cell_centers) & (cell_centers <= grid_boxes[:, 2:, None])
    return (is_inside[:, 1, :, None] & is_inside[:, 0, None]).float()[:, None]


def pool_regions(
    feature_maps: Tensor, boxes: Tensor, size: int, map_indices: Tensor | None = None, stride: float = PATCH_SIZE
) -> Tensor:
    """Apply RoIAlign in float32.

    Args:
        feature_maps: Shape [map_count, channels, rows, columns].
        boxes: In pixels, shape [box_count, 4].
        size: The side of the output in cells.
        map_indices: The feature map of each box, shape [box_count]. Default: the first map.
        stride: Pixels per cell of `feature_maps`.

    Returns:
        Shape [box_count, channels, size, size].
    """
    index_column = boxes.new_zeros(len(boxes)) if map_indices is None else map_indices.to(boxes.dtype)
    rois = torch.cat([index_column[:, None], boxes], 1)
    return roi_align(feature_maps.float(), rois, (size, size), 1 / stride, aligned=True)


def compute_box_means(features: Tensor, boxes: Tensor) -> Tensor:
    """Average patch features over each box, weighting a patch by the fraction of it inside the box.

    Args:
        features: Shape [..., rows, columns, width].
        boxes: In pixels, shape [..., box_count, 4].

    Returns:
        float32, shape [..., box_count, width].
    """
    return compute_weighted_means(features, compute_cell_coverage(boxes / PATCH_SIZE, *features.shape[-3:-1]))


def compute_weighted_means(features: Tensor, weights: Tensor) -> Tensor:
    """Compute weighted averages of patch features.

    Args:
        features: Shape [..., rows, columns, width].
        weights: Non-negative, shape [..., region_count, rows, columns].

    Returns:
        float32, shape [..., region_count, width].
    """
    weights = weights.flatten(-2)  # [..., region_count, patch_count]
    features = features.flatten(-3, -2).float().mT.contiguous()  # [..., width, patch_count]
    return batched_linear(weights, features) / weights.sum(-1, keepdim=True).clamp(min=1e-9)
