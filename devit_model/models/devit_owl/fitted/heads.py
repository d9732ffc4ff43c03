"""Detection with fitted components: score all proposals, rescore crops of the likely ones, and apply NMS."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE, make_proposals
from devit_model.backends.device import DeviceConfig
from devit_model.backends.onednn import linear
from devit_model.config import ScoreFusionConfig
from devit_model.models.devit_owl.fitted.candidates import Candidates
from devit_model.models.devit_owl.fitted.components import (
    SCORE_COMPONENTS,
    FittedComponents,
    compute_descriptors,
    compute_kernel,
    make_weight_vector,
)
from devit_model.models.devit_owl.fitted.crop_selection import CropSelection, CropSources
from devit_model.models.devit_owl.fitted.patch_matcher import PATCH_MATCHER_CONTEXT
from devit_model.models.devit_owl.heads import DevitOwlHeads
from devit_model.models.devit_owl.similarity import DevitOwlSimilarityMaps
from devit_model.models.encoder import Encoder, ImageFeatures, get_image_bounds
from devit_model.ops.boxes import clip_to_bounds, get_box_sizes
from devit_model.ops.capacity import get_padded_length
from devit_model.ops.finite import record_finite
from devit_model.ops.outliers import MIN_SIMILARITIES, compute_similarity_penalty
from devit_model.ops.padding import compact_indices, gather_rows, make_length_mask, map_by_shape
from devit_model.ops.suppression import apply_box_voting, compute_nms_mask, decay_contained_scores
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes
from devit_model.transforms.crops import CROP_CONTEXT
from devit_model.transforms.preprocessing import resize_images

# These set the number of pairs of a proposal and a class that enter NMS. A likely pair exceeds the crop threshold.
_MAX_LIKELY_PAIRS_PER_PROPOSAL = 4
_NMS_PAIRS_PER_LIKELY_PAIR = 2
_MIN_NMS_PAIRS_PER_DETECTION = 6


@dataclass(frozen=True)
class FittedHeads:
    """The steps of detection with fitted components, which bank building also runs separately.

    In every step, `image_features` is the encoder's output for images of one resized shape, and `images` are the uint8
    originals [3, height, width].
    """

    encoder: Encoder
    heads: DevitOwlHeads
    device_config: DeviceConfig
    prototypes: Prototypes
    components: FittedComponents
    fusion_config: ScoreFusionConfig

    def __call__(self, image_features: Sequence[ImageFeatures], images: Sequence[Tensor]) -> list[DetectionBatch]:
        """Run all steps on `image_features` and `images` of any shapes, and return each image's detections."""

        def detect_batch(indices: list[int]) -> list[DetectionBatch]:
            batch_images = [images[index] for index in indices]
            batch_features = [image_features[index] for index in indices]
            return self.detect_padded(batch_features, batch_images, batch_images).split_by_image()

        return map_by_shape((encoded.size for encoded in image_features), detect_batch)

    def detect_padded(
        self, image_features: Sequence[ImageFeatures], images: Sequence[Tensor] | Tensor, crop_sources: CropSources
    ) -> DetectionBatch:
        """Run all steps on `image_features` of one size, and return a padded batch.

        Args:
            image_features: The encoder's output.
            images: The originals, or a batch that is already resized for the adapted proposer.
            crop_sources: The originals, for the second stage.
        """
        candidates = self.compute_candidates(image_features, images)
        candidates = self.apply_crop_refiner(candidates, image_features, crop_sources)
        candidates = self.apply_patch_matcher(candidates, image_features, crop_sources)
        return self._fuse_candidates(candidates, image_features)

    @torch.no_grad()
    def compute_candidates(
        self, image_features: Sequence[ImageFeatures], images: Sequence[Tensor] | Tensor
    ) -> Candidates:
        """Run the first stage on `image_features` and `images`: score all pairs, then apply NMS and box voting."""
        config = self.heads.config
        crop_threshold = self.fusion_config.crop_logit_threshold
        maps, score_components, boxes = self._score_proposals(image_features, images)
        record_finite(score_components, boxes)
        class_count = score_components.shape[1]
        weights = make_weight_vector(self.fusion_config, score_components.device)
        all_logits = maps.group_by_image(score_components @ weights).flatten(1)  # [images, proposals * classes]

        likely_counts = (all_logits > crop_threshold).sum(1)
        likely_counts = likely_counts.clamp(max=_MAX_LIKELY_PAIRS_PER_PROPOSAL * len(boxes) // len(image_features))
        min_pair_count = _MIN_NMS_PAIRS_PER_DETECTION * config.max_detections
        pair_counts = (_NMS_PAIRS_PER_LIKELY_PAIR * likely_counts).clamp(min=min_pair_count)
        logits, pair_indices = all_logits.topk(get_padded_length("pairs", pair_counts, all_logits.shape[1]))
        proposal_indices = maps.to_global_indices(pair_indices // class_count)
        labels = pair_indices % class_count
        pair_mask = make_length_mask(pair_counts, pair_indices.shape[1])

        nms_mask = compute_nms_mask(boxes[proposal_indices], labels, pair_mask)
        # The second stage reorders the candidates, so a quarter more than `max_detections` go on, and all likely ones.
        is_within_limit = nms_mask.cumsum(1) <= config.max_detections * 5 // 4
        keep_mask = nms_mask & (is_within_limit | (logits > crop_threshold))
        keep_indices, valid_mask = compact_indices(keep_mask, "candidates")
        adapted_boxes = apply_box_voting(
            boxes[proposal_indices], logits.where(pair_mask, -torch.inf), labels, keep_indices
        )
        proposal_indices = gather_rows(proposal_indices, keep_indices)
        labels = gather_rows(labels, keep_indices)

        propagated_boxes = adapted_boxes
        if self.fusion_config.adapted_box_weight < 1 and config.propagate:
            # The second stage only subtracts from a logit, so these scores are upper bounds.
            scores = (gather_rows(logits, keep_indices) + self.fusion_config.offset).sigmoid() * valid_mask
            likely_mask = self.heads.select_likely_pairs(scores, labels)
            with self.device_config.autocast():
                propagated_boxes = self.heads.refine_boxes(maps, proposal_indices, labels, adapted_boxes, likely_mask)
            propagated_boxes = propagated_boxes.float().nan_to_num()
        box_deltas = torch.zeros_like(adapted_boxes)
        return Candidates(
            valid_mask, labels, score_components[proposal_indices], adapted_boxes, propagated_boxes, box_deltas
        )

    @torch.no_grad()
    def apply_crop_refiner(
        self, candidates: Candidates, image_features: Sequence[ImageFeatures], images: CropSources
    ) -> Candidates:
        """Add the crop refiner's scores and box deltas, if there is one, to the `candidates` in `images`."""
        refiner = self.components.crop_refiner
        if refiner is None:
            return candidates
        selection = CropSelection.select(candidates, self.fusion_config, get_image_bounds(image_features), images)
        class_logits, quality_logits, box_deltas = selection.predict(
            partial(refiner, self.encoder.backbone), refiner.crop_size, CROP_CONTEXT
        )
        scores = {"crop_class": class_logits.log_softmax(2), "crop_fit": F.logsigmoid(quality_logits)[..., None]}
        return selection.update_candidates(scores, class_logits.argmax(2), box_deltas)

    @torch.no_grad()
    def apply_patch_matcher(
        self, candidates: Candidates, image_features: Sequence[ImageFeatures], images: CropSources
    ) -> Candidates:
        """Add the patch matcher's scores, if there is one, to the `candidates` in `images`."""
        matcher = self.components.patch_matcher
        if matcher is None:
            return candidates
        selection = CropSelection.select(candidates, self.fusion_config, get_image_bounds(image_features), images)
        (logits,) = selection.predict(
            lambda crops: [matcher(self.encoder.backbone, crops)], matcher.crop_size, PATCH_MATCHER_CONTEXT
        )
        log_probabilities = logits.log_softmax(2)[..., : len(self.prototypes.classes)]  # Without the negatives.
        return selection.update_candidates({"patch_matcher": log_probabilities}, log_probabilities.argmax(2))

    def compute_logits(self, candidates: Candidates) -> Tensor:
        """Fuse the score components of `candidates` into logits [images, candidates], without the offset."""
        return candidates.compute_logits(make_weight_vector(self.fusion_config, candidates.score_components.device))

    def postprocess(self, candidates: Candidates, image_features: Sequence[ImageFeatures]) -> list[DetectionBatch]:
        """Fuse the scores and boxes of `candidates`, and apply the similarity penalty on `image_features`, and NMS.

        Returns:
            Each image's detections by descending score, with boxes in pixels of `ImageFeatures.size`.
        """
        return self._fuse_candidates(candidates, image_features).split_by_image()

    def _fuse_candidates(self, candidates: Candidates, image_features: Sequence[ImageFeatures]) -> DetectionBatch:
        record_finite(candidates.score_components, candidates.box_deltas)
        boxes = clip_to_bounds(candidates.compute_boxes(self.fusion_config), get_image_bounds(image_features))
        logits = self.compute_logits(candidates) + self.fusion_config.offset
        if MIN_SIMILARITIES in self.components.tensors:
            features = torch.stack([encoded.features for encoded in image_features])
            logits = logits - compute_similarity_penalty(features, boxes, candidates.labels, self.components.tensors)
        logits, order = logits.sort(dim=1, descending=True, stable=True)
        boxes = gather_rows(boxes, order)
        labels = gather_rows(candidates.labels, order)
        keep_mask = compute_nms_mask(boxes, labels, logits.isfinite()) & (get_box_sizes(boxes) > 0).all(2)
        scores = decay_contained_scores(boxes, logits.sigmoid().where(keep_mask, 0), labels)
        return DetectionBatch(boxes, scores, labels)

    def _score_proposals(
        self, image_features: Sequence[ImageFeatures], images: Sequence[Tensor] | Tensor
    ) -> tuple[DevitOwlSimilarityMaps, Tensor, Tensor]:
        """Return the maps, the first-stage score components [proposals, classes, components], and the boxes."""
        scores = {}
        adapted_proposals = None
        if self.components.adapted_proposer is not None:
            size = self.fusion_config.proposer_size or OWL_IMAGE_SIZE
            outputs = self.components.adapted_proposer(
                self.encoder.proposer, resize_images(images, size, size), self.prototypes, with_embeddings=True
            )
            normalized_boxes, logits, objectness, embeddings = (
                item.unflatten(0, (len(images), -1)) for item in outputs
            )
            scores["adapted_proposer"] = logits.flatten(0, 1)
            adapted_proposals = make_proposals(
                normalized_boxes, objectness, embeddings, get_image_bounds(image_features)
            )
            if self.fusion_config.proposer_size is not None:
                image_features = [
                    replace(encoded, proposals=proposals)
                    for encoded, proposals in zip(image_features, adapted_proposals, strict=True)
                ]
        maps = DevitOwlSimilarityMaps(image_features, self.prototypes)
        scores["prototypes"] = maps.training_free_logits
        if "classifier" in self.fusion_config.weights and self.heads.config.classify:
            scores["classifier"] = self._compute_classifier_scores(maps)
        if "regression" in self.fusion_config.weights:
            kernel = compute_kernel(compute_descriptors(maps), self.components.tensors["points"])
            scores["regression"] = linear(kernel, self.components.tensors["coefficients"])
        boxes = torch.cat([item.boxes for item in adapted_proposals]) if adapted_proposals else maps.proposals.boxes
        zeros = torch.zeros_like(maps.training_free_logits)
        return maps, torch.stack([scores.get(name, zeros) for name in SCORE_COMPONENTS], -1), boxes

    def _compute_classifier_scores(self, maps: DevitOwlSimilarityMaps) -> Tensor:
        """Return the classifier's corrections [proposals, classes]. Pairs that it skips get their image's mean."""
        pairs = self.heads.select_top_pairs(maps)
        with self.device_config.autocast():
            corrections = self.heads.classifier.compute_logit_corrections(maps, *pairs)[-1].float()
        proposals_per_image = len(maps.proposals.boxes) // len(maps.image_features)
        mean_corrections = maps.group_by_image(corrections).mean(1).repeat_interleave(proposals_per_image)
        return mean_corrections[:, None].expand_as(maps.training_free_logits).index_put(pairs, corrections)
