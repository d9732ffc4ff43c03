"""The metrics that `devit eval` reports."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from prototypes.annotations.splits import Split
from prototypes.annotations.structures import Annotations, get_class_key
from prototypes.evaluation.accumulator import ClassScore, MetricAccumulator
from prototypes.evaluation.intervals import estimate_proportion
from prototypes.evaluation.matching import IOU_50_INDEX, IOU_75_INDEX
from prototypes.evaluation.protocols import EvaluationSample

Metrics = dict[str, Any]
_METRIC_NAMES = ("ap", "ap50", "ap75", "precision", "recall", "f1")
_LVIS_FREQUENCIES = ("r", "c", "f")  # Rare, common and frequent classes.


def compute_metrics(
    samples: Iterable[EvaluationSample],
    ground_truth: Annotations,
    thresholds: Mapping[str, float],
    split: Split | None,
    masks: bool,
    multi_label: bool = False,
) -> Metrics:
    """Compute AP of all candidates, and precision, recall and F1 of the accepted detections.

    A class with accepted detections but no true objects has a precision and an F1 of 0, which count in the means. Its
    AP and recall are undefined: they are None, and are left out of the means, as in pycocotools.

    Args:
        samples: Each image's ground truth and candidates.
        ground_truth: The whole ground truth.
        thresholds: The threshold of each of the bank's classes.
        split: Adds the means of its base and novel classes.
        masks: Whether the candidates have masks. Mask metrics are added if all true objects have masks too.
        multi_label: Whether an object may be accepted under several classes.

    Returns:
        The metrics that `devit eval --json` prints, in [0, 1].

    Raises:
        UserError: The ground truth has no object of any of the bank's classes.
    """
    box_accumulator = MetricAccumulator(ground_truth, thresholds, multi_label=multi_label)
    mask_accumulator = None
    if masks and _has_all_masks(ground_truth, thresholds):
        mask_accumulator = MetricAccumulator(ground_truth, thresholds, masks=True, multi_label=multi_label)
    for sample in samples:
        box_accumulator.add(sample)
        if mask_accumulator is not None:
            mask_accumulator.add(sample)

    metrics = summarize_class_scores(dict(box_accumulator.compute_class_scores()), ground_truth, split)
    if mask_accumulator is not None:
        metrics["mask"] = summarize_class_scores(dict(mask_accumulator.compute_class_scores()), ground_truth, split)
    metrics["images"] = len(box_accumulator)
    metrics["not_in_bank"] = find_classes_not_in_bank(ground_truth, thresholds)
    return metrics


def summarize_class_scores(
    scores: Mapping[str, ClassScore], ground_truth: Annotations, split: Split | None = None
) -> Metrics:
    """Compute the metrics of each class, and their means.

    Args:
        scores: The score of each class, by name.
        ground_truth: If it has LVIS frequencies, the AP of each frequency group is added.
        split: Adds the means of its base and novel classes.

    Returns:
        The means, `per_class`, and `not_in_truth`: the accepted count of each class that has no true objects.
    """
    per_class = {name: _compute_class_metrics(score) | _describe_matches(score) for name, score in scores.items()}
    metrics: Metrics = _average_metrics(per_class, per_class)
    if split:
        metrics["base"] = _average_metrics(per_class, split.base)
        metrics["novel"] = _average_metrics(per_class, split.novel)
    if ground_truth.frequencies:
        for group in _LVIS_FREQUENCIES:
            class_names = [name for name, frequency in ground_truth.frequencies.items() if frequency == group]
            metrics[f"ap{group}"] = _average_metrics(per_class, class_names)["ap"]
    metrics["per_class"] = per_class
    metrics["not_in_truth"] = {name: score.accepted_count for name, score in scores.items() if not score.object_count}
    return metrics


def find_classes_not_in_bank(ground_truth: Annotations, class_names: Iterable[str]) -> list[str]:
    """List the classes that have objects in `ground_truth` but are not among the bank's `class_names`."""
    class_keys = set(map(get_class_key, class_names))
    return [name for name in ground_truth.count_objects() if get_class_key(name) not in class_keys]


def _has_all_masks(ground_truth: Annotations, class_names: Iterable[str]) -> bool:
    class_keys = set(map(get_class_key, class_names))
    instances = (instance for image in ground_truth.images for instance in image.instances)
    return all(instance.segmentation for instance in instances if get_class_key(instance.label) in class_keys)


def _compute_class_metrics(score: ClassScore) -> Metrics:
    if not score.object_count:
        return dict.fromkeys(_METRIC_NAMES) | {"precision": 0.0, "f1": 0.0}
    average_precisions = score.curves.mean(1)  # [len(IOU_THRESHOLDS)]
    return {
        "ap": float(average_precisions.mean()),
        "ap50": float(average_precisions[IOU_50_INDEX]),
        "ap75": float(average_precisions[IOU_75_INDEX]),
        "precision": score.true_positive_count / max(score.accepted_count, 1),
        "recall": score.true_positive_count / score.object_count,
        "f1": 2 * score.true_positive_count / (score.accepted_count + score.object_count),
    }


def _describe_matches(score: ClassScore) -> Metrics:
    """Return the counts behind precision and recall, and their 95% intervals for further images like these."""
    counts = score.image_counts
    precision = estimate_proportion(counts.true_positives, counts.accepted)
    recall = estimate_proportion(counts.true_positives, counts.objects)
    return {
        "objects": score.object_count,
        "accepted": score.accepted_count,
        "true_positives": score.true_positive_count,
        "precision_interval": None if precision.value is None else [precision.lower, precision.upper],
        "recall_interval": None if recall.value is None else [recall.lower, recall.upper],
    }


def _average_metrics(
    per_class: Mapping[str, Mapping[str, float | None]], class_names: Collection[str]
) -> dict[str, float | None]:
    """Average each metric over those of `class_names` for which it is defined; None if there are none."""
    class_keys = set(map(get_class_key, class_names))
    rows = [row for name, row in per_class.items() if get_class_key(name) in class_keys]
    means: dict[str, float | None] = {}
    for metric_name in _METRIC_NAMES:
        values = [value for row in rows if (value := row[metric_name]) is not None]
        means[metric_name] = float(np.mean(values)) if values else None
    return means
