"""Select score-fusion weights and components by their cross-validated AP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from devit_model.config import ScoreFusionConfig
from devit_model.models.devit_owl.fitted.candidates import Candidates
from devit_model.models.devit_owl.fitted.components import FittedComponents
from devit_model.models.devit_owl.fitted.heads import FittedHeads
from prototypes.bank.schema import ComponentChoice
from prototypes.support.samples import SupportSample
from prototypes.validation.results import ValidationDetections, ValidationResult

_AP_NOISE_SCALE = 0.07  # The noise in a difference of two APs is this over the square root of the object count.

_PERTURBATION_PAIR_COUNT = 20  # Each random perturbation of the weights is evaluated with both signs.
_LOG_WEIGHT_DEVIATION = 0.7

_BLEND_GRID_SIZE = 5
_BLEND_PRIOR_WIDTH = 0.5
_BLEND_RESOLUTION = 8  # A selected blend weight is a multiple of 1 / 8.


@dataclass(frozen=True)
class HeldOutCandidates:
    """The candidates in a validation sample, before score fusion and NMS."""

    fold_index: int
    sample: SupportSample
    heads: FittedHeads  # Those that computed `candidates`, without seeing the sample's held-out objects.
    candidates: Candidates

    def apply_crop_components(
        self, components: FittedComponents, fusion_config: ScoreFusionConfig
    ) -> HeldOutCandidates:
        """Add the scores of the crop refiner or patch matcher in `components`; `fusion_config` selects the crops."""
        heads = replace(self.heads, components=components, fusion_config=fusion_config)
        image_features = [self.sample.image_features]
        images = [self.sample.image]
        candidates = heads.apply_crop_refiner(self.candidates, image_features, images)
        candidates = heads.apply_patch_matcher(candidates, image_features, images)
        all_components = replace(
            self.heads.components,
            crop_refiner=components.crop_refiner or self.heads.components.crop_refiner,
            patch_matcher=components.patch_matcher or self.heads.components.patch_matcher,
        )
        return replace(self, heads=replace(self.heads, components=all_components), candidates=candidates)


def estimate_ap_noise(samples: Sequence[SupportSample]) -> float:
    """Estimate the difference in AP on `samples` that can arise by chance."""
    object_count = sum(len(sample.object_labels) for sample in samples)
    return _AP_NOISE_SCALE / math.sqrt(max(1, object_count))


def drop_score_components(config: ScoreFusionConfig, *names: str) -> ScoreFusionConfig:
    """Return a copy of `config` without the weights of the score components in `names`."""
    return replace(config, weights={name: weight for name, weight in config.weights.items() if name not in names})


class HyperparameterSearch:
    """Evaluates score-fusion settings on fixed candidates.

    AP on a few examples is noisy. So a value is selected as the softmax-weighted mean of the evaluated ones, with the
    noise as the temperature, and not as their argmax.

    Args:
        held_out: The candidates of all validation samples.
        class_count: The number of classes.
    """

    def __init__(self, held_out: Sequence[HeldOutCandidates], class_count: int) -> None:
        self._held_out = held_out
        self._class_count = class_count
        self.ap_noise = estimate_ap_noise([item.sample for item in held_out])

    def compute_results(self, config: ScoreFusionConfig) -> list[ValidationResult]:
        """Postprocess each sample's candidates with `config`, and match the detections to the ground truth."""
        results = []
        for item in self._held_out:
            heads = replace(item.heads, fusion_config=config)
            (detections,) = heads.postprocess(item.candidates, [item.sample.image_features])
            results.append(ValidationResult.from_detections(item.sample, detections))
        return results

    def compute_detections(self, config: ScoreFusionConfig) -> ValidationDetections:
        """Concatenate the results of `compute_results` for `config`."""
        return ValidationDetections.from_results(self.compute_results(config), self._class_count)

    def compute_ap(self, config: ScoreFusionConfig) -> float:
        """Compute the cross-validated AP of `config`."""
        return self.compute_detections(config).compute_ap()

    def tune_score_weights(self, config: ScoreFusionConfig, names: Sequence[str]) -> ScoreFusionConfig:
        """Tune the weights of the score components in `names` by a log-normal random search around `config`."""

        def scale_weights(log_factors: Tensor) -> ScoreFusionConfig:
            factors = zip(names, log_factors.exp().tolist(), strict=True)
            weights = {name: round(config.weights[name] * factor, 3) for name, factor in factors}
            return replace(config, weights=config.weights | weights)

        perturbations = _LOG_WEIGHT_DEVIATION * torch.randn(_PERTURBATION_PAIR_COUNT, len(names))
        perturbations = torch.cat([perturbations, -perturbations])
        aps = torch.tensor([self.compute_ap(scale_weights(perturbation)) for perturbation in perturbations])
        return scale_weights((aps / self.ap_noise).softmax(0) @ perturbations)

    def tune_blend_weight(self, config: ScoreFusionConfig, field_name: str) -> ScoreFusionConfig:
        """Tune the field `field_name` on a grid over [0, 1], with a Gaussian prior around its value in `config`."""

        def set_field(value: Any) -> ScoreFusionConfig:
            return replace(config, **{field_name: value})

        grid = torch.linspace(0, 1, _BLEND_GRID_SIZE)
        aps = torch.tensor([self.compute_ap(set_field(value)) for value in grid.tolist()])
        prior_penalties = ((grid - getattr(config, field_name)) / _BLEND_PRIOR_WIDTH).square()
        mean_value = float((aps / self.ap_noise - prior_penalties).softmax(0) @ grid)
        return set_field(round(mean_value * _BLEND_RESOLUTION) / _BLEND_RESOLUTION)

    def select_component(
        self, stored_name: str, enabled: ScoreFusionConfig, disabled: ScoreFusionConfig, *, is_expensive: bool = False
    ) -> tuple[ScoreFusionConfig, ComponentChoice]:
        """Decide by an ablation whether a component is used.

        Args:
            stored_name: The component's name in the validation report.
            enabled: The configuration with the component.
            disabled: The configuration without it.
            is_expensive: If true, the component must raise AP by more than the noise. Otherwise it must only not
                lower AP by that much.

        Returns:
            `enabled` or `disabled`, and the record of the decision.
        """
        gain = self.compute_ap(enabled) - self.compute_ap(disabled)
        is_used = gain > (self.ap_noise if is_expensive else -self.ap_noise)
        return enabled if is_used else disabled, ComponentChoice(part=stored_name, used=is_used, gain=round(gain, 4))
