"""Estimate precision, recall and the number of objects of each class, and the sample size for a given interval."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from jobs.audit.sample import AuditSample, load_sample
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import get_class_key
from prototypes.evaluation.intervals import (
    Estimate,
    MatchCounts,
    compute_effective_size,
    compute_proportion_interval,
    estimate_object_count,
    estimate_proportion,
)
from prototypes.evaluation.protocols import match_sample
from prototypes.evaluation.requirements import QualityRequirements
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import Url

DEFAULT_WIDTH = 0.2

type AuditResult = dict[str, Any]


class _AuditSettings(QualityRequirements):
    width: float = Field(gt=0, le=1)


@dataclass(frozen=True)
class _ClassSample:
    """The matches of one class, or of all classes together, and the population that they were drawn from."""

    counts: MatchCounts
    population_size: int
    population_accepted_count: int

    def list_proportions(self) -> dict[str, tuple[NDArray[np.integer], float]]:
        """Return the trials of precision and of recall, each with its sampling fraction."""
        counts = self.counts
        return {
            "precision": (counts.accepted, int(counts.accepted.sum()) / max(self.population_accepted_count, 1)),
            "recall": (counts.objects, len(counts.objects) / self.population_size),
        }

    def compute_estimates(self) -> dict[str, Estimate]:
        """Estimate `precision`, `recall` and `count`."""
        estimates = {
            name: estimate_proportion(self.counts.true_positives, trials, sampling_fraction)
            for name, (trials, sampling_fraction) in self.list_proportions().items()
        }
        count = estimate_object_count(self.counts, self.population_size, self.population_accepted_count)
        return estimates | {"count": count}

    def count_required_images(self, width: float) -> int | None:
        """Project how many more images narrow precision and recall to `width`. None if the sample shows neither."""
        image_counts = [
            self._count_images_for_proportion(trials, sampling_fraction, width)
            for trials, sampling_fraction in self.list_proportions().values()
            if trials.any()
        ]
        return max(image_counts, default=None)

    def _count_images_for_proportion(self, trials: NDArray[np.integer], sampling_fraction: float, width: float) -> int:
        successes = self.counts.true_positives
        proportion = float(successes.sum() / trials.sum())
        effective_size = compute_effective_size(successes, trials)
        unsampled_size = self.population_size - len(trials)

        def is_narrow_enough(added_count: int) -> bool:
            new_size = effective_size * (1 + added_count / len(trials))
            new_fraction = sampling_fraction + (1 - sampling_fraction) * added_count / unsampled_size
            lower, upper = compute_proportion_interval(proportion, new_size, new_fraction)
            return upper - lower <= width

        return bisect_left(range(unsampled_size), True, key=is_narrow_enough)


def audit(
    out: Url,
    *,
    width: float = DEFAULT_WIDTH,
    min_precision: float | None = None,
    min_recall: float | None = None,
    progress: ProgressCallback = ignore_progress,
) -> AuditResult:
    """Estimate the quality of the model's labels in a whole run, from the corrections of its random sample.

    Args:
        out: The output directory of `label`, with a sample from `review(strategy="random")` that has been corrected.
        width: The interval width, upper minus lower bound, for which `more_images` is computed.
        min_precision: The estimated precision that every class must reach.
        min_recall: The estimated recall that every class must reach.
        progress: Receives progress updates.

    Returns:
        What `devit audit --json` prints. `per_class` has `precision`, `recall` and `count`, each with a 95% interval.
        `failures` lists the unmet requirements.

    Raises:
        UserError: An option is invalid, or `out` has no corrected random sample that is valid for its labels.

    >>> audit("labels", min_precision=0.8)["failures"]
    """
    values = {"width": width, "min_precision": min_precision, "min_recall": min_recall}
    settings = validate_settings(_AuditSettings, values)
    output = OutputDirectory.open(out)
    sample = load_sample(output, progress)
    thresholds = output.run.thresholds
    class_indices = {get_class_key(name): index for index, name in enumerate(thresholds)}
    is_corrected = []
    image_counts = []
    for has_correction, image in sample.iterate_images():
        result = match_sample(image, class_indices, list(thresholds.values()), output.run.settings.multi_label)
        is_corrected.append(has_correction)
        image_counts.append(result.count_matches(len(thresholds)))
    counts = np.stack(image_counts)  # [image_count, class_count, 3]
    corrected_mask = np.array(is_corrected)

    accepted_counts = sample.population_accepted_counts
    per_class = {
        name: _describe_class(sample, counts[:, index], corrected_mask, accepted_counts[name], settings.width)
        for index, name in enumerate(thresholds)
    }
    return {
        "images": sample.population_size,
        "images_after_draw": sample.excluded_count,
        "corrected": len(sample.corrections),
        "skipped": sample.skipped_count,
        "pending": sample.pending_count,
        "seed": sample.seed,
        "thresholds_changed": sample.thresholds_changed,
        "width": settings.width,
        "more_images": max((row["more_images"] or 0 for row in per_class.values()), default=0),
        "overall": _describe_class(sample, counts.sum(1), corrected_mask, accepted_counts.total(), settings.width),
        "per_class": per_class,
        "failures": [
            failure for name, row in per_class.items() for failure in settings.find_failures(name, _get_checked(row))
        ],
    }


def _describe_class(
    sample: AuditSample,
    counts: NDArray[np.integer],
    corrected_mask: NDArray[np.bool_],
    accepted_count: int,
    width: float,
) -> dict[str, Any]:
    """Compute one row of the result from `counts` [image_count, 3] and the population's `accepted_count`.

    A skipped image either was not opened or needed no change. Each interval covers both cases.
    """
    corrected = _ClassSample(MatchCounts(*counts[corrected_mask].T), sample.population_size, accepted_count)
    estimates = corrected.compute_estimates()
    alternatives = estimates
    if sample.skipped_count:
        alternatives = _ClassSample(MatchCounts(*counts.T), sample.population_size, accepted_count).compute_estimates()

    row: dict[str, Any] = {"accepted": accepted_count}
    for name, estimate in estimates.items():
        row[name] = estimate.value if sample.is_representative else None
        bounds = [min(estimate.lower, alternatives[name].lower), max(estimate.upper, alternatives[name].upper)]
        row[f"{name}_interval"] = None if estimate.value is None and name != "count" else bounds
    row["more_images"] = corrected.count_required_images(width)
    row["sample"] = {name: int(values.sum()) for name, values in corrected.counts._asdict().items()}
    return row


def _get_checked(row: dict[str, Any]) -> dict[str, float | None]:
    """Return the metrics that requirements apply to. A class with no detection in the run has no precision."""
    if row["accepted"]:
        return {"precision": row["precision"], "recall": row["recall"]}
    return {"recall": row["recall"]} if row["sample"]["objects"] else {}
