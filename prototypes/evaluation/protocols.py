"""Match one image's candidates to its ground truth, by the COCO protocol or the federated LVIS protocol."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from prototypes.annotations.structures import AnnotatedImage, Instance, get_class_key
from prototypes.evaluation.matching import IOU_50_BIT, UNMATCHED, Matches, match_detections
from prototypes.images import rle
from prototypes.structures.acceptance import UNKNOWN_CLASS, compute_accepted_mask

_LVIS_MAX_DETECTIONS = 300  # Per image, over all classes.
_get_cached_class_key = lru_cache(2**16)(get_class_key)


@dataclass(frozen=True)
class EvaluationSample:
    """An image's ground truth and candidates."""

    ground_truth: AnnotatedImage
    size: tuple[int, int]  # The width and height that the candidates refer to.
    # As `Detections.records` returns them, in order of descending score. If they have the key `accepted`, as those
    # of an output directory do, it takes precedence over the thresholds.
    candidates: list[dict[str, Any]]


@dataclass(frozen=True)
class AcceptedMatches:
    """An image's accepted detections, matched at IoU 0.5. Detections that the protocol ignores are left out."""

    labels: NDArray[np.int32]  # [detection_count]
    object_indices: NDArray[np.int64]  # [detection_count]: the matched object, or `UNMATCHED` for a false positive
    ious: NDArray[np.float64]  # [detection_count, object_count], regardless of class


@dataclass(frozen=True)
class MatchResult:
    """The matches of an image's candidates. In a bit set, bit n stands for `IOU_THRESHOLDS[n]`."""

    labels: NDArray[np.int32]  # [candidate_count], like the next three
    scores: NDArray[np.float64]
    true_positive_bits: NDArray[np.uint16]
    ignored_bits: NDArray[np.uint16]  # The thresholds at which the candidate is neither a true nor a false positive.
    object_labels: NDArray[np.int32]  # [object_count], without crowd regions
    accepted: AcceptedMatches

    def count_matches(self, class_count: int) -> NDArray[np.int32]:
        """Count the true positives, the accepted detections and the objects of each class, shape [class_count, 3]."""
        accepted = self.accepted
        label_arrays = (accepted.labels[accepted.object_indices != UNMATCHED], accepted.labels, self.object_labels)
        return np.stack([np.bincount(labels, minlength=class_count) for labels in label_arrays], 1, dtype=np.int32)


def match_sample(
    sample: EvaluationSample,
    class_indices: Mapping[str, int],
    thresholds: Sequence[float],
    multi_label: bool,
    federated: bool = False,
    masks: bool = False,
) -> MatchResult:
    """Match an image's candidates, and separately its accepted detections, to the ground truth.

    Args:
        sample: The ground truth and the candidates.
        class_indices: The index of each class to evaluate, by `get_class_key`.
        thresholds: The threshold of each class, by index.
        multi_label: Whether an object may be accepted under several classes.
        federated: Use the LVIS protocol instead of COCO's.
        masks: Match by mask IoU instead of box IoU.

    Returns:
        The matches, in order of descending score.
    """

    def get_labels(class_names: Iterable[str]) -> NDArray[np.int32]:
        keys = map(_get_cached_class_key, class_names)
        return np.array([class_indices.get(key, UNKNOWN_CLASS) for key in keys], np.int32)

    ground_truth = sample.ground_truth
    instances = [
        instance for instance in ground_truth.instances if _get_cached_class_key(instance.label) in class_indices
    ]
    instances.sort(key=lambda instance: instance.crowd)
    true_labels = get_labels(instance.label for instance in instances)
    object_count = sum(not instance.crowd for instance in instances)
    labels = get_labels(candidate["label"] for candidate in sample.candidates)
    scores = np.array([candidate["score"] for candidate in sample.candidates], np.float64)
    # Acceptance comes before the protocol's filters, so that it equals that of the stored detections.
    if sample.candidates and "accepted" in sample.candidates[0]:
        accepted_mask = np.array([candidate["accepted"] for candidate in sample.candidates])
    else:
        boxes = [candidate["box"] for candidate in sample.candidates]
        accepted_mask = compute_accepted_mask(boxes, scores, labels, thresholds, multi_label=multi_label)

    evaluated_mask = labels != UNKNOWN_CLASS
    if federated:
        # A class is evaluated only on the images where it is known to be present or absent.
        evaluated_mask &= np.isin(labels, np.concatenate([true_labels, get_labels(ground_truth.absent or ())]))
        evaluated_mask[_LVIS_MAX_DETECTIONS:] = False
    incomplete_labels = get_labels(ground_truth.incomplete if federated else ())
    indices = np.flatnonzero(evaluated_mask)
    indices = indices[np.argsort(-scores[indices], kind="stable")]
    labels = labels[indices]
    ious = _compute_ious([sample.candidates[index] for index in indices], instances, sample, masks)

    def match_rows(rows: NDArray[np.int64]) -> Matches:
        matches = match_detections(ious[rows] * (labels[rows, None] == true_labels), object_count)
        # Where a class is not annotated exhaustively, an unmatched detection may be an unannotated object.
        is_incomplete = np.isin(labels[rows], incomplete_labels)
        matches.ignored_bits[is_incomplete] = ~matches.true_positive_bits[is_incomplete]
        return matches

    candidate_matches = match_rows(np.arange(len(indices)))
    # A suppressed candidate must not take an object from an accepted one, so these are matched separately.
    accepted_rows = np.flatnonzero(accepted_mask[indices])
    accepted_matches = match_rows(accepted_rows)
    is_counted = accepted_matches.ignored_bits & IOU_50_BIT == 0
    counted_rows = accepted_rows[is_counted]
    return MatchResult(
        labels=labels,
        scores=scores[indices],
        true_positive_bits=candidate_matches.true_positive_bits,
        ignored_bits=candidate_matches.ignored_bits,
        object_labels=true_labels[:object_count],
        accepted=AcceptedMatches(
            labels[counted_rows], accepted_matches.object_indices[is_counted], ious[counted_rows, :object_count]
        ),
    )


def _compute_ious(
    candidates: Sequence[Mapping[str, Any]], instances: Sequence[Instance], sample: EvaluationSample, masks: bool
) -> NDArray[np.float64]:
    """Return the IoUs [candidate_count, instance_count]; for a crowd region, the covered fraction of the candidate.

    The ground truth may have been annotated on a resized copy, so it is scaled to `sample.size`.
    """
    if not (candidates and instances):
        return np.zeros((len(candidates), len(instances)))
    width, height = sample.size
    annotated_width, annotated_height = sample.ground_truth.size or sample.size
    x_scale = width / annotated_width
    y_scale = height / annotated_height
    crowd_flags = [int(instance.crowd) for instance in instances]
    if masks:
        segmentations = [instance.scale(x_scale, y_scale).segmentation or [] for instance in instances]
        true_masks = [
            rle.resize_rle(rle.to_rle(segmentation, width, height), width, height) for segmentation in segmentations
        ]
        return coco_mask.iou([candidate["mask"] for candidate in candidates], true_masks, crowd_flags)
    boxes = np.array([candidate["box"] for candidate in candidates], np.float64)
    true_boxes = np.array([instance.box for instance in instances]) * ([x_scale, y_scale] * 2)
    return coco_mask.iou(_convert_to_xywh(boxes), _convert_to_xywh(true_boxes), crowd_flags)


def _convert_to_xywh(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
