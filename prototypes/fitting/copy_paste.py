"""Copy-paste augmentation. A step costs the same with more objects in its image, and learns more from it."""

import random

import torch

from devit_model.models.labels import IGNORED
from devit_model.ops.boxes import compute_containment, get_box_sizes
from devit_model.transforms.augmentation import jitter_colors
from devit_model.transforms.dihedral import apply_dihedral_transform, transform_boxes
from devit_model.transforms.preprocessing import resize_image
from prototypes.fitting.training_images import MosaicSample, TrainingImage

# The context on each side of the object, so that the edges of the cutout do not reveal its box: a fraction of the
# object's size, and at least a fraction of the image's.
_MARGIN_FRACTION = 0.25
_MIN_MARGIN = 0.012
_MAX_CUTOUT_FRACTION = 0.6  # Of the mosaic's side. A larger cutout is not pasted.
_POSITION_COUNT = 12  # The random positions that are tried.
_MAX_OCCLUSION = 0.05  # Of the area of an annotated box.
_HIDDEN_OCCLUSION = 0.8  # An ignore region is dropped if the cutout covers this fraction of it.


def paste_object(
    mosaic: MosaicSample, source: TrainingImage, box_index: int, transform: int, zoom: float, rng: random.Random
) -> MosaicSample:
    """Paste a box of `source`, with its context, where it hides no annotated box.

    Args:
        mosaic: The target. Its image is changed in place.
        source: The image to copy from.
        box_index: The box in `source`.
        transform: The dihedral transform of the cutout.
        zoom: The scale of the cutout, relative to that at which `source` would fill the mosaic.
        rng: The source of the position and the color jitter.

    Returns:
        The mosaic with the boxes in the cutout, or unchanged if there is no room for it.
    """
    size = mosaic.image.shape[-1]
    box = source.boxes[box_index]
    margins = (_MARGIN_FRACTION * get_box_sizes(box)).clamp(min=_MIN_MARGIN)
    window = torch.cat([box[:2] - margins, box[2:] + margins]).clamp(0, 1)
    if zoom * get_box_sizes(window).max() > _MAX_CUTOUT_FRACTION:
        return mosaic
    pixels = source.load_pixels()
    extent = torch.tensor(pixels.shape[:0:-1] * 2)
    pixel_window = torch.cat([(window * extent)[:2].floor(), (window * extent)[2:].ceil()])
    x0, y0, x1, y1 = pixel_window.int().tolist()
    window = pixel_window / extent
    window_size = get_box_sizes(window)
    width, height = (zoom * size * window_size).round().clamp(1, size).int().tolist()
    cutout = apply_dihedral_transform(resize_image(pixels[:, y0:y1, x0:x1].contiguous(), height, width), transform)
    height, width = cutout.shape[1:]

    positions = [(rng.randint(0, size - width), rng.randint(0, size - height)) for _ in range(_POSITION_COUNT)]
    regions = torch.tensor([[x, y, x + width, y + height] for x, y in positions]) / size
    occlusions = compute_containment(mosaic.boxes, regions)  # [box_count, position_count]
    is_free = ~(occlusions[mosaic.labels != IGNORED] > _MAX_OCCLUSION).any(0)
    if not is_free.any():
        return mosaic
    position_index = int(is_free.nonzero()[0])
    x, y = positions[position_index]
    mosaic.image[:, y : y + height, x : x + width] = jitter_colors(cutout, rng)

    boxes, labels, confidences = source.clip_targets(source.boxes, window)
    boxes = transform_boxes((boxes - window[:2].repeat(2)) / window_size.repeat(2), transform)
    region = regions[position_index]
    boxes = boxes * get_box_sizes(region).repeat(2) + region[:2].repeat(2)
    keep_mask = occlusions[:, position_index] < _HIDDEN_OCCLUSION
    return MosaicSample(
        mosaic.image,
        torch.cat([mosaic.boxes[keep_mask], boxes]),
        torch.cat([mosaic.labels[keep_mask], labels]),
        torch.cat([mosaic.confidences[keep_mask], confidences]),
    )
