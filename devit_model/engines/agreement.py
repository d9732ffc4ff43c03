"""Compare the detections of two ways to run a model."""

from collections.abc import Sequence

import torch

from devit_model.ops.vision import box_iou
from devit_model.structures.detections import DetectionBatch

_COMPARED_DETECTION_COUNT = 20  # For each image.
_MIN_IOU = 0.9
_MAX_SCORE_ERROR = 0.02


def compute_agreement(results: Sequence[DetectionBatch], other_results: Sequence[DetectionBatch]) -> float:
    """Compute the fraction of each side's best detections that the other side has too.

    Args:
        results: Each image's detections on the CPU, by descending score.
        other_results: The same for the same images.

    Returns:
        A value in [0, 1]. Detections match if they have the same class, and nearly the same box and score.
    """
    match_masks = []
    for detections, other_detections in zip(results, other_results, strict=True):
        is_match = box_iou(detections.boxes, other_detections.boxes) >= _MIN_IOU
        is_match &= detections.labels[:, None] == other_detections.labels
        is_match &= (detections.scores[:, None] - other_detections.scores).abs() <= _MAX_SCORE_ERROR
        match_masks += [is_match.any(dimension)[:_COMPARED_DETECTION_COUNT] for dimension in (0, 1)]
    is_matched = torch.cat(match_masks)
    return float(is_matched.float().mean()) if len(is_matched) else 1.0
