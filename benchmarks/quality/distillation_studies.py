"""Studies of students, on the tasks that have `unlabeled/`. The study `whole` gives the figures of their teachers."""

import shutil
from pathlib import Path

from benchmarks.quality.task import FewShotTask, StudyResult, get_thresholds
from jobs.distill.job import distill
from prototypes.bank.bank import Bank, load_bank
from prototypes.distillation.settings import DistillSettings
from prototypes.distillation.training import StudentRun, train_student
from prototypes.progress import ignore_progress
from prototypes.storage import StoragePath


def measure_student(task: FewShotTask) -> StudyResult:
    """Distill the default bank of `task` on its unlabeled images, and evaluate the student."""
    if not (task.directory / "unlabeled").exists():
        return {}
    student = _get_student(task)
    assert student.validation_report
    report = student.validation_report.distillation
    assert report
    detector = task.make_detector(student)
    predictions = task.run_detector(detector)
    return {
        "AP": predictions.compute_ap(),
        "f1": predictions.compute_f1(get_thresholds(student)),
        "f1 against the teacher": 100 * report.f1,
        "input size": student.model.config.max_size,
        "steps": report.steps,
        "core-seconds": predictions.cpu_seconds_per_image,
        **task.count_out_of_domain_detections(detector),
    }


def measure_student_without_collection(task: FewShotTask) -> StudyResult:
    """Evaluate a student of `task` that trains for as many steps, but on no pseudo-labeled image."""
    if not (task.directory / "unlabeled").exists():
        return {}
    report = _get_student(task).validation_report
    assert report
    assert report.distillation
    directory = _get_work_directory(task).with_suffix(".examples-work")
    shutil.copytree(
        _get_work_directory(task),
        directory,
        ignore=shutil.ignore_patterns("pseudo", "checkpoint.pt"),
        dirs_exist_ok=True,
    )
    settings = DistillSettings.model_validate({"steps": report.distillation.steps, "precision": task.precision})
    run = StudentRun(StoragePath.from_url(directory), settings, time_limit_seconds=60 * settings.time_limit)
    train_student(run, ignore_progress)
    return {"AP": task.run_detector(task.make_detector(run.read_trained_bank())).compute_ap()}


def _get_work_directory(task: FewShotTask) -> Path:
    return task.get_bank_file("student").with_suffix(".work")


def _get_student(task: FewShotTask) -> Bank:
    student_file = task.get_bank_file("student")
    if not student_file.exists():
        task.get_bank()
        distill(
            task.directory / "unlabeled",
            task.get_bank_file(),
            task.directory / "support",
            student_file,
            work=_get_work_directory(task),
            precision=task.precision,
            allow_worse=True,
            **task.distill_settings,
        )
    return load_bank(student_file)
