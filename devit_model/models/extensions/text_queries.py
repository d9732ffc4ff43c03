"""Detect classes that have only a name, by the similarity of OWL-ViT's box embeddings to stored text embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from devit_model.backbones.owlvit import OwlProposer
from devit_model.models.base import DetectionModel
from devit_model.models.encoder import ImageFeatures
from devit_model.ops.boxes import get_box_sizes
from devit_model.ops.suppression import NMS_IOU, decay_contained_scores
from devit_model.ops.vision import batched_nms
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes

# The key in a bank's `fitted_state` of the logits per unit of cosine similarity. It marks a bank of text queries.
TEXT_LOGIT_SCALE = "text_queries.logit_scale"

_MIN_NMS_PAIR_COUNT = 1000  # Of a proposal and a class.
_NMS_PAIRS_PER_DETECTION = 3


@dataclass(frozen=True)
class TextQueryModel(DetectionModel):
    """Scores the proposals against `prototypes.embeddings`, which are text embeddings. The heads are not used.

    OWL-ViT's logit is (similarity + shift) × scale, with a shift and a scale for each box. A proposal's objectness is
    that logit for the best generic prompt. So a class's logit is the objectness plus the scale times the difference of
    the two similarities, and only the scale is approximated, by the constant `logit_scale`.
    """

    prototypes: Prototypes
    logit_scale: float

    @torch.no_grad()
    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        results = [self._detect(encoded) for encoded in image_features]
        if class_mask is None:
            return results
        class_mask = class_mask.to(self.device_config.device)
        return [detections[class_mask[detections.labels]] for detections in results]

    def _detect(self, image_features: ImageFeatures) -> DetectionBatch:
        assert isinstance(self.encoder.proposer, OwlProposer)
        assert self.prototypes.embeddings is not None
        proposals = image_features.proposals
        embeddings = proposals.embeddings.float()
        generic_similarities = (embeddings @ self.encoder.proposer.object_queries.T).amax(1, keepdim=True)
        similarities = embeddings @ self.prototypes.embeddings.T  # [proposal_count, class_count]
        logits = proposals.objectness[:, None] + self.logit_scale * (similarities - generic_similarities)

        pair_count = max(_MIN_NMS_PAIR_COUNT, _NMS_PAIRS_PER_DETECTION * self.heads.config.max_detections)
        scores, pair_indices = logits.flatten().sigmoid().topk(min(pair_count, logits.numel()))
        class_count = logits.shape[1]
        detections = DetectionBatch(proposals.boxes[pair_indices // class_count], scores, pair_indices % class_count)
        detections = detections[(get_box_sizes(detections.boxes) > 0).all(1)]
        detections = detections[batched_nms(detections.boxes, detections.scores, detections.labels, NMS_IOU)]
        scores = decay_contained_scores(detections.boxes, detections.scores, detections.labels)
        return DetectionBatch(detections.boxes, scores, detections.labels)[scores.argsort(descending=True, stable=True)]
