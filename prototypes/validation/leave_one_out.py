"""Validate prototypes without training: detect in each sample with its instances left out of the class means."""

from collections.abc import Callable, Iterator

import torch

from devit_model.models.encoder import ImageFeatures
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes
from prototypes.support.instances import InstanceFeatures
from prototypes.support.samples import SupportSample
from prototypes.validation.results import ValidationResult


def run_leave_one_out(
    detect: Callable[[ImageFeatures, Prototypes], DetectionBatch],
    prototypes: Prototypes,
    instances: InstanceFeatures,
    sample: SupportSample,
) -> Iterator[ValidationResult]:
    """Detect in one sample with prototypes that exclude the instances being evaluated.

    A class that occurs in no other sample takes two passes, each of which holds out half of its instances. The only
    instance of a class cannot be held out, so its box is an ignore region.

    Args:
        detect: Runs the model on one image with the given prototypes.
        prototypes: The prototypes of the whole support set.
        instances: The features of all instances in the support set.
        sample: The sample to evaluate.

    Yields:
        The result of each pass.
    """
    class_count = len(prototypes.classes)
    in_sample = instances.sample_keys == sample.key
    labels = instances.labels[in_sample]
    # These masks have the shape [object_count].
    is_confined = instances.labels[~in_sample].bincount(minlength=class_count)[labels] == 0
    is_singleton = instances.labels.bincount(minlength=class_count)[labels] == 1
    has_odd_rank = (labels[:, None] == labels).tril(-1).sum(1) % 2 == 1  # Among the instances of its class.
    in_second_pass = is_confined & has_odd_rank
    in_first_pass = ~is_singleton & ~in_second_pass
    # A sample with nothing to hold out still takes one pass, which shows how high its other regions score.
    held_out_masks = [mask for mask in (in_first_pass, in_second_pass) if mask.any()] or [in_first_pass]

    for held_out_mask in held_out_masks:
        training_mask = ~in_sample
        training_mask[in_sample] = is_confined & ~held_out_mask
        detections = detect(sample.image_features, instances[training_mask].compute_prototypes(prototypes))
        is_evaluated = torch.isin(detections.labels, labels[held_out_mask | is_singleton])
        is_evaluated |= ~torch.isin(detections.labels, labels)
        yield ValidationResult.from_detections(sample.ignore_boxes(~held_out_mask), detections[is_evaluated])
