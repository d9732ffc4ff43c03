"""Encode a support set in one pass: the features of all instances, and a bounded number of samples for training."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from devit_model.errors import UserError
from devit_model.models.labels import NEGATIVE
from devit_model.ops.boxes import compute_box_means, get_box_sizes
from prototypes.progress import ProgressCallback, track_progress
from prototypes.support.dataset import SupportImage, SupportSet
from prototypes.support.features import SupportFeatures, extract_support_features
from prototypes.support.instances import InstanceFeatures
from prototypes.support.samples import ImageEncoder, SupportSample, make_support_samples

# Computes the features [object_count, width] of a sample's objects from its source image, the sample and the masks.
InstanceEncoder = Callable[[SupportImage, SupportSample, Sequence[Tensor | None]], Tensor]

_MIN_CUTOUT_FRACTION = 0.99  # Of the image's width and height.
_NO_CLASS = -1  # Stands for negative boxes, ignore regions and empty samples when classes are counted.
# Primes that hash a sample's key, so that ties do not always evict the first or the last images.
_HASH_MULTIPLIER = 7919
_HASH_MODULUS = 1009


@dataclass(frozen=True)
class EncodedSupportSet:
    """The result of `encode_support_set`."""

    instances: InstanceFeatures
    negatives: InstanceFeatures  # Of the negative boxes, without embeddings.
    support_features: list[SupportFeatures]  # One per sample, including evicted ones. Empty with an `InstanceEncoder`.
    samples: dict[int, SupportSample]  # The samples that remain in memory, by key.
    max_area_fractions: Tensor  # [class_count]: the largest fraction of its sample that an instance covers

    @property
    def has_only_cutouts(self) -> bool:
        """Whether every object fills its image, so that the support set contains no background."""
        return len(self.instances.labels) > 0 and all(
            (get_box_sizes(sample.normalized_boxes[sample.object_mask]) > _MIN_CUTOUT_FRACTION).all()
            for sample in self.samples.values()
        )


def encode_support_set(
    support_set: SupportSet,
    encoder: ImageEncoder,
    tile_size: int | None,
    use_masks: bool,
    progress: ProgressCallback,
    *,
    max_sample_count: int = 200,
    instance_encoder: InstanceEncoder | None = None,
) -> EncodedSupportSet:
    """Run the encoder on every image or tile of a support set.

    Args:
        support_set: The annotated images.
        encoder: The frozen backbone and proposer.
        tile_size: The side of a tile in pixels, or None for whole images.
        use_masks: Whether the features of an instance with a mask are averaged under that mask.
        progress: The progress callback.
        max_sample_count: The number of samples to retain in memory. They are selected to cover every class.
        instance_encoder: Replaces `extract_support_features`, for a model that uses no embeddings or whitening.

    Returns:
        The features of all instances, and the retained samples.

    Raises:
        UserError: If an image or annotation is invalid, or an image's features are not finite.
    """
    keys = itertools.count()
    samples: dict[int, SupportSample] = {}
    support_features = []
    sample_keys = []
    labels = []
    features = []
    area_fractions = []
    negatives = []
    for index in track_progress(range(len(support_set)), len(support_set), "Encoding examples", progress):
        support_image = support_set[index]
        for sample, masks in make_support_samples(support_image, encoder, tile_size, use_masks, keys):
            labels.append(sample.object_labels)
            sample_keys.append(torch.full_like(labels[-1], sample.key))
            area_fractions.append(get_box_sizes(sample.normalized_boxes[sample.object_mask]).prod(1))
            if instance_encoder is None:
                support_features.append(
                    extract_support_features(sample.image_features, sample.object_boxes, labels[-1], masks)
                )
                features.append(support_features[-1].features)
            else:
                features.append(instance_encoder(support_image, sample, masks))
            negatives.append(_extract_negatives(sample))
            _check_finite(sample)
            samples[sample.key] = sample
            if len(samples) > max_sample_count:
                del samples[_select_sample_to_evict(samples)]

    embeddings = torch.cat([item.embeddings for item in support_features]) if support_features else None
    instances = InstanceFeatures(torch.cat(sample_keys), torch.cat(labels), torch.cat(features), embeddings)
    max_area_fractions = area_fractions[0].new_zeros(len(support_set.classes))
    max_area_fractions.scatter_reduce_(0, instances.labels, torch.cat(area_fractions), "amax")
    return EncodedSupportSet(
        instances, InstanceFeatures.concatenate(negatives), support_features, samples, max_area_fractions
    )


def _extract_negatives(sample: SupportSample) -> InstanceFeatures:
    features = compute_box_means(sample.image_features.features, sample.negative_boxes)
    labels = sample.labels.new_full([len(features)], NEGATIVE)
    return InstanceFeatures(torch.full_like(labels, sample.key), labels, features, None)


def _check_finite(sample: SupportSample) -> None:
    image_features = sample.image_features
    if not image_features.features.isfinite().all() & image_features.proposals.embeddings.isfinite().all():
        raise UserError(f"{sample.name}: its features contain NaN or infinity; pass --precision fp32")


def _select_sample_to_evict(samples: dict[int, SupportSample]) -> int:
    """Return the key of the sample whose rarest class occurs in the largest number of samples."""
    classes_by_key = {
        key: {max(label, _NO_CLASS) for label in sample.labels.tolist()} or {_NO_CLASS}
        for key, sample in samples.items()
    }
    sample_counts = Counter(label for classes in classes_by_key.values() for label in classes)

    def get_priority(key: int) -> tuple[int, int]:
        return min(sample_counts[label] for label in classes_by_key[key]), key * _HASH_MULTIPLIER % _HASH_MODULUS

    return max(classes_by_key, key=get_priority)
