"""Confidence intervals from a sample of images."""

import numpy as np
import pytest
from scipy.stats import binomtest

from prototypes.evaluation.intervals import MatchCounts, estimate_object_count, estimate_proportion

DRAW_COUNT = 200


def make_population(rng, image_count, presence, mean_object_count, concentration):
    """Simulate matches. A low `concentration` makes the errors within an image strongly correlated."""
    objects = rng.poisson(mean_object_count, image_count) * (rng.random(image_count) < presence)
    true_positives = rng.binomial(objects, rng.beta(0.8 * concentration, 0.2 * concentration, image_count))
    false_positives = rng.poisson(
        rng.gamma(concentration, 0.2 * mean_object_count * presence / concentration, image_count)
    )
    return MatchCounts(true_positives, true_positives + false_positives, objects)


@pytest.mark.parametrize("success_count", [0, 1, 13, 20])
def test_one_trial_per_image_gives_the_exact_binomial_interval(success_count):
    estimate = estimate_proportion((np.arange(20) < success_count).astype(int), np.ones(20, int))
    assert estimate == pytest.approx((success_count / 20, *binomtest(success_count, 20).proportion_ci()))


def test_errors_that_cluster_in_images_widen_the_interval():
    trials = np.full(20, 10)
    spread = estimate_proportion(np.full(20, 8), trials)
    clustered = estimate_proportion(np.repeat([10, 0], [16, 4]), trials)
    assert spread.value == clustered.value
    assert clustered.upper - clustered.lower > 2 * (spread.upper - spread.lower)


def test_census_is_exact():
    counts = make_population(np.random.default_rng(0), 30, 1, 5, 2)
    recall = counts.true_positives.sum() / counts.objects.sum()
    assert estimate_proportion(counts.true_positives, counts.objects, 1) == (recall,) * 3
    assert estimate_object_count(counts, 30, counts.accepted.sum()) == (counts.objects.sum(),) * 3


def test_count_interval_covers_a_class_whose_only_object_is_in_the_sample():
    zeros = np.zeros(15, int)
    assert estimate_object_count(MatchCounts(zeros, zeros, np.eye(15, dtype=int)[0]), 32, 0).lower == 1


def test_class_that_the_sample_lacks_has_only_an_interval():
    zeros = np.zeros(10, int)
    assert estimate_proportion(zeros, zeros) == (None, 0, 1)
    count = estimate_object_count(MatchCounts(zeros, zeros, zeros), 1000, 50)
    assert count.value is None and count.lower == 0 and count.upper > 50


@pytest.mark.parametrize(("population_size", "sample_size"), [(60, 40), (5000, 10), (5000, 60)])
@pytest.mark.parametrize(("presence", "mean_object_count", "concentration"), [(1, 12, 50), (1, 12, 1), (0.15, 3, 2)])
def test_intervals_cover_the_population_value(population_size, sample_size, presence, mean_object_count, concentration):
    rng = np.random.default_rng(0)
    population = make_population(rng, population_size, presence, mean_object_count, concentration)
    true_positive_count, accepted_count, object_count = (int(values.sum()) for values in population)
    expected_values = [true_positive_count / accepted_count, true_positive_count / object_count, object_count]
    covered_counts = np.zeros(3)
    for _ in range(DRAW_COUNT):
        indices = rng.choice(population_size, sample_size, replace=False)
        counts = MatchCounts(*(values[indices] for values in population))
        estimates = [
            estimate_proportion(counts.true_positives, counts.accepted, counts.accepted.sum() / accepted_count),
            estimate_proportion(counts.true_positives, counts.objects, sample_size / population_size),
            estimate_object_count(counts, population_size, accepted_count),
        ]
        covered_counts += [
            item.lower <= value <= item.upper for item, value in zip(estimates, expected_values, strict=True)
        ]
    assert (covered_counts >= 0.9 * DRAW_COUNT).all()
