"""The steps that both DE-ViT architectures take after classification: box refinement, NMS and truncation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from devit_model.layers.propagation import Propagation
from devit_model.models.base import DetectionHeads
from devit_model.models.devit.box_refiner import BoxRefiner
from devit_model.models.devit.similarity import SimilarityMaps
from devit_model.models.encoder import ImageFeatures
from devit_model.ops.boxes import clip_to_bounds, get_box_sizes
from devit_model.ops.capacity import has_static_shapes, record_length
from devit_model.ops.finite import record_finite
from devit_model.ops.padding import compact_indices, gather_rows, make_length_mask
from devit_model.ops.suppression import run_lazy_nms
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes

# The number of values in one layer's output. It sets the chunk size, which bounds memory.
_MAX_CPU_ACTIVATIONS = 1 << 21
_MAX_GPU_ACTIVATIONS = 1 << 26
_MIN_CHUNK_SIZE = 4
_MIN_REFINED_PAIRS = 20  # For each image, whatever their scores.
_LIKELY_PAIRS = "likely pairs"  # The name of a padded dimension.

type ScoredPairs = tuple[Tensor, Tensor, Tensor]  # Global proposal indices, labels and scores, each of shape [pairs].


class DevitHeads(DetectionHeads):
    """The base class of the DE-ViT heads. A subclass creates the layers and scores the pairs.

    Attributes:
        min_refined_scores: For each class, the score below which a pair keeps its proposal's box. None refines all.
    """

    box_refiner: BoxRefiner[Any]
    min_refined_scores: Tensor | None = None

    def freeze(self, device: torch.device) -> Self:
        """Prepare for inference on `device`, in place: fold the batch norms, and use the channels-last layout."""
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, Propagation):
                module.fold_norms()
        return self.requires_grad_(False).to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def detect_padded(
        self,
        image_features: Sequence[ImageFeatures],
        prototypes: Prototypes,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> DetectionBatch:
        """Detect in `image_features` of one `size`, and return a padded batch. `forward` describes the arguments."""
        raise NotImplementedError

    def select_likely_pairs(self, scores: Tensor, labels: Tensor) -> Tensor | None:
        """Select the pairs whose boxes are worth refining.

        Args:
            scores: In descending order, with 0 for padding, shape [images, pairs].
            labels: Class indices, shape [images, pairs].

        Returns:
            The mask [images, pairs] of the best pairs and those that reach `min_refined_scores`, or None for all.
        """
        if self.min_refined_scores is None:
            return None
        is_best = torch.arange(scores.shape[1], device=scores.device) < _MIN_REFINED_PAIRS
        likely_mask = (scores > 0) & (is_best | (scores >= self.min_refined_scores[labels]))
        if not has_static_shapes():  # Lazy NMS refines slices, whose lengths would understate the capacity.
            record_length(_LIKELY_PAIRS, int(likely_mask.sum(1).max()))
        return likely_mask

    def refine_boxes(
        self, maps: SimilarityMaps, proposal_indices: Tensor, labels: Tensor, boxes: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Run the box refiner.

        Args:
            maps: The similarity maps of the batch.
            proposal_indices: Indices into `maps.proposals`, shape [images, pairs].
            labels: Class indices, shape [images, pairs].
            boxes: The result for the pairs that are not refined, shape [images, pairs, 4].
            mask: The pairs to refine, from `select_likely_pairs`.

        Returns:
            Boxes in pixels, not clipped, shape [images, pairs, 4].
        """
        if mask is None:
            refined_boxes = self.box_refiner(maps, proposal_indices.flatten(), labels.flatten())
            record_finite(refined_boxes)
            return maps.group_by_image(refined_boxes)
        indices, _ = compact_indices(mask, _LIKELY_PAIRS)
        if not indices.numel():
            return boxes
        proposal_indices = gather_rows(proposal_indices, indices)
        refined_boxes = self.refine_boxes(maps, proposal_indices, gather_rows(labels, indices), boxes, None)
        ranks = (mask.cumsum(1) - 1).clamp(0, indices.shape[1] - 1)
        return gather_rows(refined_boxes, ranks).where(mask[..., None], boxes)

    def _refine_and_suppress(
        self, maps: SimilarityMaps, pairs: ScoredPairs, class_mask: Tensor | None, limits: Tensor
    ) -> DetectionBatch:
        """Refine the boxes of the pairs by descending score, until `limits` [images] of them survive NMS.

        Returns:
            A padded batch in the order of the input scores. Suppressed pairs and padding have a score of 0.
        """
        proposal_indices, labels, scores = map(maps.group_by_image, pairs)
        is_reported = scores > self.config.score_threshold
        if class_mask is not None:
            is_reported = is_reported & class_mask[labels]
        scores, order = scores.where(is_reported, 0).sort(dim=1, descending=True, stable=True)
        proposal_indices = gather_rows(proposal_indices, order)
        labels = gather_rows(labels, order)

        likely_mask = self.select_likely_pairs(scores, labels)

        def refine_boxes(columns: slice) -> Tensor:
            boxes = maps.proposals.boxes[proposal_indices[:, columns]]
            if not self.config.propagate:
                return boxes
            mask = None if likely_mask is None else likely_mask[:, columns]
            boxes = self.refine_boxes(maps, proposal_indices[:, columns], labels[:, columns], boxes, mask)
            return clip_to_bounds(boxes, maps.bounds)

        chunk_size = max(1, self._get_chunk_size(self.config.box_refiner_side) // len(maps.image_features))
        boxes, keep_mask = run_lazy_nms(scores, labels, refine_boxes, limits, chunk_size)
        refined_count = keep_mask.shape[1]
        global_indices = proposal_indices[:, :refined_count]
        local_indices = global_indices - maps.to_global_indices(torch.zeros_like(global_indices))
        scores = scores[:, :refined_count] * keep_mask
        return DetectionBatch(boxes, scores, labels[:, :refined_count], None, local_indices)

    def _select_top_detections(self, batch: DetectionBatch, max_counts: Tensor) -> DetectionBatch:
        """Keep each image's best `max_counts` [images] detections of a padded `batch`, except for the empty boxes."""
        batch = batch.sort_by_score()
        is_within_limit = make_length_mask(max_counts, batch.scores.shape[1])
        has_area = (get_box_sizes(batch.boxes) > 0).all(2)
        return replace(batch, scores=batch.scores * is_within_limit * has_area)

    def _get_top_k(self, maps: SimilarityMaps) -> int:
        """Return the number of candidate classes for each proposal."""
        class_count = len(maps.prototypes.classes)
        return min(self.config.top_k, class_count) if self.config.top_k > 0 else class_count

    def _get_chunk_size(self, map_size: int) -> int:
        """Return the number of `map_size` × `map_size` regions to process in one forward pass."""
        max_activations = _MAX_CPU_ACTIVATIONS if self.box_refiner.target.weight.is_cpu else _MAX_GPU_ACTIVATIONS
        return max(_MIN_CHUNK_SIZE, max_activations // (self.config.hidden_width * map_size**2))
