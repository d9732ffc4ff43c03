"""Each study measures one thing on one task. AP, precision, recall and F1 are in percent."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.quality import bank_studies, distillation_studies, fm_fsod_studies
from benchmarks.quality.task import FewShotTask, Predictions, StudyResult, get_thresholds
from devit_model.models.devit_owl.fitted.components import CROP_SCORE_DEFAULTS
from devit_model.state_dicts import drop_key_prefix
from prototypes.annotations.reading import read_annotations
from prototypes.annotations.structures import NEGATIVE
from prototypes.bank.bank import Bank
from prototypes.fitting.search import drop_score_components
from prototypes.structures.boxes import compute_box_iou
from prototypes.support.dataset import SupportSet

_NEGATIVE_CATEGORY_ID = -1
_MATCH_IOU = 0.5
_SHOT_COUNTS = (1, 3, 5)
_ORACLE_THRESHOLD_COUNT = 60
_ORACLE_RANGE_FACTOR = 4  # The oracle accepts from 1/4 to 4 times as many candidates as there are objects.


def measure_component_ablation(task: FewShotTask) -> StudyResult:
    """Evaluate the default bank of `task`, and copies with fewer and fewer of its fitted components."""
    bank = task.get_bank()
    assert bank.fusion_config
    without_patch_matcher = replace(
        bank,
        fusion_config=drop_score_components(bank.fusion_config, "patch_matcher"),
        fitted_state=drop_key_prefix("patch_matcher", bank.fitted_state),
    )
    first_stage_config = replace(
        drop_score_components(bank.fusion_config, *CROP_SCORE_DEFAULTS), crop_size=0, box_delta_weight=0
    )
    banks = {
        "no fit": _remove_fitting(bank),
        "+ adapted proposer": replace(without_patch_matcher, fusion_config=first_stage_config),
        "+ crop refiner": without_patch_matcher,
        "+ patch matcher: the default": bank,
    }
    predictions_by_bank = task.run_banks(banks)
    *_, default_predictions = predictions_by_bank.values()
    thresholds = get_thresholds(bank)
    metrics = default_predictions.compute_metrics(thresholds)
    return {
        **{f"AP, {name}": predictions.compute_ap() for name, predictions in predictions_by_bank.items()},
        **{name: 100 * metrics[name] for name in ("ap50", "precision", "recall", "f1")},
        "f1, multi-label": default_predictions.compute_f1(thresholds, multi_label=True),
        "f1, percent of the oracle's": _compute_relative_f1(default_predictions, bank),
        **{
            f"core-seconds, {name}": predictions.cpu_seconds_per_image
            for name, predictions in predictions_by_bank.items()
        },
    }


def measure_fitted_bank(task: FewShotTask) -> StudyResult:
    """Evaluate only the default bank of `task`, to compare values of `--model`, `--effort` and `--tta`."""
    bank = task.get_bank()
    predictions = task.run_detector(task.make_detector(bank))
    metrics = predictions.compute_metrics(get_thresholds(bank))
    return {
        "AP": predictions.compute_ap(),
        **_compute_f1_rows(predictions, bank),
        **{name: 100 * metrics[name] for name in ("ap50", "precision", "recall")},
        "core-seconds": predictions.cpu_seconds_per_image,
        "build core-minutes": task.get_build_seconds() / 60,
    }


def measure_unfitted_bank(task: FewShotTask) -> StudyResult:
    """Evaluate only the `--no-fit` bank of `task`, which is quick, to compare values of `--precision`."""
    bank = task.get_bank(fit=False)
    # AP is measured as in the ablation's row "no fit". F1 needs the bank's calibrated thresholds.
    uncalibrated, calibrated = task.run_banks({"uncalibrated": _remove_fitting(bank), "calibrated": bank}).values()
    return {
        "AP": uncalibrated.compute_ap(),
        **_compute_f1_rows(calibrated, bank),
        "core-seconds": uncalibrated.cpu_seconds_per_image,
    }


def measure_baseline(task: FewShotTask) -> StudyResult:
    """Evaluate image-guided OWL-ViT on `task`."""
    from benchmarks.quality.baseline import OwlVitBaseline  # Slow to import.

    baseline = OwlVitBaseline(SupportSet(read_annotations(task.directory / "support")))
    return {"AP": task.run_predictors({"baseline": baseline.detect})["baseline"].compute_ap()}


def measure_out_of_domain_detections(task: FewShotTask, fit: bool) -> StudyResult:
    """Count what the bank of `task`, built with or without `fit`, accepts in tasks that share no class with it."""
    return task.count_out_of_domain_detections(task.make_detector(task.get_bank(fit=fit)))


def measure_negative_examples(task: FewShotTask) -> StudyResult:
    """Hold out every second class of `task`, and compare leaving its boxes unlabeled with marking them as negatives."""
    support_set = task.read_support_set()
    categories = support_set["categories"][::2]
    category_ids = {category["id"] for category in categories}
    class_names = {category["name"] for category in categories}
    positives = []
    negatives = []
    for annotation in support_set["annotations"]:
        if annotation["category_id"] in category_ids:
            positives.append(annotation)
        else:
            negatives.append(annotation | {"category_id": _NEGATIVE_CATEGORY_ID})
    negative_category = {"id": _NEGATIVE_CATEGORY_ID, "name": NEGATIVE}
    without_negatives = support_set | {"categories": categories, "annotations": positives}
    with_negatives = support_set | {
        "categories": [*categories, negative_category],
        "annotations": positives + negatives,
    }
    banks = {
        "without negatives": task.get_bank("half", without_negatives),
        "with negatives": task.get_bank("half-negatives", with_negatives),
    }
    result = {}
    for name, predictions in task.run_banks(banks).items():
        thresholds = get_thresholds(banks[name])
        result[f"held-out objects accepted, {name}"] = _compute_held_out_rate(predictions, thresholds, class_names)
        result[f"recall, {name}"] = 100 * predictions.compute_metrics(thresholds)["recall"]
    return result


def measure_masks(task: FewShotTask) -> StudyResult:
    """Evaluate boxes and masks. The result is empty unless every query object of `task` has a mask."""
    if not all(instance.segmentation for image in task.ground_truth.images for instance in image.objects):
        return {}
    predictions = task.run_detector(task.make_detector(task.get_bank(), masks=True))
    metrics = predictions.compute_metrics(masks=True)
    return {
        "box AP": 100 * metrics["ap"],
        "mask AP": 100 * metrics["mask"]["ap"],
        "core-seconds": predictions.cpu_seconds_per_image,
    }


def measure_shot_counts(task: FewShotTask, fit: bool) -> StudyResult:
    """Evaluate banks of `task` with 1, 3 and 5 examples per class, built with or without `fit`."""
    banks = {
        f"{count}-shot": task.get_bank(f"{count}-shot", task.read_support_set(count), fit) for count in _SHOT_COUNTS
    }
    predictions_by_bank = task.run_banks(banks)
    result = {f"AP, {name}": predictions.compute_ap() for name, predictions in predictions_by_bank.items()}
    for name, predictions in predictions_by_bank.items():
        result[f"f1, percent of the oracle's, {name}"] = _compute_relative_f1(predictions, banks[name])
    return result


def _remove_fitting(bank: Bank) -> Bank:
    """Get the bank that `--no-fit` gives, except for its thresholds: at 1, no image exceeds 100 candidates."""
    classes = [record.model_copy(update={"threshold": 1}) for record in bank.classes]
    return replace(bank, fusion_config=None, classes=classes)


def _compute_f1_rows(predictions: Predictions, bank: Bank) -> StudyResult:
    thresholds = get_thresholds(bank)
    return {
        "f1": predictions.compute_f1(thresholds),
        "f1, multi-label": predictions.compute_f1(thresholds, multi_label=True),
    }


def _compute_relative_f1(predictions: Predictions, bank: Bank) -> float:
    """Compute F1 at the bank's thresholds, in percent of an oracle's that picks the best threshold for all classes."""
    scores = np.sort([candidate["score"] for sample in predictions.samples for candidate in sample.candidates])[::-1]
    ground_truth = predictions.ground_truth
    object_count = sum(ground_truth.count_objects().values())
    max_rank = min(_ORACLE_RANGE_FACTOR * object_count, len(scores) - 1)
    ranks = np.geomspace(object_count / _ORACLE_RANGE_FACTOR, max_rank, _ORACLE_THRESHOLD_COUNT).astype(int)
    oracle_f1 = max(predictions.compute_f1(dict.fromkeys(ground_truth.classes, score)) for score in scores[ranks])
    return 100 * predictions.compute_f1(get_thresholds(bank)) / oracle_f1


def _compute_held_out_rate(predictions: Predictions, thresholds: dict[str, float], class_names: set[str]) -> float:
    """Compute the percentage of objects outside `class_names` that a candidate above its threshold matches."""
    match_flags = []
    for sample in predictions.samples:
        boxes = [
            candidate["box"] for candidate in sample.candidates if candidate["score"] >= thresholds[candidate["label"]]
        ]
        for instance in sample.ground_truth.objects:
            if instance.label not in class_names:
                match_flags.append(any(compute_box_iou(box, instance.box) >= _MATCH_IOU for box in boxes))
    return 100 * float(np.mean(match_flags))


DEFAULT_STUDY = "parts"
STUDIES: dict[str, Callable[[FewShotTask], StudyResult]] = {  # By the value of `--study`.
    DEFAULT_STUDY: measure_component_ablation,
    "whole": measure_fitted_bank,
    "unfitted": measure_unfitted_bank,
    "baseline": measure_baseline,
    "foreign": partial(measure_out_of_domain_detections, fit=True),
    "unfitted-foreign": partial(measure_out_of_domain_detections, fit=False),
    "rivals": measure_negative_examples,
    "masks": measure_masks,
    "shots": partial(measure_shot_counts, fit=True),
    "unfitted-shots": partial(measure_shot_counts, fit=False),
    "sparse": bank_studies.measure_sparse_examples,
    "names": bank_studies.measure_class_names,
    "unlabeled": bank_studies.measure_self_training,
    "added-class": partial(bank_studies.measure_added_class, fit=True),
    "unfitted-added-class": partial(bank_studies.measure_added_class, fit=False),
    "distilled": distillation_studies.measure_student,
    "distilled-examples": distillation_studies.measure_student_without_collection,
    "fm-unfitted": partial(fm_fsod_studies.measure_detection, fit=False),
    "fm-fitted": partial(fm_fsod_studies.measure_detection, fit=True),
    "fm-naming": fm_fsod_studies.measure_classification,
}
