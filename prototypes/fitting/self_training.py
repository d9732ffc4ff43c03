"""The last stage: continue training the adapted proposer on the whole bank's pseudo-labels for unlabeled images.

The teacher corrects its proposer: DINOv2 checks each class independently, and the crop refiner moves the boxes. Each
fold repeats the procedure with its own components as the teacher, so that its held-out examples can judge it.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from devit_model.models.devit_owl.fitted.heads import FittedHeads
from prototypes.bank.schema import ComponentChoice
from prototypes.fitting.adapted_proposer import train_proposer
from prototypes.fitting.search import HeldOutCandidates, HyperparameterSearch
from prototypes.fitting.stage import FitContext, FitState
from prototypes.fitting.training_images import TrainingImage
from prototypes.fitting.tuning import StepBudget
from prototypes.progress import track_progress
from prototypes.support.samples import SupportSample
from prototypes.unlabeled.pseudo_labels import select_pseudo_labels
from prototypes.validation.results import ValidationDetections
from prototypes.validation.thresholds import select_logit_thresholds

logger = logging.getLogger("devit")

_STORED_NAME = "self-training"  # In the validation report.
_FOLD_STEP_COUNT = 200
_FINAL_STEP_COUNT = 900
_EXAMPLE_FRACTION = 0.4  # Of the training crops. The others are pseudo-labeled.


def run_self_training(context: FitContext, state: FitState) -> FitState:
    """Learn from `context.unlabeled_images`, if there are any, and if that raises the cross-validated AP.

    Args:
        context: The inputs of the fit.
        state: The state after all other stages.

    Returns:
        The state with the new adapted proposer, if it is used.
    """
    if not context.unlabeled_images:
        return state
    if state.heads.components.adapted_proposer is None or not state.held_out:
        logger.warning("--unlabeled is not used: it needs a cross-validated adapted proposer, which this bank lacks.")
        return state
    config = state.heads.fusion_config
    search = HyperparameterSearch(state.held_out, context.class_count)
    results = [result.keep_best_labels() for result in search.compute_results(config)]
    detections = ValidationDetections.from_results(results, context.class_count)
    if not detections.true_positives.any():
        logger.warning("--unlabeled is not used: the bank detects none of its held-out examples.")
        return state
    thresholds = select_logit_thresholds(detections).sigmoid()
    heads_by_fold = {item.fold_index: replace(item.heads, fusion_config=config) for item in state.held_out}
    fold_images, final_images = _label_images(context, list(heads_by_fold.values()), state.heads, thresholds)
    budget = StepBudget(context, "Self-training", _FOLD_STEP_COUNT, _FINAL_STEP_COUNT)

    def train_heads(
        heads: FittedHeads, samples: dict[int, SupportSample], images: list[TrainingImage], step_count: int
    ) -> FittedHeads:
        examples = [TrainingImage.from_support_sample(sample) for sample in samples.values()]
        datasets = [(_EXAMPLE_FRACTION, examples), (1 - _EXAMPLE_FRACTION, images)]
        return train_proposer(heads, datasets, step_count, context.rng, budget.report_step)

    for (fold_index, heads), images in zip(heads_by_fold.items(), fold_images, strict=True):
        samples = context.folds[fold_index].get_training_samples(state.training_samples)
        heads_by_fold[fold_index] = train_heads(heads, samples, images, budget.fold_step_count)
    stage_name = "Cross-validating self-training"
    held_out = [
        _detect_again(item, heads_by_fold[item.fold_index])
        for item in track_progress(state.held_out, len(state.held_out), stage_name, context.progress)
    ]
    gain = HyperparameterSearch(held_out, context.class_count).compute_ap(config) - search.compute_ap(config)
    choice = ComponentChoice(part=_STORED_NAME, used=gain > 0, gain=round(gain, 4))
    state = replace(state, choices=[*state.choices, choice])
    if not choice.used:
        return state
    heads = train_heads(state.heads, state.training_samples, final_images, budget.final_step_count)
    return replace(state, heads=heads, held_out=held_out)


def _label_images(
    context: FitContext, fold_teachers: Sequence[FittedHeads], final_teacher: FittedHeads, thresholds: Tensor
) -> tuple[list[list[TrainingImage]], list[TrainingImage]]:
    """Return the images that each of `fold_teachers` labels in turn, and all images as `final_teacher` labels them."""
    fold_images: list[list[TrainingImage]] = [[] for _ in fold_teachers]
    final_images: list[TrainingImage] = []
    images = context.unlabeled_images
    for index, image in enumerate(track_progress(images, len(images), "Labeling a sample", context.progress)):
        (image_features,) = final_teacher.encoder([image], with_proposals=False)
        fold_index = index % len(fold_teachers)
        for teacher, labeled_images in (
            (fold_teachers[fold_index], fold_images[fold_index]),
            (final_teacher, final_images),
        ):
            (detections,) = teacher([image_features], [image.to(teacher.device_config.device)])
            boxes = detections.boxes.cpu() / torch.tensor(image_features.size[::-1] * 2)
            targets = select_pseudo_labels(boxes, detections.scores.cpu(), detections.labels.cpu(), thresholds)
            labeled_images.append(TrainingImage(image.cpu, targets.boxes, targets.labels, targets.confidences, True))
    return fold_images, final_images


def _detect_again(item: HeldOutCandidates, fold_heads: FittedHeads) -> HeldOutCandidates:
    """Run all stages on the sample of `item`, with the adapted proposer of `fold_heads`."""
    components = replace(item.heads.components, adapted_proposer=fold_heads.components.adapted_proposer)
    heads = replace(fold_heads, components=components)
    candidates = heads.compute_candidates([item.sample.image_features], [item.sample.image])
    return replace(item, heads=heads, candidates=candidates).apply_crop_components(components, heads.fusion_config)
