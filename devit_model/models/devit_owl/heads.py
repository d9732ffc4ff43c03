"""The heads of the default architecture: training-free score → classifier → box refiner → NMS."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from devit_model.config import ModelConfig
from devit_model.models.devit.heads import DevitHeads, ScoredPairs
from devit_model.models.devit_owl.box_refiner import DevitOwlBoxRefiner
from devit_model.models.devit_owl.classifier import DevitOwlClassifier
from devit_model.models.devit_owl.similarity import DevitOwlSimilarityMaps
from devit_model.models.encoder import ImageFeatures
from devit_model.ops.capacity import get_padded_length
from devit_model.ops.finite import record_finite
from devit_model.ops.padding import gather_rows, make_length_mask, map_by_shape
from devit_model.ops.suppression import decay_contained_scores
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes

_MIN_CLASSIFIED_PAIRS = 256  # For each image.
_CLASSIFIED_PAIRS_PER_DETECTION = 2
_THRESHOLD_LOGIT_MARGIN = 1  # A proposal within this margin of a class's threshold counts as a likely object.


class DevitOwlHeads(DevitHeads):
    """Small heads that correct the training-free score and the proposer's boxes."""

    box_refiner: DevitOwlBoxRefiner

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classifier = DevitOwlClassifier(config)
        self.box_refiner = DevitOwlBoxRefiner(config)

    @torch.no_grad()
    def forward(
        self,
        image_features: Sequence[ImageFeatures],
        prototypes: Prototypes,
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        """Detect objects. Images of one size are processed as a batch.

        Args:
            image_features: The encoder's output for each image.
            prototypes: The classes to detect.
            with_masks: Ignored: this architecture has no mask head.
            class_mask: Boolean [classes], true for the classes to report. The others still compete with them.
            thresholds: Each class's score threshold, shape [classes]. With it, an image with more likely objects than
                `config.max_detections` gets that many detections.

        Returns:
            Each image's detections by descending score, with boxes in pixels of `ImageFeatures.size`.
        """

        def detect_batch(indices: list[int]) -> list[DetectionBatch]:
            batch_features = [image_features[index] for index in indices]
            return self.detect_padded(batch_features, prototypes, class_mask, thresholds).split_by_image()

        return map_by_shape([encoded.size for encoded in image_features], detect_batch)

    def detect_padded(
        self,
        image_features: Sequence[ImageFeatures],
        prototypes: Prototypes,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> DetectionBatch:
        """See `DevitHeads.detect_padded`."""
        maps = DevitOwlSimilarityMaps(image_features, prototypes)
        max_counts = self._get_max_counts(maps, thresholds)
        # Score decay reorders the detections, so NMS keeps half as many again.
        nms_limits = max_counts * 3 // 2
        batch = self._refine_and_suppress(maps, self._score_pairs(maps, max_counts), class_mask, nms_limits)
        batch = replace(batch, scores=decay_contained_scores(batch.boxes, batch.scores, batch.labels))
        return self._select_top_detections(batch, max_counts)

    def skip_unlikely_pairs(self, thresholds: Tensor | None) -> None:
        """See `DetectionHeads.skip_unlikely_pairs`. Such pairs keep their proposal's box."""
        self.min_refined_scores = None
        if thresholds is not None:
            min_logits = thresholds.logit(1e-6) - _THRESHOLD_LOGIT_MARGIN
            self.min_refined_scores = min_logits.sigmoid().to(self.box_refiner.target.weight.device)

    def select_top_pairs(
        self, maps: DevitOwlSimilarityMaps, pair_count: int = _MIN_CLASSIFIED_PAIRS
    ) -> tuple[Tensor, Tensor]:
        """Select pairs by their training-free logit: each proposal's top k classes, then each image's best pairs.

        Args:
            maps: The similarity maps of the batch.
            pair_count: The maximum number of pairs for each image.

        Returns:
            Indices into `maps.proposals` and class indices, each of shape [pairs]: image by image, best first.
        """
        top_k = self._get_top_k(maps)
        logits, labels = maps.training_free_logits.topk(top_k)
        logits = maps.group_by_image(logits).flatten(1)  # [images, proposals per image * top_k]
        labels = maps.group_by_image(labels).flatten(1)
        pair_indices = logits.topk(min(pair_count, logits.shape[1])).indices
        return maps.to_global_indices(pair_indices // top_k).flatten(), gather_rows(labels, pair_indices).flatten()

    def _get_max_counts(self, maps: DevitOwlSimilarityMaps, thresholds: Tensor | None) -> Tensor:
        """Return the maximum number of detections of each image, shape [images]."""
        max_counts = torch.full([len(maps.image_features)], self.config.max_detections, device=maps.features.device)
        if thresholds is None:
            return max_counts
        is_likely = (maps.training_free_logits > thresholds.logit(1e-6) - _THRESHOLD_LOGIT_MARGIN).any(1)
        return max_counts.maximum(maps.group_by_image(is_likely).sum(1))

    def _score_pairs(self, maps: DevitOwlSimilarityMaps, max_counts: Tensor) -> ScoredPairs:
        """Score enough pairs for `max_counts` [images] detections. Padding has a score of 0."""
        pair_counts = (_CLASSIFIED_PAIRS_PER_DETECTION * max_counts).clamp(min=_MIN_CLASSIFIED_PAIRS)
        max_pair_count = len(maps.image_features[0].proposals.boxes) * self._get_top_k(maps)
        pair_count = get_padded_length("classified pairs", pair_counts, max_pair_count)
        proposal_indices, labels = map(maps.group_by_image, self.select_top_pairs(maps, pair_count))
        valid_mask = make_length_mask(pair_counts, labels.shape[1])
        # An image is padded with its best pair, which adds no competing class.
        proposal_indices = proposal_indices.where(valid_mask, proposal_indices[:, :1]).flatten()
        labels = labels.where(valid_mask, labels[:, :1]).flatten()
        logits = maps.training_free_logits[proposal_indices, labels]
        if self.config.classify:
            logits = logits + self.classifier.compute_logit_corrections(maps, proposal_indices, labels)[-1]
        record_finite(logits)
        return proposal_indices, labels, logits.sigmoid() * valid_mask.flatten()
