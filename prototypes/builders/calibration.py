"""Set a bank's thresholds and validation report from its held-out detections."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from prototypes.bank.bank import Bank
from prototypes.bank.schema import ValidationReport
from prototypes.builders.settings import BuildSettings
from prototypes.validation.diagnosis import find_validation_errors, make_class_records
from prototypes.validation.results import ValidationDetections, ValidationResult
from prototypes.validation.thresholds import select_logit_thresholds

logger = logging.getLogger("devit")


def calibrate_bank(
    bank: Bank,
    instance_counts: dict[str, int],
    results: Sequence[ValidationResult],
    settings: BuildSettings,
    default_threshold: float,
    prior_logit: float | None = None,
) -> Bank:
    """Complete a bank with its class records and validation report.

    Args:
        bank: The bank without class records.
        instance_counts: The number of examples of each class, by name, in the order of the labels.
        results: The held-out detections. There may be none.
        settings: Provides the target precision or recall, if any.
        default_threshold: The score threshold of every class if neither `results` nor `prior_logit` provide one.
        prior_logit: The expected logit of an object, if the scale of the scores is known.

    Returns:
        The complete bank.
    """
    class_count = len(instance_counts)
    best_results = [result.keep_best_labels() for result in results]
    detections = ValidationDetections.from_results(best_results, class_count) if results else None
    report = bank.validation_report or ValidationReport()
    if detections is None or not detections.true_positives.any():
        if settings.target_precision or settings.target_recall:
            logger.warning("No held-out example was detected, so the target is ignored.")
        logit_thresholds = torch.full([class_count], default_threshold).logit()
        if detections is not None and prior_logit is not None:
            logit_thresholds = select_logit_thresholds(detections, prior_logit=prior_logit)
        classes = make_class_records(instance_counts, logit_thresholds, detections)
        return replace(bank, classes=classes, validation_report=report)

    logit_thresholds = select_logit_thresholds(
        detections, settings.target_precision, settings.target_recall, prior_logit
    )
    logit_offset = 0.0
    if bank.fusion_config:
        # Fused logits have an arbitrary origin. They are shifted so that the thresholds without a target are near 0.5.
        logit_offset = round(-float(select_logit_thresholds(detections).mean()), 3)
        bank = replace(bank, fusion_config=replace(bank.fusion_config, offset=logit_offset))
    confusions, label_issues = find_validation_errors(results, list(instance_counts), logit_thresholds)
    ap = ValidationDetections.from_results(results, class_count).compute_ap()
    report = report.model_copy(update={"ap": round(ap, 4), "confusions": confusions, "label_issues": label_issues})
    classes = make_class_records(instance_counts, logit_thresholds, detections, logit_offset)
    return replace(bank, classes=classes, validation_report=report)
