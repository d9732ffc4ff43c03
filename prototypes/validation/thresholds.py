"""Select each class's score threshold from the detections on held-out examples."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from prototypes.validation.results import ValidationDetections

logger = logging.getLogger("devit")

_CANDIDATE_COUNT = 200
_OFFSET_PRIOR_COUNT = 4  # A class's offset is shrunk toward 0, as if it had this many more average examples.

# The prior on the logits of objects is a normal distribution, which counts as this many held-out examples.
_PRIOR_EXAMPLE_COUNT = 4
_PRIOR_DEVIATION = 0.6
_KERNEL_WIDTH = 0.3  # Of the logistic kernel that smooths recall, relative to the deviation of the objects' logits.

# The annotated fraction of the objects is estimated at the threshold that retains this fraction of the maximum recall,
# where the true precision is assumed to have this value.
_CONFIDENT_RECALL_FRACTION = 0.4
_CONFIDENT_PRECISION = 0.9
_MIN_ANNOTATED_FRACTION = 0.3

# β² of the F-score is 2 up to this many examples, and then decays toward 1. The first few objects that users mark are
# clearer than the average, so the held-out optimum of F1 is too strict.
_CLEAR_EXAMPLE_COUNT = 10
_SOFT_ARGMAX_SHARPNESS = 3


def select_logit_thresholds(
    detections: ValidationDetections,
    target_precision: float | None = None,
    target_recall: float | None = None,
    prior_logit: float | None = None,
) -> Tensor:
    """Select one threshold for all classes, and add a per-class offset for how high that class's objects score.

    Args:
        detections: Held-out detections, with at least one true positive unless there is a `prior_logit` and no target.
        target_precision: Select the lowest threshold with this precision over all classes.
        target_recall: Select the highest threshold with this recall over all classes.
        prior_logit: The expected logit of an object, if the model's scale is known. It matters with few examples.

    Returns:
        The thresholds as logits, shape [class_count]. Without a target they maximize an estimated F-score. If a target
        is unreachable, a warning is logged, and the thresholds are those that come closest.
    """
    offsets = _compute_class_offsets(detections)
    detections = replace(detections, logits=detections.logits - offsets[detections.labels])
    if not (target_precision or target_recall):
        return offsets + _maximize_f_score(detections, prior_logit)

    true_positives = detections.true_positives
    candidates = _make_candidates(detections.logits[true_positives].tolist())
    accepted = detections.logits >= candidates[:, None]  # [candidate_count, detection_count]
    true_positive_counts = (accepted & true_positives).sum(1)
    if target_precision:
        precisions = true_positive_counts / accepted.sum(1).clamp(min=1)
        return offsets + candidates[_find_indices_at_target("precision", precisions, target_precision)[0]]
    assert target_recall
    recalls = true_positive_counts / detections.object_counts.sum()
    return offsets + candidates[_find_indices_at_target("recall", recalls, target_recall)[-1]]


def _make_candidates(object_logits: list[float]) -> Tensor:
    return torch.linspace(min(object_logits) - 2, max(object_logits), _CANDIDATE_COUNT)


def _maximize_f_score(detections: ValidationDetections, prior_logit: float | None) -> Tensor:
    """Return the logit threshold with the best F-score, if only some of the objects in the images are annotated.

    The annotated objects estimate the recall. With `accepted` detections among `objects`, the F-score is proportional
    to recall / (accepted + β² × objects), which does not require knowing which unmatched detections are correct.
    """
    true_positives = detections.true_positives
    object_logits = detections.logits[true_positives]
    held_out_count = int(detections.object_counts.sum())
    prior_count = 0 if prior_logit is None else _PRIOR_EXAMPLE_COUNT
    prior_range = [] if prior_logit is None else [prior_logit, prior_logit + 4 * _PRIOR_DEVIATION]
    candidates = _make_candidates([*object_logits.tolist(), *prior_range])

    squared_error = (object_logits - object_logits.mean()).square().sum() + _PRIOR_EXAMPLE_COUNT * _PRIOR_DEVIATION**2
    deviation = (squared_error / (len(object_logits) + _PRIOR_EXAMPLE_COUNT)).sqrt()
    recalled_counts = ((object_logits - candidates[:, None]) / (_KERNEL_WIDTH * deviation)).sigmoid().sum(1)
    if prior_logit is not None:
        recalled_counts += prior_count * torch.special.ndtr((prior_logit - candidates) / _PRIOR_DEVIATION)
    recalls = recalled_counts / (held_out_count + prior_count)

    # The only example of a class is not held out, but the other detections in its image are counted.
    annotated_count = held_out_count + int((detections.object_counts[detections.labels.unique()] == 0).sum())
    annotated_count = max(1, annotated_count)
    matched_counts = annotated_count * recalls
    is_unmatched = (detections.logits >= candidates[:, None]) & ~true_positives  # [candidate_count, detection_count]
    unconfirmed_counts = (is_unmatched & ~detections.confirmed_false_positives).sum(1)
    index = int((recalls >= _CONFIDENT_RECALL_FRACTION * recalls[0]).sum()) - 1
    matched_fraction = matched_counts[index] / (matched_counts[index] + unconfirmed_counts[index])
    object_count = annotated_count / (matched_fraction / _CONFIDENT_PRECISION).clamp(_MIN_ANNOTATED_FRACTION, 1)
    recall_weight = 1 + min(1, _CLEAR_EXAMPLE_COUNT / annotated_count)
    f_scores = recalls / (matched_counts + is_unmatched.sum(1) + recall_weight * object_count)
    # With few examples the argmax is mostly noise. A soft argmax is used instead, which more examples make sharper.
    weights = (f_scores.log() * _SOFT_ARGMAX_SHARPNESS * (annotated_count + prior_count) ** 0.5).softmax(0)
    return weights @ candidates


def _compute_class_offsets(detections: ValidationDetections) -> Tensor:
    """Return each class's mean true-positive logit relative to the overall mean, shrunk toward 0."""
    class_count = len(detections.object_counts)
    labels = detections.labels[detections.true_positives]
    logits = detections.logits[detections.true_positives]
    deviation_sums = torch.zeros(class_count).index_add_(0, labels, logits - logits.mean())
    return deviation_sums / (labels.bincount(minlength=class_count) + _OFFSET_PRIOR_COUNT)


def _find_indices_at_target(metric_name: str, values: Tensor, target: float) -> Tensor:
    """Return the indices of the `values` that reach `target` or, if none does, of their maximum."""
    max_value = values.max()
    if max_value < target:
        logger.warning(
            f"No threshold gives a {metric_name} of {target:g} on held-out examples; the maximum is {max_value:.2f}."
        )
    return (values >= max_value.clamp(max=target)).nonzero()[:, 0]
