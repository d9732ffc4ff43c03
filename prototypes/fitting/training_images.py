"""The images from which the proposer's training samples are composed, and those samples."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from devit_model.models.labels import IGNORED
from devit_model.ops.boxes import get_box_sizes
from prototypes.support.samples import SupportSample

# A box is dropped if it has less than the first fraction of its area in a window, and ignored below the second.
_MIN_VISIBLE_FRACTION = 0.05
_MIN_LABELED_FRACTION = 0.55


@dataclass(frozen=True)
class TrainingImage:
    """An image or tile to sample from. Its tensors are on the CPU."""

    load_pixels: Callable[[], Tensor]  # Returns uint8 [3, height, width].
    boxes: Tensor  # [box_count, 4], in the range [0, 1]
    labels: Tensor  # [box_count]: a class index, IGNORED or NEGATIVE
    confidences: Tensor  # [box_count]: 1 for an annotation, and less for a pseudo-label
    complete: bool  # Whether everything outside the boxes is background.

    @classmethod
    def from_support_sample(cls, sample: SupportSample) -> TrainingImage:
        """Take the pixels and the boxes of `sample`."""
        confidences = torch.ones(len(sample.labels))
        return cls(sample.image.cpu, sample.normalized_boxes.cpu(), sample.labels.cpu(), confidences, sample.complete)

    def clip_targets(self, boxes: Tensor, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Clip `boxes`, which are this image's in any coordinates, to the xyxy `window`.

        Returns:
            The boxes that remain visible, their labels and their confidences.
        """
        clipped_boxes = boxes.clamp(window[:2].repeat(2), window[2:].repeat(2))
        visible_fractions = get_box_sizes(clipped_boxes).prod(1) / get_box_sizes(boxes).prod(1)
        labels = self.labels.where(visible_fractions > _MIN_LABELED_FRACTION, IGNORED)
        keep_mask = visible_fractions > _MIN_VISIBLE_FRACTION
        return clipped_boxes[keep_mask], labels[keep_mask], self.confidences[keep_mask]


@dataclass(frozen=True)
class MosaicSample:
    """One training image at the proposer's input size, with the fields of `TrainingImage`."""

    image: Tensor  # uint8 [3, size, size]
    boxes: Tensor
    labels: Tensor
    confidences: Tensor
