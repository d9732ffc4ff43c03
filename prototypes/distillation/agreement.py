"""Calibrate a student's thresholds against its teacher's labels on held-out images, and measure their agreement."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from devit_model.models.labels import IGNORED
from devit_model.ops.boxes import compute_max_iou
from devit_model.ops.vision import box_iou
from prototypes.evaluation.matching import IOU_50_BIT, IOU_THRESHOLDS, match_detections
from prototypes.fitting.training_images import TrainingImage
from prototypes.structures.acceptance import compute_accepted_mask
from prototypes.structures.detections import Detections

_THRESHOLD_GRID = torch.linspace(-4, 2, 121).sigmoid()
_PRIOR_OBJECT_COUNT = 15  # A class's F1 curve is smoothed with this many objects that behave like all classes together.
_SOFTMAX_TEMPERATURE = 0.02  # In F1. A threshold is the soft argmax, since a curve from few objects is noisy.


@dataclass(frozen=True)
class Agreement:
    """Counts at the selected thresholds. Each tensor has shape [class_count]."""

    thresholds: Tensor
    true_positive_counts: Tensor
    accepted_counts: Tensor
    object_counts: Tensor  # The teacher's labels.

    @property
    def precisions(self) -> Tensor:
        """NaN for a class without accepted detections."""
        return self.true_positive_counts / self.accepted_counts

    @property
    def recalls(self) -> Tensor:
        """NaN for a class without objects."""
        return self.true_positive_counts / self.object_counts

    @property
    def f1_scores(self) -> Tensor:
        """NaN for a class with neither objects nor accepted detections."""
        return 2 * self.true_positive_counts / (self.accepted_counts + self.object_counts)

    @property
    def mean_f1(self) -> float:
        """The mean F1 of the classes that have objects, or 0 if there are none."""
        return float(self.f1_scores[self.object_counts > 0].mean().nan_to_num())


def measure_agreement(images: Sequence[TrainingImage], candidates: Sequence[Detections], class_count: int) -> Agreement:
    """Select each class's threshold for the best F1 at IoU 0.5.

    Args:
        images: The held-out images with the teacher's labels. A detection on an ignore region does not count.
        candidates: The student's candidates in each image.
        class_count: The number of classes.

    Returns:
        The thresholds, and the counts at them.
    """
    # [class_count, threshold_count]
    true_positive_counts = torch.zeros(class_count, len(_THRESHOLD_GRID))
    accepted_counts = torch.zeros_like(true_positive_counts)
    object_counts = torch.zeros(class_count)
    for image, detections in zip(images, candidates, strict=True):
        scores, labels, is_true_positive = _match_candidates(image, detections)
        is_accepted = (scores[:, None] >= _THRESHOLD_GRID).float()
        accepted_counts.index_add_(0, labels, is_accepted)
        true_positive_counts.index_add_(0, labels, is_accepted * is_true_positive[:, None])
        object_counts += image.labels[image.labels >= 0].bincount(minlength=class_count)

    prior_weight = _PRIOR_OBJECT_COUNT / object_counts.sum().clamp(min=1)
    totals = accepted_counts + object_counts[:, None]
    smoothed_totals = totals + prior_weight * totals.sum(0)
    f1_curves = 2 * (true_positive_counts + prior_weight * true_positive_counts.sum(0)) / smoothed_totals.clamp(min=1)
    weights = (f1_curves / _SOFTMAX_TEMPERATURE).softmax(1)
    indices = (weights @ torch.arange(len(_THRESHOLD_GRID)).float()).round().long()
    rows = torch.arange(class_count)
    return Agreement(
        _THRESHOLD_GRID[indices], true_positive_counts[rows, indices], accepted_counts[rows, indices], object_counts
    )


def _match_candidates(image: TrainingImage, candidates: Detections) -> tuple[Tensor, Tensor, Tensor]:
    """Return the score, label and true-positive flag of each candidate that is its object's best, and not ignored."""
    class_indices = [candidates.classes.index(label) for label in candidates.labels]
    lowest_thresholds = [float(_THRESHOLD_GRID[0])] * len(candidates.classes)
    is_best_label = compute_accepted_mask(candidates.boxes, candidates.scores, class_indices, lowest_thresholds)
    labels = torch.from_numpy(np.array(class_indices, np.int64)[is_best_label])
    scores = torch.from_numpy(candidates.scores[is_best_label])
    boxes = torch.from_numpy(candidates.boxes[is_best_label]) / torch.tensor([candidates.width, candidates.height] * 2)

    is_object = image.labels >= 0
    ious = box_iou(boxes, image.boxes[is_object]).nan_to_num() * (labels[:, None] == image.labels[is_object])
    matches = match_detections(ious.double().numpy(), int(is_object.sum()))
    is_true_positive = torch.from_numpy(np.bitwise_and(matches.true_positive_bits, IOU_50_BIT) > 0)
    is_counted = is_true_positive | (compute_max_iou(boxes, image.boxes[image.labels == IGNORED]) < IOU_THRESHOLDS[0])
    return scores[is_counted], labels[is_counted], is_true_positive[is_counted]
