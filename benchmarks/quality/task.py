"""A few-shot task: banks are built from its support set, and evaluated on its query set."""

import json
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.quality.forward_cache import get_uncached_cpu_seconds
from devit_model.backends.options import Precision
from jobs.corrections.banks import build_bank
from prototypes.annotations.reading import read_annotations
from prototypes.annotations.structures import AnnotatedImage, Annotations
from prototypes.bank.bank import Bank, load_bank
from prototypes.evaluation.metrics import Metrics, compute_metrics
from prototypes.evaluation.protocols import EvaluationSample
from prototypes.images.decoding import DecodedImage, read_image
from prototypes.inference.detector import Detector
from prototypes.storage import StoragePath

_OUT_OF_DOMAIN_IMAGE_COUNT = 8  # From each other task.
# COCO's photographs contain birds, vehicles, people and tables, as the images of these tasks do.
_OVERLAPPING_TASKS = [{"coco_novel", other_name} for other_name in ("aquarium", "cards", "nwpu_vhr10")]

StudyResult = dict[str, float]  # One column of a study's table: a value for each metric's name.
CocoDocument = dict[str, Any]
Predictor = Callable[[DecodedImage], list[dict[str, Any]]]  # Returns an image's candidates, as `Detections.records`.


@dataclass(frozen=True)
class Predictions:
    """One predictor's candidates on a query set."""

    samples: list[EvaluationSample]
    ground_truth: Annotations
    cpu_seconds_per_image: float

    def compute_metrics(
        self, thresholds: Mapping[str, float] | None = None, masks: bool = False, multi_label: bool = False
    ) -> Metrics:
        """Compute the metrics of `devit eval`, in [0, 1].

        Args:
            thresholds: Each class's threshold. Default: 0 for every class of the ground truth.
            masks: Whether to add mask metrics.
            multi_label: Whether an object may be accepted under several classes.
        """
        thresholds = thresholds or dict.fromkeys(self.ground_truth.classes, 0.0)
        return compute_metrics(self.samples, self.ground_truth, thresholds, None, masks, multi_label)

    def compute_ap(self) -> float:
        """Compute COCO box AP, in percent."""
        return 100 * self.compute_metrics()["ap"]

    def compute_f1(self, thresholds: Mapping[str, float], multi_label: bool = False) -> float:
        """Compute F1 in percent at the class `thresholds`, with one label per object unless `multi_label` is set."""
        return 100 * self.compute_metrics(thresholds, multi_label=multi_label)["f1"]


@dataclass(frozen=True)
class FewShotTask:
    """A directory with the COCO datasets `support/` and `query/`, and the settings to evaluate on it."""

    directory: Path
    work_directory: Path
    model: str
    effort: float | None
    tta: int
    precision: Precision
    distill_settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the task's directory."""
        return self.directory.name

    @property
    def file_prefix(self) -> str:
        """Identifies the task and the build settings in `work_directory`."""
        return f"{self.name}-{Path(self.model).stem}-effort{self.effort or ''}-{self.precision}"

    @cached_property
    def ground_truth(self) -> Annotations:
        """The annotations of the query set."""
        return read_annotations(self.directory / "query")

    def read_support_set(self, shot_count: int | None = None) -> CocoDocument:
        """Read the support annotations: all, or a seeded sample of `shot_count` per class, with the rest unlabeled."""
        document = json.loads((self.directory / "support/annotations.json").read_text())
        if shot_count:
            annotations = [annotation for annotation in document["annotations"] if not annotation.get("iscrowd")]
            random.Random(0).shuffle(annotations)
            document["annotations"] = []
            for category in document["categories"]:
                matches = [annotation for annotation in annotations if annotation["category_id"] == category["id"]]
                document["annotations"] += matches[:shot_count]
        return document

    def get_bank_file(self, name: str = "all", fit: bool = True) -> Path:
        """Get the path in `work_directory` of the bank `name`, which is built with or without `fit`."""
        return self.work_directory / f"{self.file_prefix}-{name}{'' if fit else '-unfitted'}.safetensors"

    def get_bank(
        self, name: str = "all", support_set: CocoDocument | None = None, fit: bool = True, self_train: bool = False
    ) -> Bank:
        """Load a bank from `work_directory`, and build it first if it is not there.

        Args:
            name: Identifies `support_set` in the file's name.
            support_set: The examples. Default: the whole support set.
            fit: Whether to fit the bank to its examples.
            self_train: Whether to fit it to the images in `unlabeled/` as well.
        """
        bank_file = self.get_bank_file(name, fit)
        if not bank_file.exists():
            annotation_file = bank_file.with_suffix(".json")
            annotation_file.write_text(json.dumps(support_set or self.read_support_set()))
            start_seconds = get_uncached_cpu_seconds()
            build_bank(
                annotation_file,
                bank_file,
                images=self.directory / "support/images",
                model=self.model,
                fit=fit,
                effort=self.effort,
                precision=self.precision,
                unlabeled=self.directory / "unlabeled" if self_train else None,
            )
            bank_file.with_suffix(".seconds").write_text(str(get_uncached_cpu_seconds() - start_seconds))
        return load_bank(bank_file)

    def get_build_seconds(self, name: str = "all", fit: bool = True) -> float:
        """Get the CPU time that `get_bank` took to build the bank with this `name` and `fit`."""
        return float(self.get_bank_file(name, fit).with_suffix(".seconds").read_text())

    def make_detector(self, bank: Bank, **settings: Any) -> Detector:
        """Create a detector for `bank`, with the task's settings and further `settings`."""
        return Detector(bank, tta=self.tta, precision=self.precision, **settings)

    def iterate_query_images(self, max_count: int | None = None) -> Iterator[tuple[AnnotatedImage, DecodedImage]]:
        """Yield the annotations and pixels of all query images, or of `max_count` evenly spaced ones."""
        annotated_images = self.ground_truth.images
        if max_count:
            annotated_images = annotated_images[:: len(annotated_images) // max_count][:max_count]
        for annotated_image in annotated_images:
            path = StoragePath.from_url(self.directory / "query/images" / annotated_image.name)
            yield annotated_image, read_image(path)

    def run_predictors(self, predictors: Mapping[str, Predictor]) -> dict[str, Predictions]:
        """Run the named `predictors` on every query image, and return their predictions under the same names."""
        samples: dict[str, list[EvaluationSample]] = {name: [] for name in predictors}
        cpu_seconds = dict.fromkeys(predictors, 0.0)
        for annotated_image, image in self.iterate_query_images():
            for name, predict in predictors.items():
                start_seconds = get_uncached_cpu_seconds()
                samples[name].append(EvaluationSample(annotated_image, (image.width, image.height), predict(image)))
                cpu_seconds[name] += get_uncached_cpu_seconds() - start_seconds
        return {
            name: Predictions(samples[name], self.ground_truth, cpu_seconds[name] / len(samples[name]))
            for name in predictors
        }

    def run_detector(self, detector: Detector) -> Predictions:
        """Run `detector` on every query image."""
        return self.run_predictors({"detector": _make_predictor(detector)})["detector"]

    def count_out_of_domain_detections(self, detector: Detector) -> StudyResult:
        """Count what `detector` accepts in the images of the tasks that share no class with this one."""
        mean_counts = []
        for directory in sorted(self.directory.parent.iterdir()):
            if (
                not directory.is_dir()
                or directory == self.directory
                or {directory.name, self.name} in _OVERLAPPING_TASKS
            ):
                continue
            query_images = replace(self, directory=directory).iterate_query_images(_OUT_OF_DOMAIN_IMAGE_COUNT)
            counts = [len(detector.select_accepted(detector.candidates([image])[0])) for _, image in query_images]
            mean_counts.append(fmean(counts))
        return {"false positives per image": fmean(mean_counts), "in the worst other task": max(mean_counts)}

    def run_banks(self, banks: Mapping[str, Bank]) -> dict[str, Predictions]:
        """Run the named `banks` on every query image, with one copy of their backbones."""
        detector = self.make_detector(next(iter(banks.values())))
        return self.run_predictors({name: _make_predictor(detector.with_bank(bank)) for name, bank in banks.items()})


def get_thresholds(bank: Bank) -> dict[str, float]:
    """Get the threshold of each class of `bank`."""
    return {record.name: record.threshold for record in bank.classes}


def _make_predictor(detector: Detector) -> Predictor:
    return lambda image: detector.candidates([image])[0].records()
