"""Lower the scores of detections that are unlike any example, so that unrelated images get none.

Scores are computed in whitened spaces, which only rank regions within the examples' domain. Outside it they are
arbitrary, and can exceed the threshold of a class whose examples score low.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from devit_model.ops.boxes import compute_box_means, get_box_sizes
from devit_model.state_dicts import StateDict
from devit_model.structures.detections import DetectionBatch

# Keys in a bank's `fitted_state`. Each is optional, and has one row per class.
CLASS_CENTROIDS = "class_centroids"  # The mean raw feature of the examples.
MIN_SIMILARITIES = "min_similarities"  # The cosine similarity to that centroid below which a box is penalized.
MAX_AREA_FRACTIONS = "max_area_fractions"  # The largest fraction of its image that an example covers.

_LOGITS_PER_COSINE = 40
_FULL_IMAGE_FRACTION = 0.9  # A box that covers this fraction of the image is a box around the whole image.
_LARGE_EXAMPLE_FRACTION = 0.5  # The whole image matches an example of this size at IoU 0.5.


def compute_similarity_penalty(features: Tensor, boxes: Tensor, labels: Tensor, statistics: StateDict) -> Tensor:
    """Compute the penalty for boxes whose raw mean feature is far from their class's centroid.

    Args:
        features: Raw patch features, shape [..., rows, columns, width].
        boxes: In pixels of the resized image, shape [..., box_count, 4].
        labels: Class indices, shape [..., box_count].
        statistics: Contains `CLASS_CENTROIDS` and `MIN_SIMILARITIES`.

    Returns:
        The non-negative amount to subtract from each logit, shape [..., box_count].
    """
    similarities = F.cosine_similarity(compute_box_means(features, boxes), statistics[CLASS_CENTROIDS][labels], dim=-1)
    return _LOGITS_PER_COSINE * (statistics[MIN_SIMILARITIES][labels] - similarities).clamp(min=0)


def penalize_dissimilar_boxes(detections: DetectionBatch, features: Tensor, statistics: StateDict) -> DetectionBatch:
    """Apply `compute_similarity_penalty` to one image's detections.

    Args:
        detections: Detections in pixels of the resized image.
        features: The image's raw patch features, shape [rows, columns, width].
        statistics: The bank's tensors. Without `MIN_SIMILARITIES`, nothing changes.

    Returns:
        The detections, sorted by their new scores.
    """
    return _replace_scores(detections, compute_penalized_scores(detections, features, statistics))


def compute_penalized_scores(detections: DetectionBatch, features: Tensor, statistics: StateDict) -> Tensor:
    """Compute the new scores for `penalize_dissimilar_boxes`, whose arguments may here be padded batches."""
    if MIN_SIMILARITIES not in statistics:
        return detections.scores
    penalties = compute_similarity_penalty(features, detections.boxes, detections.labels, statistics)
    return (detections.scores.logit(1e-7) - penalties).sigmoid().where(detections.scores > 0, 0)


def penalize_full_image_boxes(detections: DetectionBatch, thresholds: Tensor, statistics: StateDict) -> DetectionBatch:
    """Move boxes around the whole image below their threshold, unless their class has an example of similar size.

    Args:
        detections: Detections with boxes normalized to [0, 1].
        thresholds: The threshold of each class.
        statistics: The bank's tensors. Without `MAX_AREA_FRACTIONS`, nothing changes.

    Returns:
        The detections, sorted by their new scores.
    """
    if MAX_AREA_FRACTIONS not in statistics:
        return detections
    covers_image = get_box_sizes(detections.boxes).prod(1) >= _FULL_IMAGE_FRACTION
    has_only_small_examples = statistics[MAX_AREA_FRACTIONS][detections.labels] < _LARGE_EXAMPLE_FRACTION
    lowered_scores = detections.scores * thresholds[detections.labels] / 2
    return _replace_scores(detections, lowered_scores.where(covers_image & has_only_small_examples, detections.scores))


def _replace_scores(detections: DetectionBatch, scores: Tensor) -> DetectionBatch:
    return replace(detections, scores=scores)[scores.argsort(descending=True, stable=True)]
