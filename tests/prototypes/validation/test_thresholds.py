import pytest
import torch

from prototypes.validation.results import ValidationDetections
from prototypes.validation.thresholds import select_logit_thresholds


def select_threshold(true_positive_logits, false_positive_logits, confirmed=False, **targets):
    """Select the threshold of a single class, all of whose objects were detected."""
    logits = torch.tensor(true_positive_logits + false_positive_logits)
    is_true_positive = torch.arange(len(logits)) < len(true_positive_logits)
    detections = ValidationDetections(
        logits=logits,
        labels=torch.zeros(len(logits), dtype=torch.long),
        match_ious=is_true_positive.float(),
        confirmed_false_positives=~is_true_positive & confirmed,
        object_counts=torch.tensor([len(true_positive_logits)]),
    )
    return float(select_logit_thresholds(detections, **targets))


def test_the_threshold_separates_true_from_false_positives():
    assert -1 < select_threshold([2.0, 1.5, 1.0], [-1.0, -2.0]) < 1


def test_unannotated_objects_do_not_raise_the_threshold_above_the_true_positives():
    unannotated_logits = [0.55 + index / 25 for index in range(40)]
    assert select_threshold([2.0, 1.5, 1.0, 0.5], [*unannotated_logits, -3.0]) < 0.5


def test_a_class_that_is_rarely_annotated_keeps_most_of_its_objects():
    """Five of 50 objects are annotated, and the background scores lower."""
    thresholds = []
    for seed in range(20):
        torch.manual_seed(seed)
        object_logits = (0.6 * torch.randn(50)).tolist()
        background_logits = (0.5 * torch.randn(200) - 2.2).tolist()
        thresholds.append(select_threshold(object_logits[:5], object_logits[5:] + background_logits))
    assert -1.5 < min(thresholds) <= max(thresholds) < 0


def test_without_held_out_examples_the_threshold_follows_the_prior_and_the_background():
    def select_prior_threshold(prior_logit, background_logit):
        return select_threshold([], [background_logit - index / 20 for index in range(30)], prior_logit=prior_logit)

    assert -1.2 < select_prior_threshold(0, -1.2) < 0
    assert select_prior_threshold(0, -1.2) > select_prior_threshold(0, -3) + 0.2
    assert select_prior_threshold(1, -3) > select_prior_threshold(0, -3) + 0.3


def test_confirmed_false_positives_raise_the_threshold_more_than_unconfirmed_ones():
    true_positive_logits = [index / 10 for index in range(30)]
    false_positive_logits = [index / 20 - 1 for index in range(80)]
    unconfirmed_threshold = select_threshold(true_positive_logits, false_positive_logits)
    confirmed_threshold = select_threshold(true_positive_logits, false_positive_logits, confirmed=True)
    assert confirmed_threshold > unconfirmed_threshold + 0.1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("target", [0.6, 0.9])
@pytest.mark.parametrize("metric_name", ["recall", "precision"])
def test_a_target_is_met_with_little_excess(seed, target, metric_name):
    torch.manual_seed(seed)
    true_positive_logits = torch.randn(200) + 2
    false_positive_logits = torch.randn(400)
    threshold = select_threshold(
        true_positive_logits.tolist(), false_positive_logits.tolist(), **{f"target_{metric_name}": target}
    )
    true_positive_count = (true_positive_logits >= threshold).sum()
    accepted_count = true_positive_count + (false_positive_logits >= threshold).sum()
    metrics = {"recall": true_positive_count / 200, "precision": true_positive_count / accepted_count}
    assert target <= metrics[metric_name] + 1e-6 <= target + 0.04
