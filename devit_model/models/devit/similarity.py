"""Prototype projection (Eq. 1) and rearrangement (Eq. 2, 3): the class-agnostic inputs of the DE-ViT heads.

A *profile* is a set of similarities sorted in ascending order and resampled to a fixed length, so that it depends on
neither the order nor the number of the classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backends.onednn import batched_linear
from devit_model.constants import PATCH_SIZE
from devit_model.models.encoder import ImageFeatures, get_image_bounds
from devit_model.ops.boxes import clip_to_bounds, compute_box_means, expand_boxes, pool_regions
from devit_model.structures.proposals import Proposals
from devit_model.structures.prototypes import Prototypes, apply_whitening

_REGION_EXPANSION_RATIO = 0.4  # The margin around a box, as a fraction of its shorter side (Eq. 7).


def compute_region_features(features: Tensor, boxes: Tensor, prototypes: Prototypes) -> Tensor:
    """Compute the mean feature of each box, in the space of the prototypes.

    Args:
        features: Raw patch features, shape [..., rows, columns, width].
        boxes: In pixels, shape [..., boxes, 4].
        prototypes: Provides the whitening transform, if any.

    Returns:
        Shape [..., boxes, width].
    """
    return apply_whitening(compute_box_means(features, boxes), prototypes.feature_whitening)


class SimilarityMaps(ABC):
    """The similarities of patch features to prototypes, for a batch of images of one size.

    Pooling is linear, so features are projected on the patch grid first and pooled afterward. Proposal indices are
    global: they run through all images. Every `boxes` argument is in pixels, has the shape [boxes, 4], and lists an
    equal number of boxes for each image in turn.

    Attributes:
        image_features: The encoder's output for each image.
        prototypes: The class and background prototypes.
        size: Height and width of the resized images, in pixels.
        bounds: Each image's width, height, width and height in pixels, shape [images, 1, 4]. With static shapes, they
            may be less than `size`.
        proposals: The proposals of all images, concatenated.
        raw_features: The backbone's features, shape [images, rows, columns, width].
        features: The same in float32, whitened if the prototypes are.
    """

    min_region_margin: ClassVar[float]  # In pixels. See `expand_regions`.

    def __init__(self, image_features: Sequence[ImageFeatures], prototypes: Prototypes) -> None:
        self.image_features = image_features
        self.prototypes = prototypes
        self.size = image_features[0].size
        self.bounds = get_image_bounds(image_features)
        self.proposals = Proposals.concatenate([encoded.proposals for encoded in image_features])
        self.raw_features = torch.stack([encoded.features for encoded in image_features])
        self.features = apply_whitening(self.raw_features.float(), prototypes.feature_whitening)
        self._background_embeddings: dict[nn.Module, Tensor] = {}

    def group_by_image(self, values: Tensor) -> Tensor:
        """Reshape `values` from [images * n, ...] to [images, n, ...]."""
        image_count = len(self.image_features)
        return values.unflatten(0, (image_count, len(values) // image_count))

    def to_global_indices(self, local_indices: Tensor) -> Tensor:
        """Convert `local_indices` [images, n], which index each image's proposals, to indices into `proposals`."""
        proposals_per_image = len(self.image_features[0].proposals.boxes)
        image_indices = torch.arange(len(self.image_features), device=local_indices.device)
        return local_indices + proposals_per_image * image_indices[:, None]

    def project(self, vectors: Tensor) -> Tensor:
        """Compute the dot product of every patch feature with every vector, in float32.

        Args:
            vectors: Shape [vectors, width], shared by all images, or [images, vectors, width].

        Returns:
            Shape [images, vectors, rows, columns].
        """
        with torch.autocast(vectors.device.type, enabled=False):
            maps = batched_linear(vectors.expand(len(self.features), -1, -1), self.features.flatten(1, 2))
        return maps.unflatten(2, self.features.shape[1:3])

    def pool_maps(self, maps: Tensor, boxes: Tensor, size: int) -> Tensor:
        """Apply RoIAlign to `maps` [images, channels, rows, columns]. Returns [`boxes`, channels, `size`, `size`]."""
        image_indices = torch.arange(len(boxes), device=boxes.device) * len(maps) // max(1, len(boxes))
        return pool_regions(maps, boxes, size, image_indices)

    def expand_regions(self, boxes: Tensor) -> Tensor:
        """Expand `boxes` to include their context (Eq. 7), and clip them to the patch grid."""
        grid_bounds = (self.bounds + PATCH_SIZE - 1) // PATCH_SIZE * PATCH_SIZE
        regions = expand_boxes(boxes, _REGION_EXPANSION_RATIO, self.min_region_margin)
        return clip_to_bounds(self.group_by_image(regions), grid_bounds).flatten(0, 1)

    def pool_cosine_similarity(self, boxes: Tensor, vectors: Tensor, size: int) -> Tensor:
        """Pool the similarity of each of `boxes` to its row of `vectors` [boxes, width], as [boxes, `size`, `size`]."""
        maps = self.project(self.group_by_image(vectors)).flatten(0, 1)[:, None]  # One map for each box.
        return self.pool_maps(maps, boxes, size)[:, 0]

    def pool_target_similarity(self, boxes: Tensor, labels: Tensor, size: int) -> Tensor:
        """Pool the similarity of each of `boxes` to the prototype of its class in `labels`: [boxes, `size`, `size`]."""
        return self.pool_cosine_similarity(boxes, self.prototypes.classes[labels], size)

    def pool_background_embedding(self, layer: nn.Linear, boxes: Tensor, size: int) -> Tensor:
        """Apply `layer` to the background similarities, and pool the result: [`boxes`, channels, `size`, `size`]."""
        if layer not in self._background_embeddings:
            with torch.autocast(boxes.device.type, enabled=False):
                self._background_embeddings[layer] = self._embed_background(layer).contiguous()
        return self.pool_maps(self._background_embeddings[layer], boxes, size)

    @abstractmethod
    def _embed_background(self, layer: nn.Linear) -> Tensor:
        """Apply `layer` to each patch's background similarities. Returns [images, channels, rows, columns]."""


class TargetEmbedding(nn.Linear):
    """A linear embedding of the similarity to the target class."""

    def forward(self, input: Tensor) -> Tensor:
        """Embed the similarities `input` [boxes, size, size] as [boxes, channels, size, size]."""
        return super().forward(self._encode_similarities(input[..., None])).permute(0, 3, 1, 2)

    def _encode_similarities(self, similarities: Tensor) -> Tensor:
        """Map `similarities` [..., 1] to the linear layer's input [..., in_features]."""
        return similarities


def select_largest_ascending(values: Tensor, max_count: int) -> Tensor:
    """Return the `max_count` largest of `values` along the last dimension, in ascending order."""
    if values.shape[-1] <= max_count:
        return values.sort().values
    return values.topk(max_count).values.flip(-1)


def remove_value(sorted_values: Tensor, value: Tensor) -> Tensor:
    """Remove one entry from each row of sorted values (Eq. 2).

    Args:
        sorted_values: In ascending order, shape [..., n].
        value: The entry to remove, shape [...]. If it is below all entries of its row, the smallest is removed.

    Returns:
        Shape [..., n - 1], in ascending order.
    """
    return torch.where(sorted_values[..., :-1] < value[..., None], sorted_values[..., :-1], sorted_values[..., 1:])


def compute_profile(values: Tensor, length: int) -> Tensor:
    """Compute the profile [..., `length`] of `values` [..., n]: the largest ones, or all interpolated (Eq. 3)."""
    interpolation = _make_interpolation_matrix(min(values.shape[-1], length), length, values)
    return select_largest_ascending(values, length) @ interpolation


def embed_profile(layer: nn.Linear, sorted_values: Tensor) -> Tensor:
    """Apply a linear layer to the profile of sorted values. The interpolation is folded into the layer's weight.

    Args:
        layer: Its input width is the length of the profile.
        sorted_values: In ascending order, shape [boxes, size, size, n].

    Returns:
        Shape [boxes, channels, size, size].
    """
    sorted_values = sorted_values[..., -layer.in_features :]
    weight = layer.weight @ _make_interpolation_matrix(sorted_values.shape[-1], layer.in_features, sorted_values).T
    return F.linear(sorted_values, weight, layer.bias).permute(0, 3, 1, 2)


def _make_interpolation_matrix(input_length: int, output_length: int, like: Tensor) -> Tensor:
    """Create the matrix [input_length, output_length] of linear interpolation, on the device of `like`."""
    if not input_length:
        return like.new_zeros(0, output_length)
    return F.interpolate(torch.eye(input_length, device=like.device)[None], output_length, mode="linear")[0]
