"""Accumulate the matches of many images into precision-recall curves and counts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from devit_model.errors import UserError
from prototypes.annotations.structures import Annotations, get_class_key
from prototypes.evaluation.average_precision import compute_precision_curves
from prototypes.evaluation.intervals import MatchCounts
from prototypes.evaluation.matching import UNMATCHED, match_detections, unpack_threshold_bits
from prototypes.evaluation.protocols import EvaluationSample, MatchResult, match_sample

_COCO_MAX_DETECTIONS = 100  # Per image and class. It limits only AP, not the counts of accepted detections.
_MAX_LISTED_CLASSES = 5  # In an error message.


@dataclass(frozen=True)
class ClassScore:
    """The evaluation of one class."""

    curves: NDArray[np.float64]  # [len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS)]: interpolated precision
    image_counts: MatchCounts  # Of the images that have an object or an accepted detection of the class.

    @property
    def true_positive_count(self) -> int:
        """The number of accepted detections that match an object at IoU 0.5."""
        return int(self.image_counts.true_positives.sum())

    @property
    def accepted_count(self) -> int:
        """The number of accepted detections."""
        return int(self.image_counts.accepted.sum())

    @property
    def object_count(self) -> int:
        """The number of ground-truth objects."""
        return int(self.image_counts.objects.sum())


class _ImageMatches(NamedTuple):
    """The fields of `MatchResult` that AP needs, and the nonzero rows of its `count_matches`."""

    labels: NDArray[np.int32]
    scores: NDArray[np.float64]
    true_positive_bits: NDArray[np.uint16]
    ignored_bits: NDArray[np.uint16]
    counted_labels: NDArray[np.int64]
    counts: NDArray[np.int32]  # [len(counted_labels), 3]


class MetricAccumulator:
    """Evaluates a stream of images, keeping 16 bytes per candidate. Its length is the number of images added."""

    def __init__(
        self, ground_truth: Annotations, thresholds: Mapping[str, float], masks: bool = False, multi_label: bool = False
    ) -> None:
        """Start an evaluation.

        Args:
            ground_truth: The annotations of all images. If any lists absent classes, the LVIS protocol is used.
            thresholds: The threshold of each class to evaluate, by name.
            masks: Match by mask IoU instead of box IoU.
            multi_label: Whether an object may be accepted under several classes.

        Raises:
            UserError: `ground_truth` has no object of any class in `thresholds`.
        """
        self._class_names = list(thresholds)
        self._class_indices = {get_class_key(name): index for index, name in enumerate(thresholds)}
        if self._class_indices.keys().isdisjoint(map(get_class_key, ground_truth.count_objects())):
            listed_names = ", ".join(self._class_names[:_MAX_LISTED_CLASSES])
            raise UserError(f"{ground_truth.source}: has no objects of the bank's classes ({listed_names})")
        self._thresholds = list(thresholds.values())
        self._masks = masks
        self._multi_label = multi_label
        self._federated = any(image.absent is not None for image in ground_truth.images)
        self._image_indices = {image.name: index for index, image in enumerate(ground_truth.images)}
        self._indexed_matches: list[tuple[int, _ImageMatches]] = []

    def __len__(self) -> int:
        return len(self._indexed_matches)

    def add(self, sample: EvaluationSample) -> MatchResult:
        """Match the candidates of `sample`, add them to the totals, and return the matches."""
        result = match_sample(
            sample, self._class_indices, self._thresholds, self._multi_label, self._federated, self._masks
        )
        counts = result.count_matches(len(self._class_names))
        counted_labels = np.flatnonzero(counts.any(1))
        matches = _ImageMatches(
            result.labels,
            result.scores,
            result.true_positive_bits,
            result.ignored_bits,
            counted_labels,
            counts[counted_labels],
        )
        self._indexed_matches.append((self._image_indices.get(sample.ground_truth.name, 0), matches))
        return result

    def compute_class_scores(self) -> Iterator[tuple[str, ClassScore]]:
        """Yield the name and the score of each class that has objects or accepted detections.

        Candidates with equal scores rank in the ground truth's order of images, whatever order they were added in.
        """
        image_matches = [matches for _, matches in sorted(self._indexed_matches, key=lambda item: item[0])]
        matches = _ImageMatches(*map(np.concatenate, zip(*image_matches, strict=True)))
        image_indices = np.repeat(np.arange(len(image_matches)), [len(image.labels) for image in image_matches])
        class_count = len(self._class_names)
        count_indices_by_class = _group_indices_by_label(matches.counted_labels, class_count)

        for label, indices in enumerate(_group_indices_by_label(matches.labels, class_count)):
            if not len(count_indices_by_class[label]):
                continue
            image_counts = MatchCounts(*matches.counts[count_indices_by_class[label]].T)
            if not self._federated:
                ranks_in_image = np.arange(len(indices)) - image_indices[indices].searchsorted(image_indices[indices])
                indices = indices[ranks_in_image < _COCO_MAX_DETECTIONS]
            indices = indices[np.argsort(-matches.scores[indices], kind="stable")]
            curves = compute_precision_curves(
                unpack_threshold_bits(matches.true_positive_bits[indices]),
                int(image_counts.objects.sum()),
                interpolate=True,
                ignored_mask=unpack_threshold_bits(matches.ignored_bits[indices]),
            )
            yield self._class_names[label], ClassScore(curves, image_counts)

    def count_confusions(self, result: MatchResult) -> Counter[tuple[str | None, str | None]]:
        """Count one image's entries of the confusion matrix, at IoU 0.5.

        True positives keep their objects. The remaining detections and objects are then matched regardless of class.

        Args:
            result: The return value of `add`.

        Returns:
            The count of each pair (true class, accepted class). None stands for no object, or no detection.
        """
        object_indices = result.accepted.object_indices.copy()
        is_unmatched = object_indices == UNMATCHED
        remaining_ious = result.accepted.ious[is_unmatched]
        remaining_ious[:, object_indices[~is_unmatched]] = 0
        object_count = len(result.object_labels)
        object_indices[is_unmatched] = match_detections(remaining_ious, object_count).object_indices

        true_names = [self._class_names[label] for label in result.object_labels]
        confusions: Counter[tuple[str | None, str | None]] = Counter(
            (None if object_index == UNMATCHED else true_names[object_index], self._class_names[label])
            for object_index, label in zip(object_indices, result.accepted.labels, strict=True)
        )
        missed_indices = set(range(object_count)) - set(object_indices.tolist())
        confusions.update((true_names[object_index], None) for object_index in missed_indices)
        return confusions


def _group_indices_by_label(labels: NDArray[np.integer], class_count: int) -> list[NDArray[np.int64]]:
    """Return, for each class, the ascending indices at which `labels` has it."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, labels[order].searchsorted(np.arange(1, class_count)))
