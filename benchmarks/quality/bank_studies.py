"""Studies of banks from other inputs: sparse examples, names, another bank, and unlabeled images."""

import random
from collections import Counter
from statistics import fmean

from benchmarks.quality.forward_cache import get_uncached_cpu_seconds
from benchmarks.quality.task import FewShotTask, Predictions, StudyResult, get_thresholds
from prototypes.builders.build import build_bank

_SPARSE_EXAMPLE_COUNT = 5
_SPARSE_SEED_COUNT = 3


def measure_sparse_examples(task: FewShotTask) -> StudyResult:
    """Evaluate banks of only the most frequent class of `task`, from three samples of five examples each."""
    ((class_name, _),) = Counter(task.ground_truth.count_objects()).most_common(1)
    document = task.read_support_set()
    (category,) = [category for category in document["categories"] if category["name"] == class_name]
    annotations = [annotation for annotation in document["annotations"] if annotation["category_id"] == category["id"]]
    banks = {}
    for seed in range(_SPARSE_SEED_COUNT):
        examples = random.Random(seed).sample(annotations, _SPARSE_EXAMPLE_COUNT)
        support_set = document | {"categories": [category], "annotations": examples}
        banks[f"seed {seed}"] = task.get_bank(f"sparse-{seed}", support_set, fit=False)
    result: StudyResult = {}
    for name, predictions in task.run_banks(banks).items():
        metrics = predictions.compute_metrics(get_thresholds(banks[name]))["per_class"][class_name]
        result |= {f"{metric_name}, {name}": 100 * metrics[metric_name] for metric_name in ("precision", "recall")}
    return result


def measure_class_names(task: FewShotTask) -> StudyResult:
    """Compare a bank of the class names of `task` with the `--no-fit` bank of its examples."""
    banks = {
        "names": build_bank(names=list(task.ground_truth.count_objects()), model=task.model),
        "examples": task.get_bank(fit=False),
    }
    result: StudyResult = {}
    for name, predictions in task.run_banks(banks).items():
        result[f"AP, {name}"] = predictions.compute_ap()
        result[f"f1, {name}"] = predictions.compute_f1(get_thresholds(banks[name]))
    return result


def measure_added_class(task: FewShotTask, fit: bool) -> StudyResult:
    """Add the last class of `task` to a bank of the others, and compare that with a full build, with `fit` or not."""
    document = task.read_support_set()
    *base_categories, added_category = document["categories"]
    base_names = [category["name"] for category in base_categories]
    added_name = added_category["name"]
    base_annotations = [item for item in document["annotations"] if item["category_id"] != added_category["id"]]
    base = task.get_bank("base", document | {"categories": base_categories, "annotations": base_annotations}, fit)
    full = task.get_bank(fit=fit)
    start_seconds = get_uncached_cpu_seconds()
    extended = build_bank(task.directory / "support", classes=added_name, base=base, precision=task.precision)
    time_ratio = (get_uncached_cpu_seconds() - start_seconds) / task.get_build_seconds(fit=fit)

    base_aps, extended_aps, full_aps = map(
        _compute_class_aps, task.run_banks({"base": base, "extended": extended, "full": full}).values()
    )
    changes = [extended_aps[name] - base_aps[name] for name in base_names if name in base_aps]
    return {
        "time, percent of a full build's": 100 * time_ratio,
        "mean change of the other classes' AP": fmean(changes),
        "largest gain": max(changes),
        "largest loss": min(changes),
        "AP of the added class": extended_aps[added_name],
        "its AP in a full build": full_aps[added_name],
    }


def measure_self_training(task: FewShotTask) -> StudyResult:
    """Evaluate the `--unlabeled` bank of `task`, if it has `unlabeled/`. The study `whole` gives its baseline."""
    if not (task.directory / "unlabeled").exists():
        return {}
    bank = task.get_bank("self-trained", self_train=True)
    predictions = task.run_detector(task.make_detector(bank))
    return {
        "AP": predictions.compute_ap(),
        "f1": predictions.compute_f1(get_thresholds(bank)),
        "build core-minutes": task.get_build_seconds("self-trained") / 60,
    }


def _compute_class_aps(predictions: Predictions) -> dict[str, float]:
    class_metrics = predictions.compute_metrics()["per_class"]
    return {name: 100 * metrics["ap"] for name, metrics in class_metrics.items() if metrics["ap"] is not None}
