"""Add classes, examples or negatives to an existing bank, without the images that it was built from.

The base bank's whitening, background prototypes and fitted components are kept, so a class without new examples keeps
its prototypes and its threshold.
"""

import logging
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.errors import UserError
from devit_model.models.extensions.added_classes import FITTED_CLASS_COUNT
from devit_model.models.extensions.negatives import NEGATIVES_PREFIX
from devit_model.models.extensions.text_queries import TEXT_LOGIT_SCALE
from devit_model.ops.outliers import CLASS_CENTROIDS, MAX_AREA_FRACTIONS, MIN_SIMILARITIES
from devit_model.state_dicts import StateDict, drop_key_prefix, strip_key_prefix
from devit_model.structures.prototypes import Prototypes, apply_whitening
from prototypes.bank.bank import Bank
from prototypes.bank.schema import ClassRecord, ValidationReport
from prototypes.builders.base import BankBuilder
from prototypes.builders.negatives import NegativeExamples
from prototypes.fitting.outlier_filter import fit_outlier_filter
from prototypes.support.encoding import EncodedSupportSet
from prototypes.support.instances import InstanceFeatures
from prototypes.validation.results import ValidationResult

logger = logging.getLogger("devit")

_SAME_BOX_SIMILARITY = 0.99  # Of whitened features. A stored example that a new one repeats is replaced by it.
_NO_MIN_SIMILARITY = -1.0


def check_extendable(base: Bank, source: str) -> None:
    """Check that examples can be added to `base`, which was loaded from `source`.

    Raises:
        UserError: If it is a student's or an authors' bank, or stores no example features.
    """
    if base.validation_report and base.validation_report.distillation:
        raise UserError(f"{source}: is a student; extend its teacher, and distill again")
    if TEXT_LOGIT_SCALE in base.fitted_state:
        raise UserError(f"{source}: was built from names, and has no examples to add to; omit --base")
    if base.prototypes.feature_whitening is None or base.tiling_config is None:
        raise UserError(f"{source}: is a bank for one of the authors' checkpoints, which --base cannot extend")
    if not base.instances:
        raise UserError(f"{source}: was built by release 0.4.1, without its examples' features; build it again")


def extend_bank(builder: BankBuilder, base: Bank) -> Bank:
    """Build the bank that has the examples of `base` and those of `builder`.

    Args:
        builder: The builder of the base bank's architecture. Its support set lists the classes of `base` first.
        base: A bank that `check_extendable` accepts.

    Returns:
        The new bank. Nothing is trained for it.
    """
    request = builder.request
    device = builder.device_config.device
    encoded, tiling_config = builder.encode_examples()
    base_prototypes = base.prototypes.to(device)
    new_features = apply_whitening(encoded.instances.features, base_prototypes.feature_whitening)
    instances = _merge_instances(base, encoded, base_prototypes)
    instance_counts = dict(
        zip(request.support_set.classes, instances.labels.bincount(minlength=builder.class_count).tolist(), strict=True)
    )
    if empty_names := [name for name, count in instance_counts.items() if not count]:
        raise UserError(f"the new annotations relabel every example of the class {empty_names[0]!r}; omit --base")
    has_new_examples = encoded.instances.labels.bincount(minlength=builder.class_count) > 0
    prototypes = _update_prototypes(base_prototypes, instances, has_new_examples)
    results = builder.validate_prototypes(replace(encoded, instances=instances), prototypes)

    # New images may be complete for the new classes only, so only those without any object are mined.
    empty_results = [result for result in results if not len(result.sample.boxes)]
    negatives = NegativeExamples.collect(encoded, empty_results, prototypes)
    if negative_state := strip_key_prefix(NEGATIVES_PREFIX, base.fitted_state):
        base_negatives = negative_state["negatives"].float().to(device)
        is_replaced = _find_repeated(base_negatives, torch.cat([new_features, negatives.features]))
        negatives = negatives.add_features(base_negatives[~is_replaced])

    fitted_state = drop_key_prefix(NEGATIVES_PREFIX, base.fitted_state) | negatives.make_state(instances, prototypes)
    fitted_state |= _update_outlier_statistics(base, encoded, instances, has_new_examples.cpu())
    if base.fusion_config and builder.class_count > len(base.classes):
        fitted_state.setdefault(FITTED_CLASS_COUNT, torch.tensor(len(base.classes)))
        logger.warning("The new classes are not fitted. For their best accuracy, build the bank from all examples.")
    bank = replace(
        base,
        prototypes=prototypes.to(torch.device("cpu")),
        tiling_config=tiling_config,
        fitted_state=fitted_state,
        instances=instances.get_state(),
    )
    return _calibrate_classes(bank, builder, instance_counts, negatives.filter_results(results, instances, prototypes))


def _find_repeated(features: Tensor, new_features: Tensor) -> Tensor:
    """Return a mask of the whitened `features` that are the same box as one of `new_features`."""
    return (features @ new_features.T > _SAME_BOX_SIMILARITY).any(1)


def _merge_instances(base: Bank, encoded: EncodedSupportSet, prototypes: Prototypes) -> InstanceFeatures:
    """Append the instances of `base` that no new example or negative repeats to those of `encoded`."""
    new_instances = encoded.instances
    device = new_instances.labels.device
    base_instances = InstanceFeatures.from_state({key: tensor.to(device) for key, tensor in base.instances.items()})
    new_features = torch.cat([new_instances.features, encoded.negatives.features])
    is_repeated = _find_repeated(
        apply_whitening(base_instances.features, prototypes.feature_whitening),
        apply_whitening(new_features, prototypes.feature_whitening),
    )
    sample_keys = base_instances.sample_keys + len(encoded.support_features)  # After the keys of the new samples.
    return InstanceFeatures.concatenate([new_instances, replace(base_instances, sample_keys=sample_keys)[~is_repeated]])


def _pad_rows(rows: Tensor, row_count: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, row_count - len(rows)))


def _update_prototypes(base: Prototypes, instances: InstanceFeatures, has_new_examples: Tensor) -> Prototypes:
    """Recompute the prototypes of the classes where `has_new_examples` [class_count] is true."""
    assert base.embeddings is not None
    classes = _pad_rows(base.classes, len(has_new_examples))
    embeddings = _pad_rows(base.embeddings, len(has_new_examples))
    updated = instances.compute_prototypes(replace(base, classes=classes))
    assert updated.embeddings is not None
    return replace(
        base,
        classes=updated.classes.where(has_new_examples[:, None], classes),
        embeddings=updated.embeddings.where(has_new_examples[:, None], embeddings),
    )


def _update_outlier_statistics(
    base: Bank, encoded: EncodedSupportSet, instances: InstanceFeatures, has_new_examples: Tensor
) -> StateDict:
    """Extend the statistics that `base` has to all classes, and refit the rows of those with new examples."""
    class_count = len(has_new_examples)
    added_count = class_count - len(base.classes)
    state = base.fitted_state
    statistics = {}
    if MAX_AREA_FRACTIONS in state:
        base_fractions = F.pad(state[MAX_AREA_FRACTIONS].float(), (0, added_count))
        statistics[MAX_AREA_FRACTIONS] = base_fractions.maximum(encoded.max_area_fractions.cpu())
    if MIN_SIMILARITIES in state:
        centroids = _pad_rows(state[CLASS_CENTROIDS].float(), class_count)
        min_similarities = F.pad(state[MIN_SIMILARITIES].float(), (0, added_count), value=_NO_MIN_SIMILARITY)
        if not encoded.has_only_cutouts and (updated := fit_outlier_filter(instances, class_count)):
            centroids = updated[CLASS_CENTROIDS].cpu().where(has_new_examples[:, None], centroids)
            min_similarities = updated[MIN_SIMILARITIES].cpu().where(has_new_examples, min_similarities)
        statistics |= {CLASS_CENTROIDS: centroids, MIN_SIMILARITIES: min_similarities}
    return statistics


def _calibrate_classes(
    bank: Bank, builder: BankBuilder, instance_counts: dict[str, int], results: list[ValidationResult]
) -> Bank:
    """Replace the class records of the base bank, which `bank` still has, by those of all classes.

    The held-out `results` are those of the frozen heads, so they say nothing about the threshold of a fitted class.
    """
    new_counts = builder.request.support_set.instance_counts
    is_fitted = [bank.fusion_config is not None] * int(bank.fitted_state.get(FITTED_CLASS_COUNT, len(bank.classes)))
    is_fitted += [False] * (len(instance_counts) - len(is_fitted))
    # Objects of the other classes may be unannotated in the new images, so their detections are not evaluated.
    is_evaluated = torch.tensor([count > 0 for count in new_counts.values()]) & ~torch.tensor(is_fitted)
    results = [result.select_classes(is_evaluated) for result in results]
    calibrated = builder.calibrate(replace(bank, fusion_config=None, validation_report=None), instance_counts, results)

    classes = list(calibrated.classes)
    for label, base_record in enumerate(bank.classes):
        record = classes[label]
        if is_evaluated[label] and record.recall:
            classes[label] = _average_thresholds(base_record, record, new_counts[record.name])
        else:
            classes[label] = base_record.model_copy(update={"examples": record.examples})
    assert calibrated.validation_report is not None
    label_issues = calibrated.validation_report.label_issues
    report = (bank.validation_report or ValidationReport()).model_copy(update={"label_issues": label_issues})
    return replace(bank, classes=classes, validation_report=report)


def _average_thresholds(base_record: ClassRecord, record: ClassRecord, new_count: int) -> ClassRecord:
    """Weight the threshold from the `new_count` new examples by their fraction of all examples of the class."""
    assert record.examples
    weight = min(1, new_count / record.examples)
    threshold = round(weight * record.threshold + (1 - weight) * base_record.threshold, 4)
    return record.model_copy(update={"threshold": threshold})
