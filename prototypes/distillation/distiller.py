"""Run the stages of a distillation in a work directory: label a sample, train the student, and validate it."""

import json
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from devit_model.errors import UserError
from prototypes.bank.bank import Bank
from prototypes.bank.schema import DistillationReport, ValidationReport
from prototypes.bank.serialization import compute_fingerprint
from prototypes.distillation.agreement import Agreement, measure_agreement
from prototypes.distillation.domain import add_domain_filter
from prototypes.distillation.labeling import SampleLabeler
from prototypes.distillation.settings import DistillSettings
from prototypes.distillation.student_bank import create_student_bank, select_input_size
from prototypes.distillation.training import StudentRun
from prototypes.fitting.training_images import TrainingImage
from prototypes.images.decoding import DecodedImage, to_decoded_image
from prototypes.inference.detector import Detector
from prototypes.progress import ProgressCallback, track_progress
from prototypes.storage import StoragePath
from prototypes.support.dataset import SupportSet
from prototypes.unlabeled.collection import CollectionImage

FORMAT_VERSION = 1  # Of the work directory.
RECORD_FILE_NAME = "distillation.json"
_LABELING_TIME_FRACTION = 0.3  # Of the time limit. Training gets what labeling leaves,
_MIN_TRAINING_TIME_FRACTION = 0.5  # and at least this.
_TIMED_BATCH_COUNT = 2

# A student is clearly worse than its teacher below this mean F1, or if a class with enough objects is below the second.
_MIN_MEAN_F1 = 0.6
_MIN_CLASS_F1 = 0.25
_MIN_JUDGED_OBJECT_COUNT = 10


class Distiller:
    """Distills `teacher` in `directory`, and resumes the work that it finds there.

    Args:
        teacher: The bank to distill.
        examples: The annotated images.
        collection_name: Identifies the collection, so that another one does not resume this directory.
        directory: The work directory.
        settings: The validated settings.
        progress: The progress callback.

    Raises:
        UserError: If `directory` holds anything but a distillation of the same inputs.
    """

    def __init__(
        self,
        teacher: Bank,
        examples: SupportSet,
        collection_name: str,
        directory: StoragePath,
        settings: DistillSettings,
        progress: ProgressCallback,
    ) -> None:
        self._examples = examples
        self._settings = settings
        self._progress = progress
        self._run = StudentRun(directory, settings, 60 * settings.time_limit)
        annotations = [
            (image.name, image.complete, [(item.label, item.box) for item in (*image.instances, *image.negatives)])
            for image in examples.images
        ]
        self._identity: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "bank": teacher.compute_fingerprint(),
            "set of examples": compute_fingerprint({}, annotations),
            "collection": compute_fingerprint({}, collection_name),
            "size": settings.size,
        }
        self._labeling_seconds = self._read_record().get("labeling_seconds", 0.0)
        self._teacher = Detector(teacher, device=settings.device, precision=settings.precision)

    def label_sample(self, images: Sequence[CollectionImage]) -> None:
        """Store the examples, the unrelated images, and as many of `images` as the settings allow."""
        start_time = time.monotonic() - self._labeling_seconds

        def has_time() -> bool:
            self._write_record(time.monotonic() - start_time)
            limit_seconds = _LABELING_TIME_FRACTION * self._run.time_limit_seconds
            return bool(self._settings.steps) or self._labeling_seconds < limit_seconds

        self._write_record(self._labeling_seconds)
        labeler = SampleLabeler(self._teacher, self._run.store, self._progress)
        labeler.add_examples(self._examples)
        labeler.add_collection_sample(images, self._settings.sample_size, has_time)
        labeler.add_unrelated_images()
        self._write_record(time.monotonic() - start_time)

    def train(self, run_training: Callable[[StudentRun], None]) -> None:
        """Create the initial student, and call `run_training`, which must run `train_student` on every worker."""
        run = self._run
        teacher = self._teacher.bank
        if not run.initial_bank_file.exists():
            boxes = torch.cat([image.boxes[image.labels >= 0] for image in run.store.read("human")])
            create_student_bank(teacher, self._settings.size or select_input_size(boxes, teacher)).save(
                run.initial_bank_file
            )
        limit_seconds = run.time_limit_seconds
        training_seconds = max(limit_seconds - self._labeling_seconds, _MIN_TRAINING_TIME_FRACTION * limit_seconds)
        run_training(replace(run, time_limit_seconds=training_seconds))

    def validate(self) -> Bank:
        """Calibrate the trained student, and compare it with the teacher.

        Returns:
            The student's bank, with its thresholds and its report.

        Raises:
            UserError: If it is clearly worse than the teacher, and `allow_worse` is not set.
        """
        run = self._run
        bank = add_domain_filter(run.read_trained_bank(), run.store, self._teacher.device_config, self._progress)
        # The stored images are tiles already.
        student = Detector(bank, device=self._settings.device, precision=self._settings.precision, tile=0)
        images = run.store.read("validation")
        candidates = [
            student.candidates([_decode_pixels(image)])[0]
            for image in track_progress(images, len(images), "Validating the student", self._progress)
        ]
        agreement = measure_agreement(images, candidates, len(bank.classes))
        report = DistillationReport(
            teacher=self._identity["bank"],
            training_images=len(run.store.list_keys("human")) + len(run.store.list_keys("pseudo")),
            validation_images=len(run.store.list_keys("validation")),
            steps=run.read_checkpoint()["step_count"],
            f1=round(agreement.mean_f1, 3),
            speedup=round(_time_detector(self._teacher, images) / _time_detector(student, images), 1),
        )
        if not self._settings.allow_worse:
            check_agreement(agreement, [record.name for record in bank.classes], report)
        classes = [
            record.model_copy(
                update={
                    "threshold": round(float(agreement.thresholds[index]), 4),
                    "precision": _round_metric(float(agreement.precisions[index])),
                    "recall": _round_metric(float(agreement.recalls[index])),
                }
            )
            for index, record in enumerate(bank.classes)
        ]
        return replace(bank, classes=classes, validation_report=ValidationReport(distillation=report))

    def delete_work_directory(self) -> None:
        """Delete the samples and the checkpoint. The record goes last, so that a rerun accepts the directory."""
        directory = self._run.directory
        for name in sorted(directory.list_files(), key=lambda name: name == RECORD_FILE_NAME):
            (directory / name).remove()
        if directory.is_local:
            shutil.rmtree(directory.url)

    def _read_record(self) -> dict[str, Any]:
        directory = self._run.directory
        file = directory / RECORD_FILE_NAME
        if not file.exists():
            directory.check_empty()
            return {}
        record = json.loads(file.read())
        for key, value in self._identity.items():
            if record.get(key) != value:
                raise UserError(f"{directory}: holds a distillation with another {key}; delete it, or choose --work")
        return record

    def _write_record(self, labeling_seconds: float) -> None:
        self._labeling_seconds = labeling_seconds
        record = self._identity | {"labeling_seconds": labeling_seconds}
        (self._run.directory / RECORD_FILE_NAME).write(json.dumps(record, indent=2).encode())


def check_agreement(agreement: Agreement, class_names: Sequence[str], report: DistillationReport) -> None:
    """Refuse a student that is clearly worse than its teacher.

    Args:
        agreement: The student's counts on the held-out images.
        class_names: The name of each class.
        report: Provides the numbers of images and steps for the message.

    Raises:
        UserError: If the mean F1, or that of a frequent class, is below its limit. The message has the figures.
    """
    if not agreement.object_counts.any():
        raise UserError(
            f"the bank clearly accepts nothing in {report.validation_images} held-out images, so the student cannot be "
            "calibrated, and is not written. Distill from images that contain the classes, or raise --sample-size"
        )
    is_judged = agreement.object_counts >= _MIN_JUDGED_OBJECT_COUNT
    if agreement.mean_f1 >= _MIN_MEAN_F1 and not (agreement.f1_scores[is_judged] < _MIN_CLASS_F1).any():
        return
    figures = sorted(
        (f1_score, name)
        for name, f1_score in zip(class_names, agreement.f1_scores.tolist(), strict=True)
        if not math.isnan(f1_score)
    )
    lowest_figures = ", ".join(f"{name} {f1_score:.2f}" for f1_score, name in figures[:5])
    raise UserError(
        f"the student is clearly worse than its teacher, and is not written: after {report.steps:,} steps, its F1 "
        f"against the teacher's labels on {report.validation_images} held-out images is {agreement.mean_f1:.2f} "
        f"(lowest: {lowest_figures}); the limits are {_MIN_MEAN_F1}, and {_MIN_CLASS_F1} for a frequent class. Rerun "
        "with a larger --time-limit, which continues the training; try a larger --size for small objects; or pass "
        "--allow-worse"
    )


def _decode_pixels(image: TrainingImage) -> DecodedImage:
    return to_decoded_image(image.load_pixels().permute(1, 2, 0).numpy())


def _time_detector(detector: Detector, images: Sequence[TrainingImage]) -> float:
    """Measure the seconds per image of the fastest of a few full batches, after a warmup batch."""
    batch = [_decode_pixels(images[index % len(images)]) for index in range(detector.batch_size)]
    durations = []
    for _ in range(1 + _TIMED_BATCH_COUNT):
        start_time = time.perf_counter()
        detector.candidates(batch)
        durations.append(time.perf_counter() - start_time)
    return min(durations[1:]) / len(batch)


def _round_metric(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 3)
