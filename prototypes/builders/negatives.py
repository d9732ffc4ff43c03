"""Turn negative boxes, and false positives in completely annotated images, into a bank's `NegativeFilter`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from devit_model.models.devit.similarity import compute_region_features
from devit_model.models.extensions.negatives import NEGATIVES_PREFIX, NegativeFilter
from devit_model.ops.boxes import compute_containment
from devit_model.state_dicts import StateDict, add_key_prefix
from devit_model.structures.prototypes import Prototypes, apply_whitening
from prototypes.support.clustering import sample_indices
from prototypes.support.encoding import EncodedSupportSet
from prototypes.support.instances import InstanceFeatures
from prototypes.validation.results import ValidationResult

_MAX_MINED_COUNT = 8  # For each validation result.
_MAX_OBJECT_CONTAINMENT = 0.15  # A false positive that overlaps an object more is a poor box, not another object.
_MAX_POSITIVE_COUNT = 2000  # Bounds the size of the bank, and the cost for each detection.
NO_SAMPLE = -1  # The sample key of a negative whose image is not available.


@dataclass(frozen=True)
class NegativeExamples:
    """The negatives of a build.

    Attributes:
        sample_keys: The sample that contains each negative, or `NO_SAMPLE`, shape [negative_count].
        features: Whitened, shape [negative_count, width].
    """

    sample_keys: Tensor
    features: Tensor

    @classmethod
    def collect(
        cls, encoded: EncodedSupportSet, results: Sequence[ValidationResult], prototypes: Prototypes
    ) -> NegativeExamples:
        """Collect the negative boxes of `encoded`, and the highest-scoring false positives in complete images.

        Args:
            encoded: The encoded support set.
            results: The held-out detections to mine.
            prototypes: Provides the whitening transform.
        """
        sample_keys = [encoded.negatives.sample_keys]
        features = [apply_whitening(encoded.negatives.features, prototypes.feature_whitening)]
        for result in results:
            if result.sample.complete:
                boxes = _select_false_positives(result)
                sample_keys.append(encoded.negatives.sample_keys.new_full([len(boxes)], result.sample.key))
                features.append(compute_region_features(result.sample.image_features.features, boxes, prototypes))
        return cls(torch.cat(sample_keys), torch.cat(features))

    def add_features(self, features: Tensor) -> NegativeExamples:
        """Return a copy with the whitened `features` [count, width] of an earlier build."""
        sample_keys = torch.cat([self.sample_keys, self.sample_keys.new_full([len(features)], NO_SAMPLE)])
        return NegativeExamples(sample_keys, torch.cat([self.features, features]))

    def make_state(self, instances: InstanceFeatures, prototypes: Prototypes) -> StateDict:
        """Create the entries of `Bank.fitted_state` for a bank of `instances` and `prototypes`; none if empty."""
        if not len(self.features):
            return {}
        return add_key_prefix(NEGATIVES_PREFIX, _make_filter(self.features, instances, prototypes).get_state())

    def filter_results(
        self, results: Sequence[ValidationResult], instances: InstanceFeatures, prototypes: Prototypes
    ) -> list[ValidationResult]:
        """Apply the filter to held-out detections, each time without the negatives and instances of their sample.

        Args:
            results: The held-out detections.
            instances: The features of all instances in the support set.
            prototypes: The prototypes of the whole support set.
        """
        if not len(self.features):
            return list(results)
        filtered_results = []
        for result in results:
            sample = result.sample
            in_sample = instances.sample_keys == sample.key
            is_held_out = in_sample.clone()
            is_held_out[in_sample] = sample.object_mask[: len(sample.box_ids)]
            training_instances = instances[~is_held_out]
            negative_filter = _make_filter(
                self.features[self.sample_keys != sample.key], training_instances, prototypes
            )
            training_prototypes = replace(training_instances, embeddings=None).compute_prototypes(prototypes)
            detections = negative_filter(result.detections, sample.image_features, training_prototypes)
            filtered_results.append(ValidationResult.from_detections(sample, detections))
        return filtered_results


def _make_filter(negatives: Tensor, instances: InstanceFeatures, prototypes: Prototypes) -> NegativeFilter:
    indices = sample_indices(len(instances.labels), _MAX_POSITIVE_COUNT).to(instances.labels.device)
    positives = apply_whitening(instances.features[indices], prototypes.feature_whitening)
    return NegativeFilter(negatives, positives, instances.labels[indices])


def _select_false_positives(result: ValidationResult) -> Tensor:
    """Return the boxes of the highest-scoring detections that are separate from all annotated boxes."""
    boxes = result.detections.boxes
    overlaps = compute_containment(boxes, result.sample.boxes).maximum(
        compute_containment(result.sample.boxes, boxes).T
    )
    return boxes[(overlaps < _MAX_OBJECT_CONTAINMENT).all(1)][:_MAX_MINED_COUNT]
