"""Start or resume a distillation."""

from functools import partial
from typing import Any

from devit_model.errors import UserError
from jobs.corrections.banks import resolve_examples
from jobs.corrections.examples import is_output_directory
from jobs.distill.collection import sample_output
from jobs.distill.settings import DistillJobSettings
from jobs.output.directory import OutputDirectory
from jobs.runtime.cluster import connect_to_ray
from jobs.sources.sampling import sample_source
from jobs.sources.settings import SourceSettings
from prototypes.annotations.reading import Urls, read_annotations
from prototypes.bank.bank import Bank, load_bank
from prototypes.bank.write_access import check_output_directory, check_output_file
from prototypes.distillation.distiller import Distiller
from prototypes.distillation.training import StudentRun, train_student
from prototypes.images.tensors import get_min_decode_size
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url, redact_credentials
from prototypes.support.dataset import SupportSet
from prototypes.unlabeled.collection import POOL_SIZE_RATIO


def distill(
    images: Url,
    bank: Url,
    examples: Urls,
    out: Url,
    *,
    example_images: Url | None = None,
    negatives: Urls = (),
    work: Url | None = None,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> Bank:
    """Train a fast student on a bank's labels for a sample of a collection. Repeating the call resumes.

    Args:
        images: Any source of `label`, or an output directory, whose candidates and corrections are reused.
        bank: The teacher's file.
        examples: The annotated examples, as for `build_bank`.
        out: The student's bank file to write.
        example_images: The directory of the examples' images, if the annotations come without them.
        negatives: Images or annotations that contain none of the classes, as for `build_bank`.
        work: The directory for the sample and the checkpoints. The default, `out` + ".work", is deleted on success.
        progress: Called with the name of the current stage, and its completed and total counts.
        **settings: The fields of `DistillJobSettings`.

    Returns:
        The student's bank.

    Raises:
        UserError: An input is invalid, or the student is clearly worse than its teacher and `allow_worse` is not set.

    >>> distill("s3://bucket/images/", "bank.safetensors", "examples/", "student.safetensors", time_limit=30)
    """
    job_settings = validate_settings(DistillJobSettings, settings)
    collection = StoragePath.from_url(images)
    output_file = StoragePath.from_url(out)
    work_directory = StoragePath.from_url(work or f"{output_file.url}.work")
    if output_file.url == StoragePath.from_url(bank).url:
        raise UserError(f"{output_file}: is the teacher, which the student cannot replace; choose another --out")
    check_output_file(output_file, "bank")
    check_output_directory(work_directory)
    annotations = read_annotations(resolve_examples(examples, example_images), example_images, negatives)
    teacher = load_bank(bank)
    is_tiled = teacher.tiling_config and teacher.tiling_config.tile
    min_decode_size = None if is_tiled else get_min_decode_size(teacher.model.config)
    support_set = SupportSet(annotations, min_decode_size, bands=teacher.bands, strict_bands=True)
    collection_name = redact_credentials(collection.url)
    distiller = Distiller(teacher, support_set, collection_name, work_directory, job_settings, progress)

    pool_size = POOL_SIZE_RATIO * job_settings.sample_size
    if is_output_directory(images):
        pool = sample_output(OutputDirectory.open(collection), teacher, pool_size)
    else:
        source_settings = SourceSettings.from_job_settings(job_settings)
        pool = sample_source(collection, source_settings, work_directory, teacher.bands, pool_size)
    distiller.label_sample(pool)
    distiller.train(partial(_run_training, worker_count=job_settings.workers, progress=progress))
    student = distiller.validate()
    student.save(output_file)
    if work is None:
        distiller.delete_work_directory()
    return student


def _run_training(run: StudentRun, worker_count: int, progress: ProgressCallback) -> None:
    if worker_count == 1:
        train_student(run, progress)
        return
    from jobs.train.distributed import run_distributed_training  # Ray Train is slow to import.

    with connect_to_ray(dashboard=True):
        run_distributed_training(train_student, run, worker_count)
