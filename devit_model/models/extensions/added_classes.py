"""Detect the classes of a fitted bank with its fitted components, and classes added later with the frozen heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from devit_model.models.base import DetectionModel
from devit_model.models.encoder import ImageFeatures
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes

# The key in a bank's `fitted_state` of the number of leading classes that its components were fitted for.
FITTED_CLASS_COUNT = "added_classes.fitted_class_count"


def select_leading_classes(prototypes: Prototypes, class_count: int) -> Prototypes:
    """Return a copy of `prototypes` with only the first `class_count` classes."""
    assert prototypes.embeddings is not None
    return replace(prototypes, classes=prototypes.classes[:class_count], embeddings=prototypes.embeddings[:class_count])


@dataclass(frozen=True)
class AddedClassesModel(DetectionModel):
    """Merges the detections of two models, so that added classes do not change those of the fitted ones.

    Attributes:
        fitted_model: Has only the first `fitted_class_count` classes.
        unfitted_model: Has all classes, and reports only the others.
        fitted_class_count: The number of classes that the bank had when it was fitted.
    """

    prototypes: Prototypes
    fitted_model: DetectionModel
    unfitted_model: DetectionModel
    fitted_class_count: int

    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        fitted_classes = slice(self.fitted_class_count)
        fitted_results = self.fitted_model(
            image_features,
            images,
            with_masks,
            None if class_mask is None else class_mask[fitted_classes],
            None if thresholds is None else thresholds[fitted_classes],
        )
        is_reported = torch.arange(len(self.prototypes.classes)) >= self.fitted_class_count
        if class_mask is not None:
            is_reported &= class_mask.cpu()
        added_results = self.unfitted_model(image_features, images, with_masks, is_reported, thresholds)

        results = []
        for parts in zip(fitted_results, added_results, strict=True):
            detections = DetectionBatch.concatenate([replace(part, proposals=None) for part in parts])
            results.append(detections[detections.scores.argsort(descending=True, stable=True)])
        return results

    def replace_prototypes(self, prototypes: Prototypes) -> Self:
        return replace(
            super().replace_prototypes(prototypes),
            fitted_model=self.fitted_model.replace_prototypes(
                select_leading_classes(prototypes, self.fitted_class_count)
            ),
            unfitted_model=self.unfitted_model.replace_prototypes(prototypes),
        )

    def merge_adapters(self) -> None:
        self.fitted_model.merge_adapters()

    def get_stages(self) -> dict[str, nn.Module]:
        return self.fitted_model.get_stages()
