"""Fit a `devit_owl` bank by running its stages in order.

A stage that trains does so on each of two folds, and validates on the other. If cross-validation selects its component,
the weights of the two folds are averaged, and trained further on the whole support set.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from devit_model.config import ScoreFusionConfig
from devit_model.state_dicts import StateDict
from prototypes.bank.schema import ComponentChoice
from prototypes.fitting.adapted_proposer import fit_adapted_proposer
from prototypes.fitting.crop_refiner import fit_crop_refiner
from prototypes.fitting.outlier_filter import fit_outlier_filter
from prototypes.fitting.patch_matcher import fit_patch_matcher
from prototypes.fitting.search import HyperparameterSearch
from prototypes.fitting.self_training import run_self_training
from prototypes.fitting.stage import FitContext, FitState
from prototypes.fitting.symmetry import find_invariant_transforms
from prototypes.fitting.tuning import use_fixed_seed
from prototypes.validation.ignore_regions import add_ignore_regions
from prototypes.validation.results import ValidationResult

_STAGES = (fit_adapted_proposer, fit_crop_refiner, fit_patch_matcher, run_self_training)
# The stages add their score weights, and tune these values if there are folds.
_INITIAL_CONFIG = ScoreFusionConfig({}, adapted_box_weight=0.75, crop_logit_threshold=-2.5, box_delta_weight=0.5)


@dataclass(frozen=True)
class FitResult:
    """What fitting adds to a bank."""

    fusion_config: ScoreFusionConfig
    fitted_state: StateDict
    choices: list[ComponentChoice]
    validation_results: list[ValidationResult]  # Of the selected configuration. Empty if there are no folds.


def fit_components(context: FitContext, unfitted_results: Sequence[ValidationResult]) -> FitResult:
    """Fit all components. The result is deterministic.

    Args:
        context: The support set, its folds and the unfitted model.
        unfitted_results: The leave-one-out detections of the unfitted model, which reveal unannotated objects.

    Returns:
        The selected components with their configuration and cross-validation results.
    """
    with use_fixed_seed():
        transforms = find_invariant_transforms(list(context.samples.values()), context.unfitted_heads.encoder.backbone)
        state = FitState(
            heads=replace(context.unfitted_heads, fusion_config=replace(_INITIAL_CONFIG, tta_transforms=transforms)),
            training_samples=add_ignore_regions(context.samples, unfitted_results, context.class_count),
        )
        for run_stage in _STAGES:
            state = run_stage(context, state)

    fusion_config = state.heads.fusion_config
    tensors = state.heads.components.tensors | fit_outlier_filter(context.instances, context.class_count)
    return FitResult(
        fusion_config=fusion_config,
        fitted_state=replace(state.heads.components, tensors=tensors).get_state(),
        choices=list(state.choices),
        validation_results=HyperparameterSearch(state.held_out, context.class_count).compute_results(fusion_config),
    )
