"""95% confidence intervals for precision, recall and object counts, from a simple random sample of images.

The unit of sampling is the image. Errors within an image are correlated, so a binomial interval over detections would
be too narrow. Each interval is that of an effective sample size, which accounts for this design effect.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv

_TAIL_PROBABILITY = 0.025
# Limits the negative correlation between two estimates, which a few images would often put at -1 by chance.
_MIN_CORRELATION = -0.5


class Estimate(NamedTuple):
    """A point estimate and its interval. `value` is None if the sample has no information on the quantity."""

    value: float | None
    lower: float
    upper: float


class MatchCounts(NamedTuple):
    """The matches of one class at IoU 0.5. Each array has shape [image_count]."""

    true_positives: NDArray[np.integer]
    accepted: NDArray[np.integer]
    objects: NDArray[np.integer]


def estimate_proportion(
    successes: NDArray[np.integer], trials: NDArray[np.integer], sampling_fraction: float = 0
) -> Estimate:
    """Estimate a population's sum of successes over its sum of trials, with a Korn–Graubard interval.

    Args:
        successes: The count of each sampled image, such as its true positives, shape [image_count].
        trials: The count of each image that `successes` is a part of, shape [image_count].
        sampling_fraction: The sampled fraction of a finite population. 0 means an infinite one.

    Returns:
        The estimate. Without trials, its interval is [0, 1].
    """
    if not trials.any():
        return Estimate(None, 0, 1)
    proportion = float(successes.sum() / trials.sum())
    effective_size = compute_effective_size(successes, trials)
    return Estimate(proportion, *compute_proportion_interval(proportion, effective_size, sampling_fraction))


def compute_effective_size(successes: NDArray[np.integer], trials: NDArray[np.integer]) -> float:
    """Compute the number of independent trials that would be as informative as a clustered sample.

    Args:
        successes: Shape [image_count].
        trials: Shape [image_count], with a positive sum.

    Returns:
        A size between the effective number of images, and the number of trials.
    """
    trial_count = int(trials.sum())
    success_count = int(successes.sum())
    cluster_size = np.square(trials, dtype=np.float64).sum() / trial_count  # The mean over trials, not over images.
    cluster_count = trial_count / cluster_size
    evidence_count = min(success_count, trial_count - success_count, cluster_count - 1)
    if cluster_size == 1 or evidence_count <= 0:
        return float(cluster_count)

    proportion = success_count / trial_count
    residual_sum = np.square(successes - proportion * trials).sum() * cluster_count / (cluster_count - 1)
    design_effect = residual_sum / (trial_count * proportion * (1 - proportion))
    correlation = np.clip((design_effect - 1) / (cluster_size - 1), 0, 1)
    # A few errors or images say little about the intraclass correlation, so it is shrunk toward the worst case, 1.
    correlation = (evidence_count * correlation + 1) / (evidence_count + 1)
    return float(trial_count / (1 + (cluster_size - 1) * correlation))


def compute_proportion_interval(
    proportion: float, effective_size: float, sampling_fraction: float
) -> tuple[float, float]:
    """Compute the Clopper–Pearson interval, with the finite population correction.

    Args:
        proportion: The sample's proportion.
        effective_size: The result of `compute_effective_size`.
        sampling_fraction: The sampled fraction of the population. With 1, the interval has no width.

    Returns:
        The lower and the upper bound.
    """
    if sampling_fraction >= 1:
        return proportion, proportion
    size = effective_size / (1 - sampling_fraction)
    success_count = proportion * size
    failure_count = size - success_count
    lower = betaincinv(success_count, failure_count + 1, _TAIL_PROBABILITY) if proportion > 0 else 0
    upper = betaincinv(success_count + 1, failure_count, 1 - _TAIL_PROBABILITY) if proportion < 1 else 1
    return float(lower), float(upper)


def estimate_object_count(counts: MatchCounts, population_size: int, population_accepted_count: int) -> Estimate:
    """Estimate the objects in a population, as its true positives plus its false negatives.

    The number of accepted detections is known for all images, which makes this much more precise than scaling up the
    sample's object count if the detector is good. The two intervals are combined by Zou and Donner's method (MOVER).

    Args:
        counts: The matches of every sampled image, including those without objects.
        population_size: The number of images that the sample was drawn from.
        population_accepted_count: The accepted detections in those images.

    Returns:
        The estimate, with integer bounds. It is never below the number of objects in the sample.
    """
    sample_size = len(counts.objects)
    unsampled_accepted_count = population_accepted_count - int(counts.accepted.sum())
    false_negatives = counts.objects - counts.true_positives
    missed = _estimate_unsampled_total(false_negatives, population_size - sample_size)
    assert missed.value is not None

    # The precision of the unsampled detections varies with both the sample's size and their own number.
    precision = estimate_proportion(counts.true_positives, counts.accepted)
    proportion = 0.5 if precision.value is None else precision.value
    inflation = np.sqrt(population_accepted_count / max(unsampled_accepted_count, 1))
    lower_margin = unsampled_accepted_count * min(inflation * (proportion - precision.lower), proportion)
    upper_margin = unsampled_accepted_count * min(inflation * (precision.upper - proportion), 1 - proportion)

    correlation = _compute_correlation(counts.true_positives - proportion * counts.accepted, false_negatives)

    def combine_margins(first: float, second: float) -> float:
        return float(np.sqrt(first**2 + second**2 + 2 * correlation * first * second))

    sampled_count = int(counts.objects.sum())
    value = sampled_count + proportion * unsampled_accepted_count + missed.value
    return Estimate(
        None if precision.value is None and unsampled_accepted_count else value,
        max(sampled_count, math.floor(value - combine_margins(lower_margin, missed.value - missed.lower))),
        math.ceil(value + combine_margins(upper_margin, missed.upper - missed.value)),
    )


def _estimate_unsampled_total(values: NDArray[np.integer], unsampled_size: int) -> Estimate:
    """Estimate the sum of a count over `unsampled_size` further images, with a Fay–Feuer gamma interval."""
    if unsampled_size <= 0:
        return Estimate(0, 0, 0)
    sample_size = len(values)
    weight = unsampled_size / sample_size
    total = weight * float(values.sum())
    image_variance = float(values.var(ddof=1)) if sample_size > 1 else float(values[0]) ** 2
    variance = max(image_variance, float(values.mean())) * unsampled_size * (1 + weight)
    lower = gammaincinv(total**2 / variance, _TAIL_PROBABILITY) * variance / total if total else 0
    # The upper bound allows for one more sampled image with a typical nonzero count, so it is positive without any.
    increment = max(weight, 1) * (np.square(values, dtype=np.float64).sum() / values.sum() if total else 1)
    upper_mean = total + increment
    upper_variance = variance + increment**2
    upper = gammaincinv(upper_mean**2 / upper_variance, 1 - _TAIL_PROBABILITY) * upper_variance / upper_mean
    return Estimate(total, float(lower), float(upper))


def _compute_correlation(first: NDArray[np.floating], second: NDArray[np.integer]) -> float:
    if not (np.ptp(first) and np.ptp(second)):
        return 0
    return max(float(np.corrcoef(first, second)[0, 1]), _MIN_CORRELATION)
