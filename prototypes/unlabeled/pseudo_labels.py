"""Combine an image's annotations and a teacher's candidates into training targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from devit_model.models.labels import IGNORED, NEGATIVE
from devit_model.ops.boxes import compute_max_iou
from prototypes.structures.acceptance import compute_accepted_mask, get_class_indices
from prototypes.structures.detections import Detections
from prototypes.support.dataset import SupportImage

# A candidate's margin is its logit minus that of its class's threshold.
_MIN_LABEL_MARGIN = 0.15  # From this margin on, an accepted candidate is a pseudo-label.
_MIN_IGNORED_MARGIN = -0.7  # From this margin on, any other candidate may be an object, so it is not background.
_CONFIDENCE_OFFSET = 0.7  # A pseudo-label's confidence is the sigmoid of its margin plus this.
_SAME_OBJECT_IOU = 0.3
_LOGIT_EPSILON = 1e-6


@dataclass(frozen=True)
class Targets:
    """The boxes of one image. Everything outside them is background."""

    boxes: Tensor  # [box_count, 4], in the range [0, 1]
    labels: Tensor  # [box_count]: a class index, IGNORED or NEGATIVE
    confidences: Tensor  # [box_count]

    def __getitem__(self, mask: Tensor) -> Targets:
        return Targets(self.boxes[mask], self.labels[mask], self.confidences[mask])

    def add_ignore_regions(self, other: Targets) -> Targets:
        """Return a copy in which each box of `other` is an ignore region, unless it is on one of these boxes."""
        regions = other[compute_max_iou(other.boxes, self.boxes) < _SAME_OBJECT_IOU]
        return Targets(
            torch.cat([self.boxes, regions.boxes]),
            torch.cat([self.labels, torch.full_like(regions.labels, IGNORED)]),
            torch.cat([self.confidences, regions.confidences]),
        )


def make_human_targets(boxes: Tensor, labels: Sequence[int]) -> Targets:
    """Create targets with full confidence from normalized `boxes` [box_count, 4] and their `labels`."""
    return Targets(boxes.float().reshape(-1, 4), torch.tensor(labels, dtype=torch.long), torch.ones(len(labels)))


def convert_support_image(image: SupportImage, class_indices: Sequence[int]) -> Targets:
    """Create the targets of an annotated `image`. `class_indices` maps its labels to those of the student."""
    height, width = image.image.pixels.shape[:2]
    boxes = torch.cat([torch.from_numpy(array) for array in (image.boxes, image.negatives, image.crowds)])
    labels = [class_indices[label] for label in image.labels]
    labels += [NEGATIVE] * len(image.negatives) + [IGNORED] * len(image.crowds)
    return make_human_targets(boxes / torch.tensor([width, height] * 2), labels)


def make_pseudo_labels(candidates: Detections, thresholds: Mapping[str, float]) -> Targets:
    """Apply `select_pseudo_labels` to all `candidates` of an image. `thresholds` is in the order of the labels."""
    boxes = torch.tensor(candidates.boxes) / torch.tensor([candidates.width, candidates.height] * 2)
    labels = torch.tensor(get_class_indices(candidates.labels, thresholds), dtype=torch.long)
    return select_pseudo_labels(boxes, torch.tensor(candidates.scores), labels, torch.tensor([*thresholds.values()]))


def select_pseudo_labels(boxes: Tensor, scores: Tensor, labels: Tensor, thresholds: Tensor) -> Targets:
    """Turn a teacher's clearly accepted candidates into labels, and those near their threshold into ignore regions.

    Args:
        boxes: The candidates of one image, normalized, shape [candidate_count, 4].
        scores: Shape [candidate_count].
        labels: Class indices, shape [candidate_count].
        thresholds: The teacher's score thresholds, shape [class_count].

    Returns:
        The targets.
    """
    is_accepted = compute_accepted_mask(boxes.numpy(), scores.numpy(), labels.numpy(), thresholds.tolist())
    margins = scores.logit(_LOGIT_EPSILON) - thresholds.logit(_LOGIT_EPSILON)[labels]
    targets = Targets(boxes, labels, (margins + _CONFIDENCE_OFFSET).sigmoid())
    is_label = torch.from_numpy(is_accepted) & (margins >= _MIN_LABEL_MARGIN)
    return targets[is_label].add_ignore_regions(targets[~is_label & (margins >= _MIN_IGNORED_MARGIN)])
