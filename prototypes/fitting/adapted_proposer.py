"""Fit the first stage, which scores all proposals: LoRA adapters on the proposer, which replace its frozen pass."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from devit_model.config import ScoreFusionConfig
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.devit_owl.fitted.components import FittedComponents
from devit_model.models.devit_owl.fitted.heads import FittedHeads
from devit_model.models.devit_owl.model import DevitOwlEncoder
from devit_model.structures.prototypes import Prototypes
from prototypes.bank.schema import ComponentChoice
from prototypes.fitting.mosaic import MosaicSampler
from prototypes.fitting.proposer_training import PROPOSER_LEARNING_RATES, compute_mosaic_loss
from prototypes.fitting.search import HeldOutCandidates, HyperparameterSearch, drop_score_components
from prototypes.fitting.stage import FitContext, FitState
from prototypes.fitting.training_images import TrainingImage
from prototypes.fitting.tuning import StepBudget, average_weights, train_copy
from prototypes.progress import track_progress
from prototypes.support.samples import SupportSample
from prototypes.validation.ignore_regions import add_ignore_regions
from prototypes.validation.results import ValidationDetections

_INITIAL_WEIGHTS = {"prototypes": 0.5, "classifier": 0.5, "adapted_proposer": 0.8}
_FROZEN_WEIGHTS = {"prototypes": 1.0, "classifier": 1.0}
# The score components that are ablated, with their stored names in the validation report.
_OPTIONAL_COMPONENTS = {"classifier": "classifier", "adapted_proposer": "tuned scores"}
_STORED_NAME = "tuned proposer"
# A fold trains on half of the examples for a quarter of the steps, so it underestimates the final run. The adapted
# proposer is therefore dropped only if it trails the frozen one by more than this AP, and never below the second.
_FOLD_AP_DEFICIT = 0.03
_MIN_FROZEN_AP = 0.25

_GPU_BATCH_SIZE = 4
_FOLD_STEP_COUNT = 130
_FINAL_STEP_COUNT = 340

_CROP_THRESHOLD_QUANTILE = 0.25  # Of the true positives' logits. Crops of lower candidates rarely contain an object.


def fit_adapted_proposer(context: FitContext, state: FitState) -> FitState:
    """Cross-validate the adapted proposer against the frozen one and, if it is selected, train it on all samples.

    Args:
        context: The inputs of the fit.
        state: The initial state, whose heads have no components.

    Returns:
        The state with the first stage's components, score weights and held-out candidates.
    """
    unfitted_heads = context.unfitted_heads
    encoder = unfitted_heads.encoder
    assert isinstance(encoder, DevitOwlEncoder)
    budget = StepBudget(context, "Training the proposer's LoRA adapters", _FOLD_STEP_COUNT, _FINAL_STEP_COUNT)

    def fit_heads(
        initial_proposer: AdaptedProposer,
        config: ScoreFusionConfig,
        prototypes: Prototypes,
        training_samples: dict[int, SupportSample],
        step_count: int,
    ) -> FittedHeads:
        components = FittedComponents(adapted_proposer=initial_proposer)
        heads = replace(unfitted_heads, prototypes=prototypes, components=components, fusion_config=config)
        images = [TrainingImage.from_support_sample(sample) for sample in training_samples.values()]
        return train_proposer(heads, [(1, images)], step_count, context.rng, budget.report_step)

    config = replace(state.heads.fusion_config, weights=_INITIAL_WEIGHTS, proposer_size=encoder.proposer_size)
    proposer = AdaptedProposer(encoder.proposer, context.class_count).to(unfitted_heads.device_config.device)
    if context.folds:
        fold_heads = []
        for fold in context.folds:
            fold_samples = fold.get_training_samples(state.training_samples)
            fold_heads.append(fit_heads(proposer, config, fold.prototypes, fold_samples, budget.fold_step_count))
        held_out = _compute_held_out_candidates(context, fold_heads, "Cross-validating the adapted proposer")
        search = HyperparameterSearch(held_out, context.class_count)
        config, component_choices = _tune_fusion_config(search, config)
        results = search.compute_results(config)
        detections = ValidationDetections.from_results(results, context.class_count)

        frozen_state, frozen_ap = _validate_frozen_proposer(context, state, config)
        gain = detections.compute_ap() - frozen_ap
        is_used = gain > -_FOLD_AP_DEFICIT or frozen_ap < _MIN_FROZEN_AP
        choice = ComponentChoice(part=_STORED_NAME, used=is_used, gain=round(gain, 4))
        if not is_used:
            return replace(frozen_state, choices=[*state.choices, choice])

        config = _set_crop_threshold(config, detections)
        state = replace(
            state,
            training_samples=add_ignore_regions(state.training_samples, results, context.class_count),
            held_out=held_out,
            choices=[*state.choices, choice, *component_choices],
        )
        fold_proposers = [heads.components.adapted_proposer for heads in fold_heads]
        proposer = average_weights([module for module in fold_proposers if module is not None])

    heads = fit_heads(proposer, config, unfitted_heads.prototypes, state.training_samples, budget.final_step_count)
    return replace(state, heads=heads)


def train_proposer(
    heads: FittedHeads,
    datasets: Sequence[tuple[float, Sequence[TrainingImage]]],
    step_count: int,
    rng: random.Random,
    on_step_end: Callable[[], None],
) -> FittedHeads:
    """Return a copy of `heads` whose adapted proposer is trained for `step_count` more steps.

    Args:
        heads: They have an adapted proposer, which is not modified.
        datasets: As for `MosaicSampler`.
        step_count: The number of optimizer steps.
        rng: The source of the mosaics.
        on_step_end: Called after each step.
    """
    encoder = heads.encoder
    initial_proposer = heads.components.adapted_proposer
    assert isinstance(encoder, DevitOwlEncoder)
    assert initial_proposer is not None
    sampler = MosaicSampler(datasets, heads.fusion_config.tta_transforms, encoder.proposer_size)
    batch_size = 1 if heads.device_config.device.type == "cpu" else _GPU_BATCH_SIZE

    def compute_loss(proposer: AdaptedProposer) -> Tensor:
        mosaics = [sampler.sample(rng) for _ in range(batch_size)]
        return compute_mosaic_loss(proposer, encoder.proposer, heads.prototypes, mosaics)

    proposer = train_copy(initial_proposer, compute_loss, PROPOSER_LEARNING_RATES, step_count, on_step_end)
    return replace(heads, components=replace(heads.components, adapted_proposer=proposer))


def _tune_fusion_config(
    search: HyperparameterSearch, config: ScoreFusionConfig
) -> tuple[ScoreFusionConfig, list[ComponentChoice]]:
    """Tune the score weights and the box blend, then drop each optional score component that lowers AP."""
    config = search.tune_score_weights(config, list(config.weights))
    config = search.tune_blend_weight(config, "adapted_box_weight")
    choices = []
    for name, stored_name in _OPTIONAL_COMPONENTS.items():
        config, choice = search.select_component(stored_name, config, drop_score_components(config, name))
        choices.append(choice)
    return config, choices


def _validate_frozen_proposer(
    context: FitContext, state: FitState, adapted_config: ScoreFusionConfig
) -> tuple[FitState, float]:
    """Return the state that results if the first stage stays frozen, and its cross-validated AP."""
    config = replace(adapted_config, weights=_FROZEN_WEIGHTS, adapted_box_weight=0, proposer_size=None)
    heads = replace(context.unfitted_heads, fusion_config=config)
    fold_heads = [replace(heads, prototypes=fold.prototypes) for fold in context.folds]
    held_out = _compute_held_out_candidates(context, fold_heads, "Cross-validating the frozen proposer")
    detections = HyperparameterSearch(held_out, context.class_count).compute_detections(config)
    heads = replace(heads, fusion_config=_set_crop_threshold(config, detections))
    return replace(state, heads=heads, held_out=held_out), detections.compute_ap()


def _compute_held_out_candidates(
    context: FitContext, fold_heads: Sequence[FittedHeads], stage_name: str
) -> list[HeldOutCandidates]:
    """Run each fold's heads on that fold's validation samples."""
    fold_samples = [(index, sample) for index, fold in enumerate(context.folds) for sample in fold.validation_samples]
    held_out = []
    for fold_index, sample in track_progress(fold_samples, len(fold_samples), stage_name, context.progress):
        heads = fold_heads[fold_index]
        candidates = heads.compute_candidates([sample.image_features], [sample.image])
        held_out.append(HeldOutCandidates(fold_index, sample, heads, candidates))
    return held_out


def _set_crop_threshold(config: ScoreFusionConfig, detections: ValidationDetections) -> ScoreFusionConfig:
    """Set the logit from which a candidate gets a crop. Without true positives, `config` is returned unchanged."""
    logits = detections.logits[detections.true_positives]
    if not len(logits):
        return config
    return replace(config, crop_logit_threshold=round(float(logits.quantile(_CROP_THRESHOLD_QUANTILE)), 3))
