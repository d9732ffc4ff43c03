"""Build whitened class and background prototypes in closed form, for `devit_owl` and `fm_fsod` models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.backends.onednn import linear
from devit_model.constants import PATCH_SIZE
from devit_model.models.encoder import ImageFeatures
from devit_model.ops.boxes import compute_box_means, compute_cell_coverage, compute_weighted_means
from devit_model.ops.vision import box_iou
from devit_model.structures.prototypes import Prototypes, apply_whitening
from prototypes.support.clustering import compute_class_means, run_spherical_kmeans, sample_indices

_PROPOSALS_PER_IMAGE = 192  # Sampled to estimate the whitening.
_BACKGROUND_PATCHES_PER_IMAGE = 48
_MAX_STATISTICS_IMAGE_COUNT = 256
_OBJECT_PROPOSAL_FRACTION = 0.25  # Of the proposals, which may show the classes, and so are not background.
_MAX_REFERENCE_COUNT = 512  # Of the instances that identify those proposals.
_MIN_RELATIVE_MATCH = 0.8  # A proposal may represent an instance if it matches this well, relative to the best one.

_COVARIANCE_SHRINKAGE = 0.5  # Added to the diagonal, as a multiple of the mean variance.
_COVARIANCE_EPSILON = 1e-9
# This fraction of the mean, divided by the number of images, is not subtracted: the mean of a few images describes
# their objects as much as their domain.
_RESIDUAL_MEAN_FRACTION = 0.25

_BACKGROUND_PROTOTYPE_COUNT = 24
# A patch may belong to an unannotated object if its similarity to a class exceeds this fraction of the instances' mean.
_MAX_BACKGROUND_SIMILARITY = 0.3


@dataclass(frozen=True)
class SupportFeatures:
    """The pooled features of one support image, before whitening."""

    labels: Tensor  # [instance_count]
    features: Tensor  # [instance_count, width]: the instance prototypes
    embeddings: Tensor  # [instance_count, embedding_width]
    background_features: Tensor  # [patch_count, width]: a sample of the patches outside all boxes
    proposal_features: Tensor  # [proposal_count, width]: a sample of the proposals
    proposal_embeddings: Tensor  # [proposal_count, embedding_width]: the same proposals

    def cpu(self) -> SupportFeatures:
        """Return a copy on the CPU."""
        return SupportFeatures(**{name: tensor.cpu() for name, tensor in vars(self).items()})

    def replace_labels(self, labels: Tensor) -> SupportFeatures:
        """Return a copy with other `labels`, shape [instance_count]."""
        return replace(self, labels=labels)

    def select_instances(self, mask: Tensor) -> SupportFeatures:
        """Return a copy with only the instances where the boolean `mask` is true."""
        return replace(self, labels=self.labels[mask], features=self.features[mask], embeddings=self.embeddings[mask])


def extract_support_features(
    image_features: ImageFeatures, boxes: Tensor, labels: Tensor, masks: Sequence[Tensor | None] = ()
) -> SupportFeatures:
    """Pool the features of an image's instances, and sample its background patches and proposals deterministically.

    Args:
        image_features: The encoder's output for the image.
        boxes: In the pixels of the encoder's input, shape [instance_count, 4].
        labels: Class indices, shape [instance_count].
        masks: For each instance, a mask of the image at any resolution to pool under, or None to pool under its box.

    Returns:
        The pooled features.
    """
    features = image_features.features
    proposals = image_features.proposals
    row_count, column_count = features.shape[:2]
    weights = compute_cell_coverage(boxes / PATCH_SIZE, row_count, column_count)  # [instance_count, rows, columns]
    for index, mask in enumerate(masks):
        if mask is not None:
            weights[index] = F.adaptive_avg_pool2d(mask[None].float(), (row_count, column_count))[0]

    # An instance takes the embedding of the proposal with the highest objectness among those that match it well.
    # The match is the IoU or, for a box that overlaps no proposal, the proximity.
    ious = box_iou(boxes, proposals.boxes).nan_to_num()  # [instance_count, proposal_count]
    proximities = 1 / (1 + torch.cdist(boxes, proposals.boxes))
    match_scores = torch.where(ious.amax(1, keepdim=True) > 0, ious, proximities)
    is_match = match_scores >= _MIN_RELATIVE_MATCH * match_scores.amax(1, keepdim=True)
    matched_indices = proposals.objectness.where(is_match, -torch.inf).argmax(1)

    sampled_indices = sample_indices(len(proposals.boxes), _PROPOSALS_PER_IMAGE)
    return SupportFeatures(
        labels=labels,
        features=compute_weighted_means(features, weights),
        embeddings=proposals.embeddings[matched_indices].float(),
        background_features=sample_background_patches(features, boxes / PATCH_SIZE).half(),
        proposal_features=compute_box_means(features, proposals.boxes[sampled_indices]).half(),
        proposal_embeddings=proposals.embeddings[sampled_indices].half(),
    )


def sample_background_patches(features: Tensor, boxes: Tensor) -> Tensor:
    """Sample patch features outside all boxes, deterministically.

    Args:
        features: Patch features, shape [rows, columns, width].
        boxes: In units of patches, shape [box_count, 4].

    Returns:
        At most 48 features, shape [patch_count, width].
    """
    background = features[compute_cell_coverage(boxes, *features.shape[:2]).sum(0) == 0]
    return background[sample_indices(len(background), _BACKGROUND_PATCHES_PER_IMAGE)]


def build_prototypes(
    support_features: Sequence[SupportFeatures], class_count: int, background_only: bool = False
) -> Prototypes:
    """Whiten the backbone features and the proposer embeddings, and average each class in both spaces.

    All regions of one domain have similar raw features. Whitening with the statistics of the support images removes
    the component that they share.

    Args:
        support_features: The pooled features of each support image.
        class_count: The number of classes.
        background_only: Whether the statistics omit the proposals that are most similar to an instance. Otherwise, a
            class that fills the images is part of the component that is removed.

    Returns:
        The class and background prototypes, with the two whitening transforms.
    """
    subset = support_features[:: math.ceil(len(support_features) / _MAX_STATISTICS_IMAGE_COUNT)]
    mean_fraction = 1 - _RESIDUAL_MEAN_FRACTION / len(subset)
    raw_features = torch.cat([item.features for item in support_features])
    raw_embeddings = torch.cat([item.embeddings for item in support_features])
    proposal_features = torch.cat([item.proposal_features for item in subset])
    proposal_embeddings = torch.cat([item.proposal_embeddings for item in subset])
    if background_only:
        proposal_features = _drop_similar_rows(proposal_features, raw_features)
        proposal_embeddings = _drop_similar_rows(proposal_embeddings, raw_embeddings)
    feature_whitening = fit_whitening(proposal_features, mean_fraction)
    embedding_whitening = fit_whitening(proposal_embeddings, mean_fraction)

    labels = torch.cat([item.labels for item in support_features])
    features = apply_whitening(raw_features, feature_whitening)
    embeddings = apply_whitening(raw_embeddings, embedding_whitening)
    class_means = compute_class_means(features, labels, class_count)

    patches = apply_whitening(torch.cat([item.background_features for item in subset]), feature_whitening)
    mean_similarity = (features * class_means[labels]).sum(1).mean()
    patches = patches[linear(patches, class_means).amax(1) < _MAX_BACKGROUND_SIMILARITY * mean_similarity]
    if len(patches):
        background = run_spherical_kmeans(patches, _BACKGROUND_PROTOTYPE_COUNT)
    else:
        background = torch.zeros_like(class_means[:1])
    class_embeddings = compute_class_means(embeddings, labels, class_count)
    return Prototypes(class_means, background, class_embeddings, feature_whitening, embedding_whitening)


def _drop_similar_rows(rows: Tensor, instances: Tensor) -> Tensor:
    """Drop the fixed fraction of `rows` [row_count, width] with the highest cosine similarity to any of `instances`."""
    references = F.normalize(instances[sample_indices(len(instances), _MAX_REFERENCE_COUNT)])
    similarities = linear(F.normalize(rows.float()), references).amax(1)
    return rows[similarities <= similarities.quantile(1 - _OBJECT_PROPOSAL_FRACTION)]


def fit_whitening(samples: Tensor, mean_fraction: float) -> Tensor:
    """Fit a Cholesky whitening transform, with the covariance shrunk toward a multiple of the identity.

    Args:
        samples: Shape [sample_count, width].
        mean_fraction: The fraction of the samples' mean that the transform subtracts.

    Returns:
        The affine transform, shape [width, width + 1], with the offset in the last column.
    """
    mean = samples.float().mean(0)
    centered = (samples - mean).T.contiguous()  # [width, sample_count]
    covariance = linear(centered, centered) / len(samples)
    identity = torch.eye(len(mean), device=mean.device)
    covariance += (_COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + _COVARIANCE_EPSILON) * identity
    matrix = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False)
    return torch.cat([matrix, -mean_fraction * matrix @ mean[:, None]], 1)
