"""Start or resume a training run."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from devit_model.errors import UserError
from jobs.runtime.cluster import connect_to_ray
from jobs.train.loop import LossHistory, TrainingRun, run_training
from jobs.train.settings import TrainSettings
from jobs.train.tasks import get_task_class
from jobs.train.tasks.base import PrototypeFiles
from prototypes.annotations.reading import read_annotations
from prototypes.annotations.splits import load_split
from prototypes.annotations.structures import Annotations, get_class_key
from prototypes.bank.models import DEFAULT_MODEL, Model, load_model
from prototypes.bank.serialization import compute_fingerprint
from prototypes.bank.write_access import check_output_directory, check_output_file
from prototypes.images.tensors import get_min_decode_size
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url
from prototypes.support.dataset import SupportSet

FORMAT_VERSION = 1  # Of `training.json`.


def train(
    data: Url,
    out: Url,
    *,
    model: Url = DEFAULT_MODEL,
    prototypes: Sequence[Url] = (),
    background: Url | None = None,
    base_data: Url | None = None,
    work: Url | None = None,
    workers: int = 1,
    stop_after: int | None = None,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> LossHistory:
    """Train a model's heads on a COCO-format dataset. Repeating the call resumes from the latest checkpoint.

    Args:
        data: The annotations, or their directory. In FM-FSOD's stage "novel", those of the novel classes.
        out: The model file to write after the last step.
        model: The name or file of the model whose configuration and frozen networks are used.
        prototypes: For the DE-ViT authors' architecture: their class prototype files.
        background: For the DE-ViT authors' architecture: their background prototype file.
        base_data: In FM-FSOD's stage "novel": the annotations of base classes to keep training on.
        work: The directory for checkpoints and cached features. Default: `out` + ".work".
        workers: The number of GPUs or CPU workers. More than one train through Ray Train.
        stop_after: Pause after this many steps in total.
        progress: Called with the name of the current stage, and its completed and total counts.
        **settings: The fields of `TrainSettings`.

    Returns:
        The mean of each loss term, for every step so far.

    Raises:
        UserError: An input is invalid, or `work` holds a run with other data or settings.
        FloatingPointError: Training diverged.

    >>> losses = train("coco/train.json", "model.safetensors", steps=3000)
    """
    train_settings = validate_settings(TrainSettings, settings)
    if workers < 1 or (stop_after is not None and stop_after < 1):
        raise UserError("--workers and --stop-after must be at least 1")
    output_file = StoragePath.from_url(out)
    work_directory = StoragePath.from_url(work or f"{output_file.url}.work")
    check_output_file(output_file, "model")
    check_output_directory(work_directory)
    annotations = read_annotations(base_data or data)

    source_model = load_model(model, untrained=True)
    task_class = get_task_class(source_model.config)
    task_class.check_stage(source_model.record.name, train_settings)
    if base_data and train_settings.stage != "novel":
        raise UserError("--base-data is for --stage novel; the other stages take the base classes as their data")
    train_settings = task_class.resolve_settings(train_settings, workers)
    dataset, novel_dataset = _make_datasets(
        annotations, data if base_data else None, train_settings, get_min_decode_size(source_model.config)
    )
    run = TrainingRun(
        dataset,
        novel_dataset,
        train_settings,
        directory=task_class.get_run_directory(work_directory, train_settings),
        cache_directory=work_directory / "features",
        output_file=output_file,
        stop_after=stop_after,
    )
    prototype_files = PrototypeFiles(
        [StoragePath.from_url(url) for url in prototypes], StoragePath.from_url(background) if background else None
    )

    record = _make_run_record(run, source_model, prototype_files)
    if run.record_file.exists():
        _check_resumable(run, record)
    else:
        torch.manual_seed(train_settings.seed)
        task_class.create_initial_model(source_model, dataset, train_settings, prototype_files, progress).save(
            run.initial_model_file
        )
        run.record_file.write(json.dumps(record, indent=2).encode())
    del source_model  # Frees its weights: each worker loads the initial model's file.

    if workers == 1:
        run_training(run, progress)
    else:
        from jobs.train.distributed import run_distributed_training  # Ray Train is slow to import.

        with connect_to_ray(dashboard=True):
            run_distributed_training(run_training, run, workers)
    return json.loads(run.losses_file.read())


def _make_datasets(
    annotations: Annotations, novel_data: Url | None, settings: TrainSettings, min_decode_size: int | None
) -> tuple[SupportSet, SupportSet | None]:
    """Create the `dataset` and `novel_dataset` of a `TrainingRun`.

    In the stage "novel" without `novel_data`, `annotations` are those of the novel classes, and serve as both.
    """
    if settings.stage == "novel" and not novel_data:
        dataset = SupportSet(annotations, min_decode_size, objects_only=True)
        return dataset, dataset
    if settings.split:
        annotations = _select_base_classes(annotations, settings.split)
    dataset = SupportSet(annotations, min_decode_size, objects_only=True)
    novel_dataset = SupportSet(read_annotations(novel_data), min_decode_size) if novel_data else None
    return dataset, novel_dataset


def _select_base_classes(annotations: Annotations, split: str) -> Annotations:
    base_keys = set(map(get_class_key, load_split(split).base))
    images = []
    for image in annotations.images:
        instances = [instance for instance in image.instances if get_class_key(instance.label) in base_keys]
        images.append(replace(image, instances=instances))
    return replace(annotations, images=images)


def _make_run_record(run: TrainingRun, model: Model, prototype_files: PrototypeFiles) -> dict[str, Any]:
    """Create the content of `training.json`: all that must be unchanged for a run to resume."""
    return {
        "format_version": FORMAT_VERSION,
        "data": _compute_dataset_fingerprint(run.dataset),
        "novel data": _compute_dataset_fingerprint(run.novel_dataset) if run.novel_dataset else None,
        "model": model.record.weights,
        "prototypes": [file.name for file in prototype_files.list_files()],
        **run.settings.model_dump(exclude={"device"}),  # A run may resume on another device.
    }


def _compute_dataset_fingerprint(dataset: SupportSet) -> str:
    return compute_fingerprint({}, dataset.instance_counts, [image.name for image in dataset.images])


def _check_resumable(run: TrainingRun, record: dict[str, Any]) -> None:
    stored_record = json.loads(run.record_file.read())
    for key, value in record.items():
        if stored_record.get(key) != value:
            raise UserError(f"{run.directory}: holds a run with another {key}; delete it, or choose another --work")
