"""The authors' heads: class preselection → classifier → box refiner → NMS → mask head."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from devit_model.config import ModelConfig
from devit_model.models.devit.heads import DevitHeads, ScoredPairs
from devit_model.models.devit_rpn.box_refiner import DevitRpnBoxRefiner
from devit_model.models.devit_rpn.classifier import DevitRpnClassifier
from devit_model.models.devit_rpn.mask_head import MASK_SIZE, MaskHead
from devit_model.models.devit_rpn.rpn import PADDING_OBJECTNESS
from devit_model.models.devit_rpn.similarity import DevitRpnSimilarityMaps
from devit_model.models.encoder import ImageFeatures
from devit_model.ops.finite import record_finite
from devit_model.ops.padding import compact_indices
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes


class DevitRpnHeads(DevitHeads):
    """The heads of the authors' released models. `masks` is the mask head, or None."""

    box_refiner: DevitRpnBoxRefiner

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classifier = DevitRpnClassifier(config)
        self.box_refiner = DevitRpnBoxRefiner(config)
        self.masks = MaskHead(config) if config.mask_feature_blocks else None

    @torch.no_grad()
    def forward(
        self,
        image_features: Sequence[ImageFeatures],
        prototypes: Prototypes,
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        """Detect objects, one image at a time: one image saturates a GPU, and the number of proposals varies.

        Args:
            image_features: The encoder's output for each image. For masks, it must have intermediate features.
            prototypes: The classes to detect.
            with_masks: Also predict masks, if there is a mask head.
            class_mask: Boolean [classes], true for the classes to report. The others still compete with them.
            thresholds: Ignored: there are never more than `config.max_detections` detections.

        Returns:
            Each image's detections by descending score, with boxes in pixels of `ImageFeatures.size`.
        """
        results = []
        for encoded in image_features:
            maps = DevitRpnSimilarityMaps([encoded], prototypes)
            (detections,) = self._detect_in_image(maps, class_mask).split_by_image()
            if with_masks and self.masks is not None:
                detections = replace(detections, masks=self._predict_masks(self.masks, maps, detections))
            results.append(detections)
        return results

    def detect_padded(
        self,
        image_features: Sequence[ImageFeatures],
        prototypes: Prototypes,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> DetectionBatch:
        """See `DevitHeads.detect_padded`. Several images need static shapes, which make their results equally long."""
        all_maps = (DevitRpnSimilarityMaps([encoded], prototypes) for encoded in image_features)
        return DetectionBatch.concatenate([self._detect_in_image(maps, class_mask) for maps in all_maps])

    def _detect_in_image(self, maps: DevitRpnSimilarityMaps, class_mask: Tensor | None) -> DetectionBatch:
        max_counts = torch.full([1], self.config.max_detections, device=maps.features.device)
        batch = self._refine_and_suppress(maps, self.score_pairs(maps), class_mask, max_counts)
        return self._select_top_detections(batch, max_counts)

    def preselect_classes(self, maps: DevitRpnSimilarityMaps, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Select the k classes with the highest mean similarity in each box.

        Args:
            maps: The similarity maps of one image.
            boxes: In pixels, shape [boxes, 4].

        Returns:
            The pooled similarities to all classes [boxes, size, size, classes], and the class indices [boxes, k], best
            first.
        """
        similarities = maps.pool_class_similarities(boxes, self.config.classifier_side)
        return similarities, similarities.mean((1, 2)).topk(self._get_top_k(maps)).indices

    def score_pairs(self, maps: DevitRpnSimilarityMaps) -> ScoredPairs:
        """Score each proposal in `maps`, which has one image, for its preselected classes.

        Returns:
            Proposal indices, class indices and scores, each of shape [pairs].
        """
        objectness = maps.proposals.objectness
        # The LVIS models' score is sqrt(probability * objectness logit), which needs a positive logit.
        uses_objectness = self.config.proposer == "fpn"
        is_scored = objectness > (0 if uses_objectness else PADDING_OBJECTNESS)
        (proposal_indices,), (valid_mask,) = compact_indices(is_scored[None], "scored proposals")
        if not len(proposal_indices):
            return proposal_indices, proposal_indices, objectness[:0]

        top_k = self._get_top_k(maps)
        label_chunks = []
        score_chunks = []
        for indices in proposal_indices.split(max(1, self._get_chunk_size(self.config.classifier_side) // top_k)):
            boxes = maps.proposals.boxes[indices]
            similarities, labels = self.preselect_classes(maps, boxes)
            scores = self.classifier(maps, boxes, similarities, labels)[-1].softmax(1)[:, :-1]
            record_finite(scores)
            label_chunks.append(labels)
            score_chunks.append((scores * objectness[indices, None]).sqrt() if uses_objectness else scores)
        return (
            proposal_indices.repeat_interleave(top_k),
            torch.cat(label_chunks).flatten(),
            torch.cat(score_chunks).where(valid_mask[:, None], 0).flatten(),
        )

    def _predict_masks(self, mask_head: MaskHead, maps: DevitRpnSimilarityMaps, detections: DetectionBatch) -> Tensor:
        """Predict mask probabilities [detections, MASK_SIZE, MASK_SIZE] inside each detection's box."""
        if not len(detections.boxes):
            return detections.boxes.new_zeros(0, MASK_SIZE, MASK_SIZE)
        feature_maps = mask_head.project_features(maps)
        chunk_size = self._get_chunk_size(MASK_SIZE)
        mask_chunks = []
        for boxes, labels in zip(detections.boxes.split(chunk_size), detections.labels.split(chunk_size), strict=True):
            *_, logits = mask_head(maps, feature_maps, boxes, labels)
            mask_chunks.append(logits[:, 0].sigmoid())
        return torch.cat(mask_chunks)
