"""Lower the score of a detection that is nearer to a negative example than to every example of its class.

Nothing is trained, so a negative acts in any bank: on its own box, whose distance to it is zero, and on similar ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from devit_model.backends.onednn import linear
from devit_model.models.base import DetectionModel
from devit_model.models.devit.similarity import compute_region_features
from devit_model.models.encoder import ImageFeatures, StaticInputs
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes

NEGATIVES_PREFIX = "negatives"  # Of the tensors of a `NegativeFilter` in a bank's `fitted_state`.

_PENALTY_WEIGHT = 10  # In logits, for each unit of the logarithm of the ratio of the two distances.
_MIN_DISTANCE = 0.01
_MAX_PENALTY = 8  # Keeps a score above 0, which marks padding.
_LOGIT_EPSILON = 1e-7


@dataclass(frozen=True)
class NegativeFilter:
    """A nearest-neighbor classifier between a bank's negative and positive examples.

    Attributes:
        negatives: The whitened features of the negative examples, shape [negative_count, width].
        positives: The whitened features of the classes' examples, shape [positive_count, width].
        labels: The class of each of `positives`, shape [positive_count].
    """

    negatives: Tensor
    positives: Tensor
    labels: Tensor

    def __call__(
        self, detections: DetectionBatch, image_features: ImageFeatures, prototypes: Prototypes
    ) -> DetectionBatch:
        """Penalize one image's `detections`, in the pixels of `image_features`, and sort them by their new scores."""
        scores = self.compute_scores(detections, image_features.features, prototypes)
        return replace(detections, scores=scores)[scores.argsort(descending=True, stable=True)]

    def compute_scores(self, detections: DetectionBatch, patch_features: Tensor, prototypes: Prototypes) -> Tensor:
        """Compute the new scores of `detections` in raw `patch_features`: those of one image, or padded batches."""
        if not detections.labels.numel() or not len(self.negatives):
            return detections.scores
        features = compute_region_features(patch_features, detections.boxes, prototypes)
        positives = torch.cat([self.positives, prototypes.classes])
        labels = torch.cat([self.labels, torch.arange(len(prototypes.classes), device=self.labels.device)])
        positive_similarities = linear(features, positives).where(detections.labels[..., None] == labels, -1)
        positive_distances = (1 - positive_similarities.amax(-1)).clamp(min=_MIN_DISTANCE)
        negative_distances = (1 - linear(features, self.negatives).amax(-1)).clamp(min=_MIN_DISTANCE)
        penalties = (_PENALTY_WEIGHT * (positive_distances / negative_distances).log()).clamp(0, _MAX_PENALTY)
        return (detections.scores.logit(_LOGIT_EPSILON) - penalties).sigmoid().where(detections.scores > 0, 0)

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors on the CPU, in float16 and int32."""
        state = {"negatives": self.negatives.half(), "positives": self.positives.half(), "labels": self.labels.int()}
        return {key: tensor.cpu() for key, tensor in state.items()}

    @classmethod
    def load(cls, state: dict[str, Tensor], device: torch.device) -> "NegativeFilter":
        """Load `state`, a result of `get_state`, on `device`."""
        negatives = state["negatives"].float().to(device)
        return cls(negatives, state["positives"].float().to(device), state["labels"].long().to(device))


@dataclass(frozen=True)
class NegativeFilterModel(DetectionModel):
    """Applies `negative_filter` to the detections of `model`."""

    prototypes: Prototypes
    model: DetectionModel
    negative_filter: NegativeFilter

    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        results = self.model(image_features, images, with_masks, class_mask, thresholds)
        return [
            self.negative_filter(detections, encoded, self.prototypes)
            for detections, encoded in zip(results, image_features, strict=True)
        ]

    def replace_prototypes(self, prototypes: Prototypes) -> Self:
        return replace(super().replace_prototypes(prototypes), model=self.model.replace_prototypes(prototypes))

    @property
    def uses_frozen_proposals(self) -> bool:
        return self.model.uses_frozen_proposals

    def merge_adapters(self) -> None:
        self.model.merge_adapters()

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs | None:
        return self.model.prepare_inputs(images)

    def detect_padded(self, inputs: StaticInputs, thresholds: Tensor | None = None) -> DetectionBatch:
        batch = self.model.detect_padded(inputs, thresholds)
        pixel_batch = replace(batch, boxes=batch.boxes * inputs["bounds"][:, None])
        return replace(
            batch, scores=self.negative_filter.compute_scores(pixel_batch, inputs["features"], self.prototypes)
        )

    def get_stages(self) -> dict[str, nn.Module]:
        return self.model.get_stages()
