"""Select a bank's tile size from the sizes of its example objects."""

import torch
from torch import Tensor

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE
from devit_model.ops.boxes import compute_max_iou, get_box_sizes
from prototypes.bank.schema import TilingConfig
from prototypes.images.tensors import to_tensor
from prototypes.images.tiling import Tile, make_tile_pyramid
from prototypes.settings import MIN_TILE_SIZE
from prototypes.support.dataset import SupportImage, SupportSet
from prototypes.support.samples import ImageEncoder

# An object's size is the square root of its area. These are in pixels of the proposer's input (32 per patch).
_TINY_OBJECT_SIZE = 14  # Below this, tiling is always enabled.
_SMALL_OBJECT_SIZE = 24  # Below this, tiling is enabled if it improves the proposals.
_TARGET_OBJECT_SIZE = 36  # The size that small objects have in a tile.

_SIZE_QUANTILE = 0.25  # The quantile of the object sizes that is compared with the limits above.
_TILE_SIZE_STEP = 32
_MIN_IOU_GAIN = 0.05  # The gain in the best proposal's mean IoU that justifies the cost of tiling.
_MEASURED_IMAGE_COUNT = 200  # A larger support set is subsampled to about this size.
_MAX_TRIAL_IMAGE_COUNT = 6


def select_tiling_config(
    support_set: SupportSet, encoder: ImageEncoder, base_config: TilingConfig | None = None
) -> TilingConfig:
    """Enable tiling if a quarter of the objects are tiny, or are small and get better proposals in tiles.

    Args:
        support_set: The annotated images.
        encoder: The frozen backbone and proposer.
        base_config: That of a bank that is extended. Its tile size is kept, and its classes keep their sizes.

    Returns:
        The tile size, if any, with the sizes of the images and objects in full-resolution pixels.
    """
    input_size_parts = []
    pixel_size_parts = []
    label_parts = []
    image_indices = []
    max_image_side = 0
    for index in range(0, len(support_set), max(1, len(support_set) // _MEASURED_IMAGE_COUNT)):
        support_image = support_set[index]
        image = support_image.image
        decoded_height, decoded_width = image.pixels.shape[:2]
        box_sizes = get_box_sizes(torch.from_numpy(support_image.boxes))
        normalized_box_sizes = box_sizes / torch.tensor([decoded_width, decoded_height])
        input_size_parts.append(normalized_box_sizes.prod(1).sqrt() * OWL_IMAGE_SIZE)
        pixel_size_parts.append(input_size_parts[-1] / OWL_IMAGE_SIZE * (image.width * image.height) ** 0.5)
        label_parts.append(torch.from_numpy(support_image.labels))
        image_indices += [index] * len(support_image.labels)
        if len(support_image.labels):
            max_image_side = max(max_image_side, image.width, image.height)
    input_sizes = torch.cat(input_size_parts)  # [object_count], in the pixels of the proposer's input
    pixel_sizes = torch.cat(pixel_size_parts)  # [object_count], in the pixels of the full image
    labels = torch.cat(label_parts)

    object_sides = list(base_config.object_sides) if base_config else []
    for label in range(len(object_sides), len(support_set.classes)):
        class_sizes = pixel_sizes[labels == label] if label in labels else pixel_sizes
        object_sides.append(round(float(class_sizes.median()), 1))
    if base_config:
        image_side = max(base_config.image_side, max_image_side)
        return TilingConfig(tile=base_config.tile, image_side=image_side, object_sides=object_sides)

    tile_size: int | None = None
    quantile_size = input_sizes.quantile(_SIZE_QUANTILE)
    if quantile_size < _SMALL_OBJECT_SIZE:
        small_pixel_size = float(pixel_sizes[input_sizes <= quantile_size].median())
        step_count = round(small_pixel_size * OWL_IMAGE_SIZE / _TARGET_OBJECT_SIZE / _TILE_SIZE_STEP)
        tile_size = max(MIN_TILE_SIZE, _TILE_SIZE_STEP * step_count)
        if quantile_size >= _TINY_OBJECT_SIZE:
            small_indices = (input_sizes < _SMALL_OBJECT_SIZE).nonzero()[:, 0]
            trial_indices = list(dict.fromkeys(image_indices[index] for index in small_indices))
            iou_gains = [
                _measure_iou_gains(support_set[index], tile_size, encoder)
                for index in trial_indices[:_MAX_TRIAL_IMAGE_COUNT]
            ]
            if torch.cat(iou_gains).mean() < _MIN_IOU_GAIN:
                tile_size = None

    return TilingConfig(tile=tile_size, image_side=max_image_side, object_sides=object_sides)


def _measure_iou_gains(support_image: SupportImage, tile_size: int, encoder: ImageEncoder) -> Tensor:
    """For each object in the tile with the most objects, return its best proposal IoU there minus in the full image."""
    image = to_tensor(support_image.image)
    boxes = torch.from_numpy(support_image.boxes)
    height, width = image.shape[1:]
    tiles = make_tile_pyramid(height, width, round(tile_size * width / support_image.image.width))
    # Only the tiles of the finest level have no `min_object_size`.
    densest_tile = max(tiles, key=lambda tile: 0 if tile.min_object_size else int(tile.contains_boxes(boxes).sum()))
    tile_objects = boxes[densest_tile.contains_boxes(boxes)]

    def compute_best_ious(tile: Tile) -> Tensor:
        (image_features,) = encoder([tile.crop(image)])
        proposals = (image_features.proposals.boxes / image_features.get_box_scale(tile.height, tile.width)).cpu()
        return compute_max_iou(tile_objects, proposals + torch.tensor(tile.box[:2] * 2))

    return compute_best_ious(densest_tile) - compute_best_ious(tiles[-1])
