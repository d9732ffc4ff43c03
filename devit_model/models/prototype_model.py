"""The `DetectionModel` of heads that compare image features with class prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from devit_model.backends.device import DeviceConfig, copy_to_device
from devit_model.models.base import BankState, DetectionHeads, DetectionModel
from devit_model.models.devit.heads import DevitHeads
from devit_model.models.encoder import Encoder, ImageFeatures, StaticInputs
from devit_model.ops.finite import record_finite
from devit_model.ops.outliers import compute_penalized_scores, penalize_dissimilar_boxes
from devit_model.state_dicts import StateDict
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes


def load_statistics(fitted_state: StateDict, device: torch.device) -> StateDict:
    """Return the tensors of a bank's `fitted_state` that belong to no module, in float32 on `device`."""
    return {key: value.float().to(device) for key, value in fitted_state.items() if "." not in key}


@dataclass(frozen=True)
class PrototypeModel(DetectionModel):
    """Runs the heads under autocast, then lowers the scores of boxes that are dissimilar to their class's examples.

    The heads are called as `heads(image_features, prototypes, with_masks, class_mask, thresholds)`.

    Attributes:
        statistics: The bank's per-class statistics for the similarity penalty, on the device. May be empty.
    """

    prototypes: Prototypes
    statistics: StateDict

    @classmethod
    def create(cls, encoder: Encoder, heads: DetectionHeads, device_config: DeviceConfig, bank: BankState) -> Self:
        """Assemble the frozen `encoder` and `heads` on `device_config` with the prototypes and statistics of `bank`."""
        assert bank.prototypes is not None
        statistics = load_statistics(bank.fitted_state, device_config.device)
        return cls(encoder, heads, device_config, bank.prototypes, statistics)

    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        if class_mask is not None:
            class_mask = copy_to_device(class_mask, self.device_config.device)
        if thresholds is not None:
            thresholds = copy_to_device(thresholds, self.device_config.device)
        with self.device_config.autocast():
            results = self.heads(image_features, self.prototypes, with_masks, class_mask, thresholds)
        record_finite(*(detections.masks for detections in results if detections.masks is not None))
        return [
            penalize_dissimilar_boxes(detections, encoded.features, self.statistics)
            for detections, encoded in zip(results, image_features, strict=True)
        ]

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs | None:
        """See `DetectionModel.prepare_inputs`."""
        return self.encoder.prepare_inputs(images)

    def detect_padded(self, inputs: StaticInputs, thresholds: Tensor | None = None) -> DetectionBatch:
        """See `DetectionModel.detect_padded`."""
        assert isinstance(self.heads, DevitHeads)
        image_features = self.encoder.complete_features(inputs)
        with self.device_config.autocast():
            batch = self.heads.detect_padded(image_features, self.prototypes, thresholds=thresholds)
        scores = compute_penalized_scores(batch, inputs["features"], self.statistics)
        return DetectionBatch(batch.boxes / inputs["bounds"][:, None], scores, batch.labels)
