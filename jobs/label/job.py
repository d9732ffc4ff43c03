"""`devit.label`: validate the options, load the bank, and run the job."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from devit_model.errors import UserError
from jobs.label.detector_spec import BankDetectorSpec
from jobs.label.driver import run_label_job
from jobs.label.dry_run import LabelPreview, preview_label_job
from jobs.label.settings import JobSettings
from jobs.label.summary import Summary
from jobs.output.run import RunRecord
from jobs.sources import ImageSource, SourceSettings, open_image_source
from prototypes.bank.bank import Bank, load_bank
from prototypes.inference.settings import DetectorSettings
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url

__all__ = ["LabelPreview", "Summary", "label", "preview_label"]


class _Job(NamedTuple):
    source: ImageSource
    output_directory: StoragePath
    run: RunRecord
    settings: JobSettings
    bank: Bank


def label(
    images: Url,
    bank: Bank | Url | Sequence[Url] = (),
    *,
    out: Url,
    model: Url | None = None,
    classes: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> Summary:
    """Label a collection of images. A rerun labels only the images that are pending, new or changed.

    Args:
        images: A directory, a glob pattern, a video, tar, zip or Parquet files, or a manifest of URIs.
        bank: A loaded bank, a bank file, or prototype files of the DE-ViT authors.
        out: The output directory.
        model: A checkpoint of the DE-ViT authors, as for `load_bank`.
        classes: The classes to take from the authors' files, as for `load_bank`.
        progress: Called with (stage, done, total).
        **settings: The fields of `JobSettings` and of `DetectorSettings`.

    Returns:
        The summary of the output and of this run.

    Raises:
        UserError: An option is invalid, `out` belongs to another run or collection, the source is unavailable, or
            too many images fail.
    """
    job = _open_job(images, bank, out, model, classes, settings)
    detector_spec = BankDetectorSpec(job.bank, job.run)
    return run_label_job(job.source, job.output_directory, job.run, job.settings, detector_spec, progress)


def preview_label(
    images: Url,
    bank: Bank | Url | Sequence[Url] = (),
    *,
    out: Url,
    model: Url | None = None,
    classes: str | None = None,
    **settings: Any,
) -> LabelPreview:
    """Count what `label` would label, skip and prune with the same arguments. It writes nothing, and runs no model.

    Args:
        images: The collection.
        bank: A loaded bank, a bank file, or prototype files of the DE-ViT authors.
        out: The output directory. It need not exist.
        model: A checkpoint of the DE-ViT authors, as for `load_bank`.
        classes: The classes to take from the authors' files, as for `load_bank`.
        **settings: The fields of `JobSettings` and of `DetectorSettings`.

    Returns:
        The counts.

    Raises:
        UserError: `label` would refuse the run.
    """
    job = _open_job(images, bank, out, model, classes, settings)
    return preview_label_job(job.source, job.output_directory, job.run, job.settings)


def _open_job(
    images: Url,
    bank: Bank | Url | Sequence[Url],
    out: Url,
    model: Url | None,
    classes: str | None,
    settings: dict[str, Any],
) -> _Job:
    job_options = {name: settings.pop(name) for name in JobSettings.list_keywords() if name in settings}
    job_settings = validate_settings(JobSettings, job_options)
    if job_settings.limit and (job_settings.prune or job_settings.retry_errors or job_settings.recheck):
        raise UserError("--limit takes a sample, so it cannot be combined with --prune, --retry-errors or --recheck")
    detector_settings = validate_settings(DetectorSettings, settings)
    output_directory = StoragePath.from_url(out)
    source_settings = SourceSettings.from_job_settings(job_settings)
    source = open_image_source(StoragePath.from_url(images), source_settings, output_directory)
    loaded_bank = bank if isinstance(bank, Bank) else load_bank(bank, model, classes)
    run = _make_run_record(loaded_bank, detector_settings)
    return _Job(source, output_directory, run, job_settings, loaded_bank)


def _make_run_record(bank: Bank, settings: DetectorSettings) -> RunRecord:
    settings = settings.model_copy(update={"bands": settings.bands or bank.bands})
    model_config = settings.resolve_model_config(bank.model.record)
    model_record = bank.model.record.model_copy(update={"config": model_config})
    validation_report = bank.header.remove_private_fields().validation_report
    return RunRecord(
        bank=bank.compute_fingerprint(),
        classes=bank.classes,
        model=model_record,
        settings=settings,
        validation=validation_report,
    )
