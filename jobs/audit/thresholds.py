"""Select each class's threshold on the corrected random sample of a run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from devit_model.errors import UserError
from jobs.audit.sample import CONFIRMATION_ADVICE, load_sample
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import get_class_key
from prototypes.evaluation.matching import IOU_50_BIT
from prototypes.evaluation.protocols import EvaluationSample, MatchResult, match_sample
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import Url
from prototypes.storage.schema import Record
from prototypes.structures.acceptance import SAME_OBJECT_IOU, compute_accepted_mask, get_class_indices
from prototypes.structures.boxes import compute_box_iou

log = logging.getLogger("devit")

_MIN_OBJECT_COUNT = 5  # A class with fewer objects in the sample keeps its threshold.
_MAX_ITERATIONS = 4
_MAX_LISTED_CLASSES = 10
_THRESHOLD_GRID = np.arange(1001) / 1000
_SHARPNESS = 5  # The soft argmax raises F1 to this multiple of the square root of the number of objects.
_PRIOR_SCALE = 0.05  # In units of score.
_DECIMAL_COUNT = 4  # A threshold is rounded to this, unless that changes what it accepts in the sample.


class _Targets(Record):
    target_precision: float | None = Field(gt=0, le=1)
    target_recall: float | None = Field(gt=0, le=1)

    @property
    def has_target(self) -> bool:
        return bool(self.target_precision or self.target_recall)


def select_thresholds(
    out: Url,
    *,
    target_precision: float | None = None,
    target_recall: float | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, float]:
    """Select each class's threshold on the audit's sample: for the best F1, or to reach a target there.

    Args:
        out: The output directory of `label`, with a corrected random sample.
        target_precision: Select the threshold with the highest recall at this precision.
        target_recall: Select the highest threshold with this recall.
        progress: Receives progress updates.

    Returns:
        Thresholds by class name, for `rethreshold`. A class is omitted, with a warning, if the sample has fewer than
        five of its objects, or if no threshold reaches the target.

    Raises:
        UserError: A target is invalid, the sample is missing or has many skipped images, or every class is omitted.

    >>> rethreshold("labels", select_thresholds("labels", target_precision=0.9))
    """
    targets = validate_settings(_Targets, {"target_precision": target_precision, "target_recall": target_recall})
    if targets.target_precision and targets.target_recall:
        raise UserError("one threshold cannot be set for both; give --target-precision or --target-recall")
    output = OutputDirectory.open(out)
    sample = load_sample(output, progress)
    if not sample.is_representative:
        raise UserError(
            f"{output.root}: {sample.skipped_count} sampled images have no correction; {CONFIRMATION_ADVICE}"
        )

    thresholds = output.run.thresholds
    selected: dict[str, float] = {}
    # A class's threshold decides which candidates of other classes it suppresses, so a target needs iteration.
    for _ in range(_MAX_ITERATIONS if targets.has_target else 1):
        results = [
            _match_eligible_candidates(image, thresholds | selected, output.run.settings.multi_label)
            for is_corrected, image in sample.iterate_images()
            if is_corrected
        ]
        previous = selected
        selected, omissions = _select_class_thresholds(results, thresholds, targets)
        if selected == previous:
            break

    notes = [f"{reason}: {_list_names(names)}" for reason, names in omissions.items() if names]
    if not selected:
        raise UserError(f"{output.root}: no threshold can be selected. {'. '.join(notes)}")
    for note in notes:
        log.warning(f"Thresholds are unchanged. {note}")
    return selected


def _match_eligible_candidates(
    image: EvaluationSample, thresholds: Mapping[str, float], multi_label: bool
) -> MatchResult:
    """Match the candidates that no other class suppresses at `thresholds`, whatever their own class's threshold."""
    candidates = image.candidates
    boxes = np.array([candidate["box"] for candidate in candidates]).reshape(-1, 4)
    scores = np.array([candidate["score"] for candidate in candidates])
    labels = np.array(get_class_indices([candidate["label"] for candidate in candidates], thresholds), np.int64)
    is_eligible = np.ones(len(candidates), bool)
    if not multi_label:
        is_accepted = compute_accepted_mask(boxes, scores, labels, list(thresholds.values()))
        is_suppressed_by = compute_box_iou(boxes[:, None], boxes[is_accepted]) >= SAME_OBJECT_IOU
        is_suppressed_by &= (labels[:, None] != labels[is_accepted]) & (scores[:, None] <= scores[is_accepted])
        is_eligible = is_accepted | ~is_suppressed_by.any(1)
    class_indices = {get_class_key(name): index for index, name in enumerate(thresholds)}
    eligible_image = replace(image, candidates=list(compress(candidates, is_eligible)))
    return match_sample(eligible_image, class_indices, list(thresholds.values()), multi_label)


def _select_class_thresholds(
    results: Sequence[MatchResult], thresholds: Mapping[str, float], targets: _Targets
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Return the selected thresholds, and the omitted classes by reason."""
    labels = np.concatenate([result.labels for result in results])
    scores = np.concatenate([result.scores for result in results])
    is_true_positive = np.concatenate([result.true_positive_bits for result in results]) & IOU_50_BIT != 0
    is_counted = np.concatenate([result.ignored_bits for result in results]) & IOU_50_BIT == 0
    object_labels = np.concatenate([result.object_labels for result in results])
    object_counts = np.bincount(object_labels, minlength=len(thresholds)).tolist()

    selected = {}
    rare_names = []
    unreachable_names = []
    for label, (name, object_count) in enumerate(zip(thresholds, object_counts, strict=True)):
        if object_count < _MIN_OBJECT_COUNT:
            rare_names.append(name)
            continue
        mask = (labels == label) & is_counted
        if not is_true_positive[mask].any():
            threshold = None
        elif targets.has_target:
            threshold = _select_for_target(scores[mask], is_true_positive[mask], object_count, targets)
        else:
            threshold = _select_for_f1(scores[mask], is_true_positive[mask], object_count, thresholds[name])
        if threshold is None:
            unreachable_names.append(name)
        else:
            selected[name] = threshold
    reason = "No threshold reaches the target for" if targets.has_target else "No candidate is correct for"
    return selected, {
        f"The sample has fewer than {_MIN_OBJECT_COUNT} objects of": rare_names,
        reason: unreachable_names,
    }


def _select_for_f1(
    scores: NDArray[np.float64], is_true_positive: NDArray[np.bool_], object_count: int, current_threshold: float
) -> float:
    """Select one class's threshold for F1, from its candidates, shape [candidate_count], of which one is correct.

    On a few dozen objects, the argmax is mostly noise, and often worse on other images than `current_threshold`. This
    is therefore the median of a soft argmax, which more objects make sharper, under a Cauchy prior around that value.
    """
    accepted_counts = len(scores) - np.sort(scores).searchsorted(_THRESHOLD_GRID)
    true_positive_counts = is_true_positive.sum() - np.sort(scores[is_true_positive]).searchsorted(_THRESHOLD_GRID)
    f1_scores = 2 * true_positive_counts / (accepted_counts + object_count)
    likelihoods = (f1_scores / f1_scores.max()) ** (_SHARPNESS * np.sqrt(object_count))
    cumulative_weights = np.cumsum(likelihoods / (1 + ((_THRESHOLD_GRID - current_threshold) / _PRIOR_SCALE) ** 2))
    return float(_THRESHOLD_GRID[cumulative_weights.searchsorted(cumulative_weights[-1] / 2)])


def _select_for_target(
    scores: NDArray[np.float64], is_true_positive: NDArray[np.bool_], object_count: int, targets: _Targets
) -> float | None:
    """Select one class's threshold from its candidates, shape [candidate_count]. None if none reaches the target."""
    negated_scores, score_indices = np.unique(-scores, return_inverse=True)
    distinct_scores = -negated_scores  # Descending.
    true_positive_counts = np.bincount(score_indices, is_true_positive).cumsum()
    if targets.target_precision:
        precisions = true_positive_counts / np.bincount(score_indices).cumsum()
        objectives = true_positive_counts * (precisions >= targets.target_precision)
    else:
        assert targets.target_recall
        objectives = (true_positive_counts / object_count >= targets.target_recall).astype(np.float64)
    if not objectives.any():
        return None

    index = int(objectives.argmax())  # Of equal objectives, the highest threshold.
    min_accepted_score = float(distinct_scores[index])
    if index + 1 == len(distinct_scores):  # The sample says nothing about lower scores.
        return min_accepted_score
    max_rejected_score = float(distinct_scores[index + 1])
    midpoint = (min_accepted_score + max_rejected_score) / 2
    rounded = round(midpoint, _DECIMAL_COUNT)
    return rounded if max_rejected_score < rounded <= min_accepted_score else midpoint


def _list_names(names: list[str]) -> str:
    remaining_count = len(names) - _MAX_LISTED_CLASSES
    return ", ".join(names[:_MAX_LISTED_CLASSES]) + (f" and {remaining_count:,} more" if remaining_count > 0 else "")
