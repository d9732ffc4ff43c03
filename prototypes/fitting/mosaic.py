"""Sample training images for the proposer: augmented images, alone or in a 2×2 mosaic, with pasted objects."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from devit_model.models.labels import IGNORED, NEGATIVE
from devit_model.transforms.augmentation import jitter_colors
from devit_model.transforms.dihedral import apply_dihedral_transform, transform_boxes
from devit_model.transforms.preprocessing import FILL_VALUE, resize_image
from prototypes.fitting.copy_paste import paste_object
from prototypes.fitting.training_images import MosaicSample, TrainingImage

_MOSAIC_PROBABILITY = 0.5
_CENTER_RANGE = (0.36, 0.64)  # Of the point where the four cells meet, as a fraction of the canvas.
_PASTED_OBJECT_COUNT = 6  # Attempts. An object that finds no free space is omitted.
_MAX_LOG_ZOOM = 0.4
_MAX_LOG_STRETCH = 0.15
_MAX_ANCHOR_RATIO = 1.1  # The zoom is reduced until the anchor box is at most this multiple of its cell.

_Cell = tuple[int, int, int, int]  # (x0, y0, x1, y1) on the canvas


_Anchor = tuple[TrainingImage, int | None]  # A box index, or None for a random point in an image without objects.


class MosaicSampler:
    """Fills each cell with the surroundings of an anchor box. All classes, and negatives, are equally frequent anchors.

    Args:
        datasets: Pairs of a sampling weight and training images. Each cell is drawn from one of them.
        transforms: The dihedral transforms to sample from.
        size: The side of the result, in pixels.
    """

    def __init__(
        self, datasets: Sequence[tuple[float, Sequence[TrainingImage]]], transforms: Sequence[int], size: int
    ) -> None:
        self.size = size
        self._transforms = transforms
        self._anchor_groups: list[list[_Anchor]] = []
        self._group_weights: list[float] = []
        for weight, images in datasets:
            groups = _group_anchors(images)
            self._anchor_groups += groups
            self._group_weights += [weight / len(groups) for _ in groups]

    def sample(self, rng: random.Random) -> MosaicSample:
        """Sample one training image with `rng`."""
        size = self.size
        cells = [(0, 0, size, size)]
        if rng.random() < _MOSAIC_PROBABILITY:
            x = round(size * rng.uniform(*_CENTER_RANGE))
            y = round(size * rng.uniform(*_CENTER_RANGE))
            cells = [(0, 0, x, y), (x, 0, size, y), (0, y, x, size), (x, y, size, size)]
        canvas = torch.full((3, size, size), FILL_VALUE, dtype=torch.uint8)
        boxes, labels, confidences = zip(*(self._fill_cell(canvas, cell, rng) for cell in cells), strict=True)
        mosaic = MosaicSample(canvas, torch.cat(boxes) / size, torch.cat(labels), torch.cat(confidences))
        for _ in range(_PASTED_OBJECT_COUNT):
            source, box_index = self._sample_anchor(rng)
            if box_index is not None:
                mosaic = paste_object(mosaic, source, box_index, rng.choice(self._transforms), _sample_zoom(rng), rng)
        return mosaic

    def _sample_anchor(self, rng: random.Random) -> _Anchor:
        (anchors,) = rng.choices(self._anchor_groups, self._group_weights)
        return rng.choice(anchors)

    def _fill_cell(self, canvas: Tensor, cell: _Cell, rng: random.Random) -> tuple[Tensor, Tensor, Tensor]:
        """Draw an augmented image into `cell`, and return its boxes in canvas pixels, labels and confidences."""
        cell_x0, cell_y0, cell_x1, cell_y1 = cell
        cell_width = cell_x1 - cell_x0
        cell_height = cell_y1 - cell_y0
        source, anchor_index = self._sample_anchor(rng)
        transform = rng.choice(self._transforms)
        normalized_boxes = transform_boxes(source.boxes, transform)
        anchor = [rng.random(), rng.random()] * 2 if anchor_index is None else normalized_boxes[anchor_index].tolist()
        anchor_x0, anchor_y0, anchor_x1, anchor_y1 = anchor

        zoomed_side = self.size * _sample_zoom(rng)
        stretch = math.exp(rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH))
        stretched_width = zoomed_side * stretch
        stretched_height = zoomed_side / stretch
        reduction = max(
            1,
            stretched_width * (anchor_x1 - anchor_x0) / (_MAX_ANCHOR_RATIO * cell_width),
            stretched_height * (anchor_y1 - anchor_y0) / (_MAX_ANCHOR_RATIO * cell_height),
        )
        width = int(stretched_width / reduction)
        height = int(stretched_height / reduction)
        x = _sample_offset(anchor_x0, anchor_x1, width, cell_width, rng)
        y = _sample_offset(anchor_y0, anchor_y1, height, cell_height, rng)

        image = resize_image(apply_dihedral_transform(source.load_pixels(), transform).contiguous(), height, width)
        window = image[:, max(y, 0) : y + cell_height, max(x, 0) : x + cell_width]
        left = cell_x0 + max(-x, 0)
        top = cell_y0 + max(-y, 0)
        canvas[:, top : top + window.shape[1], left : left + window.shape[2]] = jitter_colors(window, rng)

        boxes = normalized_boxes * torch.tensor([width, height] * 2) + torch.tensor([cell_x0 - x, cell_y0 - y] * 2)
        return source.clip_targets(boxes, torch.tensor(cell))


def _group_anchors(images: Sequence[TrainingImage]) -> list[list[_Anchor]]:
    """List the anchors of each class that occurs in `images`, and those of negatives and of empty images."""
    anchors_by_label: dict[int, list[_Anchor]] = defaultdict(list)
    for image in images:
        for index, label in enumerate(image.labels.tolist()):
            if label != IGNORED:
                anchors_by_label[label].append((image, index))
        if image.complete and not (image.labels >= 0).any():
            anchors_by_label[NEGATIVE].append((image, None))
    return list(anchors_by_label.values())


def _sample_zoom(rng: random.Random) -> float:
    return math.exp(rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM))


def _sample_offset(
    anchor_start: float, anchor_end: float, image_length: int, cell_length: int, rng: random.Random
) -> int:
    """Sample the cell's position in the zoomed image along one axis, such that the cell contains the anchor.

    The anchor's coordinates are in the range [0, 1]. The result is negative if the image is smaller than the cell.
    """
    offset = rng.uniform(anchor_end * image_length - cell_length, anchor_start * image_length)
    excess_length = image_length - cell_length
    return int(min(max(offset, min(0, excess_length)), max(0, excess_length)))
