"""Fit the crop refiner: LoRA adapters on the backbone, which reclassify and refine a crop of each likely candidate."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.backbones.dinov2 import Dinov2
from devit_model.models.devit_owl.fitted.components import FittedComponents
from devit_model.models.devit_owl.fitted.crop_refiner import CropRefiner
from devit_model.models.devit_owl.fitted.losses import compute_crop_refiner_loss
from devit_model.transforms.crops import CROP_CONTEXT, get_crop_batch_size, iterate_crop_batches
from prototypes.fitting.crop_sampler import CropSampler, select_crop_size
from prototypes.fitting.search import HyperparameterSearch
from prototypes.fitting.stage import FitContext, FitState
from prototypes.fitting.tuning import StepBudget, average_weights, train_copy
from prototypes.progress import track_progress
from prototypes.support.clustering import compute_class_means
from prototypes.support.samples import SupportSample

_INITIAL_WEIGHTS = {"crop_class": 1.0, "crop_fit": 0.55}
_STORED_NAME = "second look"  # In the validation report.

# The maximum number of patches along a crop's side. The larger one applies above `_LARGE_CROP_STEP_MULTIPLIER`.
_MAX_PATCH_COUNT = 12
_LARGE_MAX_PATCH_COUNT = 16
_LARGE_CROP_STEP_MULTIPLIER = 2

_LEARNING_RATES = {"adapters": 5e-4, "readout": 1e-3, "patch_projection": 1e-3, "layout_head": 1e-3}
_FOLD_STEP_COUNT = 70
_FINAL_STEP_COUNT = 220


def fit_crop_refiner(context: FitContext, state: FitState) -> FitState:
    """Cross-validate the crop refiner and, if it raises AP or there are no folds, train it on all samples.

    Args:
        context: The inputs of the fit.
        state: The state after the first stage.

    Returns:
        The state with the crop refiner, if it is used.
    """
    backbone = state.heads.encoder.backbone
    is_large = context.step_multiplier > _LARGE_CROP_STEP_MULTIPLIER
    max_patch_count = _LARGE_MAX_PATCH_COUNT if is_large else _MAX_PATCH_COUNT
    crop_size = select_crop_size(list(state.training_samples.values()), CROP_CONTEXT, max_patch_count)
    first_stage_config = state.heads.fusion_config
    config = replace(first_stage_config, weights=first_stage_config.weights | _INITIAL_WEIGHTS, crop_size=crop_size)
    budget = StepBudget(context, "Training the crop refiner", _FOLD_STEP_COUNT, _FINAL_STEP_COUNT)

    refiner = CropRefiner(backbone, context.class_count, crop_size).to(state.heads.device_config.device)
    crop_features = {key: _encode_objects(refiner, backbone, sample) for key, sample in state.training_samples.items()}
    all_features = torch.cat(list(crop_features.values()))
    # The mean is shrunk toward 0, or centering would map the feature of a single example to the zero vector.
    center = all_features.sum(0) / (len(all_features) + 1)
    detected_boxes = _get_first_stage_boxes(context, state)

    def fit_copy(initial_refiner: CropRefiner, samples: dict[int, SupportSample], step_count: int) -> CropRefiner:
        features = []
        for key, sample in samples.items():
            is_training_object = sample.object_mask[: len(crop_features[key])]  # False for a held-out object.
            features.append(crop_features[key][is_training_object])
        labels = torch.cat([sample.object_labels for sample in samples.values()])
        initial_refiner = copy.deepcopy(initial_refiner)
        initial_refiner.center = center
        initial_refiner.prototypes = compute_class_means(
            F.normalize(torch.cat(features) - center), labels, context.class_count
        )
        sampler = CropSampler(list(samples.values()), detected_boxes, config.tta_transforms, crop_size, context.rng)
        return _train_refiner(initial_refiner, backbone, sampler, step_count, budget.report_step)

    if context.folds:
        fold_refiners = [
            fit_copy(refiner, fold.get_training_samples(state.training_samples), budget.fold_step_count)
            for fold in context.folds
        ]
        stage_name = "Cross-validating the crop refiner"
        held_out = []
        for item in track_progress(state.held_out, len(state.held_out), stage_name, context.progress):
            fold_components = FittedComponents(crop_refiner=fold_refiners[item.fold_index])
            held_out.append(item.apply_crop_components(fold_components, first_stage_config))
        search = HyperparameterSearch(held_out, context.class_count)
        config = search.tune_score_weights(config, list(_INITIAL_WEIGHTS))
        config = search.tune_blend_weight(config, "box_delta_weight")
        disabled_config = replace(first_stage_config, box_delta_weight=0)
        config, choice = search.select_component(_STORED_NAME, config, disabled_config, is_expensive=True)
        state = replace(state, choices=[*state.choices, choice])
        if not choice.used:
            return replace(state, heads=replace(state.heads, fusion_config=config))
        state = replace(state, held_out=held_out)
        refiner = average_weights(fold_refiners)

    refiner = fit_copy(refiner, state.training_samples, budget.final_step_count)
    components = replace(state.heads.components, crop_refiner=refiner)
    return replace(state, heads=replace(state.heads, components=components, fusion_config=config))


def _train_refiner(
    initial_refiner: CropRefiner,
    backbone: Dinov2,
    sampler: CropSampler,
    step_count: int,
    on_step_end: Callable[[], None],
) -> CropRefiner:
    # The CPU's batch size is used on every device, so that all devices produce similar banks.
    batch_size = get_crop_batch_size(initial_refiner.crop_size, torch.device("cpu"))

    def compute_loss(refiner: CropRefiner) -> Tensor:
        batch = sampler.sample_batch(batch_size)
        return compute_crop_refiner_loss(refiner(backbone, batch.pixels), batch.labels, batch.ious, batch.box_deltas)

    return train_copy(initial_refiner, compute_loss, _LEARNING_RATES, step_count, on_step_end)


@torch.no_grad()
def _encode_objects(refiner: CropRefiner, backbone: Dinov2, sample: SupportSample) -> Tensor:
    """Return the refiner's feature of each object in `sample`, shape [object_count, feature_width]."""
    boxes = sample.pixel_boxes[sample.object_mask]
    batches = iterate_crop_batches([sample.image] * len(boxes), boxes, refiner.crop_size)
    no_features = refiner.prototypes[:0]  # Gives the result its shape if the sample has no objects.
    return torch.cat([no_features, *(refiner.encode_crops(backbone, batch)[0] for batch in batches)])


def _get_first_stage_boxes(context: FitContext, state: FitState) -> dict[int, Tensor]:
    """Return the first stage's boxes by sample key, in order of descending score, for hard negative mining.

    They are the held-out candidates if there are folds, and otherwise the final heads' candidates in all samples.
    """
    heads = state.heads
    candidates_by_key = {item.sample.key: item.candidates for item in state.held_out}
    if not candidates_by_key:
        for key, sample in context.samples.items():
            candidates_by_key[key] = heads.compute_candidates([sample.image_features], [sample.image])
    boxes_by_key = {}
    for key, candidates in candidates_by_key.items():
        order = heads.compute_logits(candidates)[0].argsort(descending=True)
        boxes_by_key[key] = candidates.compute_boxes(heads.fusion_config)[0, order]
    return boxes_by_key
