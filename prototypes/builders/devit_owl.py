"""Build a bank for DE-ViT with the OWL-ViT proposer, the default architecture."""

import logging
from dataclasses import replace

import torch

from devit_model.backends.device import DeviceConfig
from devit_model.config import ScoreFusionConfig
from devit_model.models.devit_owl.fitted.components import FittedComponents
from devit_model.models.devit_owl.fitted.heads import FittedHeads
from devit_model.models.devit_owl.heads import DevitOwlHeads
from devit_model.ops.boxes import compute_max_iou
from devit_model.structures.prototypes import Prototypes
from prototypes.bank.bank import Bank
from prototypes.bank.schema import ValidationReport
from prototypes.builders.base import BuildRequest
from prototypes.builders.whitened import WhitenedBankBuilder
from prototypes.fitting.fitter import fit_components
from prototypes.fitting.input_sizes import measure_examples, select_input_sizes
from prototypes.fitting.stage import FitContext
from prototypes.support.encoding import EncodedSupportSet
from prototypes.support.samples import SupportSample
from prototypes.unlabeled.tiles import read_training_tiles
from prototypes.validation.folds import make_folds
from prototypes.validation.results import LOGIT_EPSILON, MATCH_IOU, ValidationResult

logger = logging.getLogger("devit")

_DEFAULT_UNFITTED_THRESHOLD = 0.45
_DEFAULT_FITTED_THRESHOLD = 0.15

# Without fitting, the logit of a typical object is a linear function of that of an image's 10th detection.
_REFERENCE_RANK = 10
_OBJECT_LOGIT_SLOPE = 0.4
_OBJECT_LOGIT_INTERCEPT = -0.2

# The time budget of a build on a CPU in float32, and its measured costs on two cores, in seconds.
_BUDGET_SECONDS_PER_SAMPLE = 5.7
_MIN_BUDGET_SAMPLE_COUNT = 100  # So the budget is at least about ten minutes.
_STARTUP_SECONDS = 15
_ENCODING_SECONDS_PER_SAMPLE = 1.9
_VALIDATION_SECONDS_PER_SAMPLE = 1.35
_MAX_VALIDATION_SAMPLE_COUNT = 72  # In both folds together.
_TRAINING_SECONDS = 850  # At a step multiplier of 1.
_STEP_MULTIPLIER_RESOLUTION = 20  # The default is rounded down to a multiple of 1 / 20.


class DevitOwlBankBuilder(WhitenedBankBuilder):
    """Fits the adapted proposer, the crop refiner and the patch matcher. The heads stay frozen."""

    supports_self_training = True
    whitens_background_only = True

    def __init__(self, request: BuildRequest) -> None:
        """Select the input sizes, unless `request` extends a bank, whose sizes stay."""
        if request.settings.reduce_resolution and request.base_tiling_config is None:
            object_sizes, image_side = measure_examples(request.support_set)
            config = select_input_sizes(request.model.config, object_sizes, image_side, request.settings.fit)
            record = request.model.record.model_copy(update={"config": config})
            request = replace(request, model=replace(request.model, record=record))
        super().__init__(request)

    def fit_bank(
        self, bank: Bank, encoded: EncodedSupportSet, prototypes: Prototypes, results: list[ValidationResult]
    ) -> tuple[Bank, list[ValidationResult]]:
        assert isinstance(self.heads, DevitOwlHeads)
        samples = encoded.samples
        folds = make_folds(samples, encoded.instances, prototypes)
        # Without folds, unannotated objects are learned as background, and no validation can reveal the damage.
        # That risk is only accepted if the frozen proposer fails anyway.
        if not folds and is_proposer_adequate(list(samples.values())):
            logger.warning("The bank is not fitted: cross-validation needs a second example of at least one class.")
            return bank, results

        step_multiplier = self.request.settings.effort or get_default_step_multiplier(self.device_config, len(samples))
        unfitted_heads = FittedHeads(
            self.encoder, self.heads, self.device_config, prototypes, FittedComponents(), ScoreFusionConfig({})
        )
        progress = self.request.progress
        tile_size = bank.tiling_config.tile if bank.tiling_config else None
        unlabeled_images = read_training_tiles(self.request.unlabeled_images, tile_size, progress)
        context = FitContext(
            unfitted_heads, samples, encoded.instances, folds, step_multiplier, progress, unlabeled_images
        )
        fit_result = fit_components(context, results)
        fitted_bank = replace(
            bank,
            fusion_config=fit_result.fusion_config,
            fitted_state=fit_result.fitted_state,
            validation_report=ValidationReport(effort=step_multiplier, choices=fit_result.choices),
        )
        return fitted_bank, fit_result.validation_results

    def estimate_object_logit(self, bank: Bank, results: list[ValidationResult]) -> float | None:
        scores = torch.cat([torch.zeros(0), *(result.detections.scores.cpu() for result in results)])
        if bank.fusion_config or not len(scores):
            return None
        reference_score = scores.topk(min(len(scores), _REFERENCE_RANK * len(results))).values[-1]
        return _OBJECT_LOGIT_SLOPE * float(reference_score.logit(LOGIT_EPSILON)) + _OBJECT_LOGIT_INTERCEPT

    def get_default_threshold(self, bank: Bank) -> float:
        return _DEFAULT_FITTED_THRESHOLD if bank.fusion_config else _DEFAULT_UNFITTED_THRESHOLD


def is_proposer_adequate(samples: list[SupportSample]) -> bool:
    """Return whether the median object in `samples` has a frozen proposal with an IoU of at least 0.5."""
    ious = [compute_max_iou(sample.object_boxes, sample.image_features.proposals.boxes) for sample in samples]
    return bool(torch.cat(ious).median() >= MATCH_IOU)


def get_default_step_multiplier(device_config: DeviceConfig, sample_count: int) -> float:
    """Select the step multiplier for a build without `effort`.

    Args:
        device_config: The device and precision of training.
        sample_count: The number of images or tiles to train on.

    Returns:
        1, except on a CPU in float32, which is a third as fast. There it is the multiplier at which the build takes
        about ten minutes on two cores for up to 100 samples, and proportionally longer for more.
    """
    if device_config.device.type != "cpu" or device_config.dtype != torch.float32:
        return 1.0
    budget_seconds = _BUDGET_SECONDS_PER_SAMPLE * max(sample_count, _MIN_BUDGET_SAMPLE_COUNT)
    overhead_seconds = (
        _STARTUP_SECONDS
        + _ENCODING_SECONDS_PER_SAMPLE * sample_count
        + _VALIDATION_SECONDS_PER_SAMPLE * min(sample_count, _MAX_VALIDATION_SAMPLE_COUNT)
    )
    training_seconds = budget_seconds - overhead_seconds
    return int(_STEP_MULTIPLIER_RESOLUTION * training_seconds / _TRAINING_SECONDS) / _STEP_MULTIPLIER_RESOLUTION
