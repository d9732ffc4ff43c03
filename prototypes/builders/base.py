"""The steps of a bank build that all architectures share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from devit_model.backends.device import DeviceConfig
from devit_model.models.encoder import ImageFeatures
from devit_model.models.factory import build_heads
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes
from prototypes.bank.bank import Bank
from prototypes.bank.models import Model
from prototypes.bank.schema import TilingConfig
from prototypes.builders.calibration import calibrate_bank
from prototypes.builders.settings import BuildSettings
from prototypes.progress import ProgressCallback, track_progress
from prototypes.support.cache import EncoderCache
from prototypes.support.dataset import SupportSet
from prototypes.support.encoding import EncodedSupportSet
from prototypes.unlabeled.collection import CollectionImage
from prototypes.validation.leave_one_out import run_leave_one_out
from prototypes.validation.results import ValidationResult

# Stands in for the class thresholds during validation: detections near this score may exceed `max_detections`.
_PROVISIONAL_THRESHOLD = 0.25


@dataclass(frozen=True)
class BuildRequest:
    """The validated inputs of a build."""

    model: Model
    settings: BuildSettings
    device_config: DeviceConfig
    support_set: SupportSet  # Decoded at no more than the size that the model needs without tiles.
    base_set: SupportSet | None  # Base classes to train on as well.
    use_masks: bool
    progress: ProgressCallback
    cache: EncoderCache
    base_tiling_config: TilingConfig | None = None  # That of the bank that is extended, if any.
    unlabeled_images: Sequence[CollectionImage] = ()  # A diverse sample of the collection.


class BankBuilder(ABC):
    """Builds a bank for one architecture: encodes the support set, computes prototypes, validates, fits and calibrates.

    Args:
        request: The inputs of the build.
    """

    supports_clustering: ClassVar[bool] = False  # Whether `BuildSettings.clustering` may differ from "mean".
    supports_base_data: ClassVar[bool] = False
    supports_fitting: ClassVar[bool] = False
    supports_self_training: ClassVar[bool] = False
    uses_background_images: ClassVar[bool] = False  # Whether the support set includes images without objects.

    def __init__(self, request: BuildRequest) -> None:
        self.request = request
        self.class_count = len(request.support_set.classes)
        is_training = self.supports_fitting and request.settings.fit
        self.device_config = request.device_config.for_training() if is_training else request.device_config
        self.encoder, self.encode_images = request.cache.load_encoder(request.model, self.device_config)
        self.heads = build_heads(request.model.config, request.model.state, self.device_config)

    def build(self) -> Bank:
        """Run all steps, and return the bank."""
        request = self.request
        encoded, tiling_config = self.encode_examples()
        prototypes = self.compute_prototypes(encoded)
        results = self.validate_prototypes(encoded, prototypes)
        bank = Bank(
            model=request.model,
            classes=[],
            prototypes=prototypes.to(torch.device("cpu")),
            tiling_config=tiling_config,
            bands=request.settings.bands,
            instances=encoded.instances.get_state(),
        )
        bank, results = self.adapt_bank(bank, encoded, prototypes, results)
        return self.calibrate(bank, request.support_set.instance_counts, results)

    def calibrate(self, bank: Bank, instance_counts: dict[str, int], results: list[ValidationResult]) -> Bank:
        """Add the records of the classes in `instance_counts` to `bank`, with thresholds from held-out `results`."""
        default_threshold = self.get_default_threshold(bank)
        prior_logit = self.estimate_object_logit(bank, results)
        return calibrate_bank(bank, instance_counts, results, self.request.settings, default_threshold, prior_logit)

    @abstractmethod
    def encode_examples(self) -> tuple[EncodedSupportSet, TilingConfig | None]:
        """Encode the support set, and return it with the tiling that was used, if the architecture has one."""

    @abstractmethod
    def compute_prototypes(self, encoded: EncodedSupportSet) -> Prototypes:
        """Compute the class and background prototypes of `encoded`, on the build's device."""

    def adapt_bank(
        self, bank: Bank, encoded: EncodedSupportSet, prototypes: Prototypes, results: list[ValidationResult]
    ) -> tuple[Bank, list[ValidationResult]]:
        """Add what the architecture learns from the support set beyond its prototypes. By default that is nothing.

        Args:
            bank: The bank with its prototypes, and without class records.
            encoded: The encoded support set.
            prototypes: The bank's prototypes, on the build's device.
            results: The leave-one-out detections of `bank`.

        Returns:
            The adapted bank, and the held-out detections to calibrate its thresholds on.
        """
        return bank, results

    @abstractmethod
    def get_default_threshold(self, bank: Bank) -> float:
        """Return the score threshold of `bank` for the case that validation yields no true positive."""

    def estimate_object_logit(self, bank: Bank, results: list[ValidationResult]) -> float | None:
        """Predict the typical logit of an object for `bank` from `results`, without labels. None if it is unknown."""
        return None

    def validate_prototypes(self, encoded: EncodedSupportSet, prototypes: Prototypes) -> list[ValidationResult]:
        """Run leave-one-out validation of `prototypes` with the frozen heads, on the samples of `encoded`."""
        thresholds = torch.full([self.class_count], _PROVISIONAL_THRESHOLD, device=self.device_config.device)

        def detect(image_features: ImageFeatures, training_prototypes: Prototypes) -> DetectionBatch:
            with self.device_config.autocast():
                return self.heads([image_features], training_prototypes, thresholds=thresholds)[0]

        samples = [] if encoded.has_only_cutouts else list(encoded.samples.values())
        results: list[ValidationResult] = []
        for sample in track_progress(samples, len(samples), "Validating the prototypes", self.request.progress):
            results += run_leave_one_out(detect, prototypes, encoded.instances, sample)
        return results
