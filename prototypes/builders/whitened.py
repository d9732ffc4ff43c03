"""The base class of the builders whose banks have whitened prototypes, and can be tiled and fitted."""

import logging
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch

from devit_model.ops.outliers import MAX_AREA_FRACTIONS, MIN_SIMILARITIES
from devit_model.structures.prototypes import Prototypes
from prototypes.bank.bank import Bank
from prototypes.bank.schema import TilingConfig
from prototypes.builders.base import BankBuilder
from prototypes.builders.negatives import NegativeExamples
from prototypes.fitting.outlier_filter import fit_outlier_filter
from prototypes.support.encoding import EncodedSupportSet, encode_support_set
from prototypes.support.features import build_prototypes
from prototypes.support.tiling import select_tiling_config
from prototypes.validation.results import ValidationResult

logger = logging.getLogger("devit")


class WhitenedBankBuilder(BankBuilder):
    """Selects a tile size, whitens the features, fits the bank if requested, and adds the two filters."""

    supports_fitting = True
    uses_background_images = True
    whitens_background_only: ClassVar[bool] = False  # See `build_prototypes`.

    def encode_examples(self) -> tuple[EncodedSupportSet, TilingConfig]:
        request = self.request
        support_set = request.support_set
        tiling_config = select_tiling_config(support_set, self.encode_images, request.base_tiling_config)
        if tiling_config.tile:  # Tiles are cut from the full-resolution images.
            support_set = support_set.at_full_size()
        encoded = encode_support_set(
            support_set, self.encode_images, tiling_config.tile, request.use_masks, request.progress
        )
        return encoded, tiling_config

    def compute_prototypes(self, encoded: EncodedSupportSet) -> Prototypes:
        return build_prototypes(encoded.support_features, self.class_count, self.whitens_background_only)

    def adapt_bank(
        self, bank: Bank, encoded: EncodedSupportSet, prototypes: Prototypes, results: list[ValidationResult]
    ) -> tuple[Bank, list[ValidationResult]]:
        if self.request.settings.fit and self._check_fittable(encoded):
            bank, results = self.fit_bank(bank, encoded, prototypes, results)
        # The features of cutouts lack the context of a scene, so they cannot define what an outlier is.
        if not encoded.has_only_cutouts and MIN_SIMILARITIES not in bank.fitted_state:
            statistics = fit_outlier_filter(encoded.instances, self.class_count)
            statistics[MAX_AREA_FRACTIONS] = encoded.max_area_fractions
            cpu_statistics = {key: tensor.cpu() for key, tensor in statistics.items()}
            bank = replace(bank, fitted_state=bank.fitted_state | cpu_statistics)
        negatives = NegativeExamples.collect(encoded, results, prototypes)
        bank = replace(bank, fitted_state=bank.fitted_state | negatives.make_state(encoded.instances, prototypes))
        return bank, negatives.filter_results(results, encoded.instances, prototypes)

    @abstractmethod
    def fit_bank(
        self, bank: Bank, encoded: EncodedSupportSet, prototypes: Prototypes, results: list[ValidationResult]
    ) -> tuple[Bank, list[ValidationResult]]:
        """Train on the support set. The arguments and the result are those of `adapt_bank`."""

    def _check_fittable(self, encoded: EncodedSupportSet) -> bool:
        """Return whether the retained samples allow training, and log the reason if they do not."""
        if encoded.has_only_cutouts:
            logger.warning("The bank is not fitted: its examples are cutouts, which contain no background to train on.")
            return False
        labels = torch.cat([sample.object_labels for sample in encoded.samples.values()])
        if len(labels.unique()) < self.class_count:
            logger.warning(
                f"The bank is not fitted: the {len(encoded.samples)} images that are retained for training "
                f"do not cover all {self.class_count:,} classes."
            )
            return False
        return True
