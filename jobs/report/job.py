"""Collect the statistics, the measurements and the pictures of a run, and render them as an HTML page."""

import logging
from collections.abc import Sequence
from typing import Any

from jobs.audit.job import AuditResult, audit
from jobs.audit.sample import NoSampleError
from jobs.evaluate.output import join_ground_truth, read_ground_truth
from jobs.evaluate.shell import quote_path
from jobs.export.settings import ExportSettings, select_classes
from jobs.output.directory import OutputDirectory
from jobs.report.accuracy import Accuracy, compute_accuracy
from jobs.report.advice import MIN_RELIABLE_VALUE, judge_class, list_next_steps
from jobs.report.pictures import select_pictures
from jobs.report.rendering import render_page, stage_page
from jobs.report.statistics import STATISTICS_COLUMNS, RunStatistics
from jobs.report.thumbnails import render_thumbnails
from prototypes.progress import ProgressCallback, ignore_progress, track_progress
from prototypes.settings import validate_settings
from prototypes.storage import Url

log = logging.getLogger("devit")

_DETAILED_CLASS_COUNT = 24  # Classes with charts and galleries, unless `classes` is given.


def report(
    out: Url,
    to: Url,
    *,
    truth: Url | None = None,
    classes: Sequence[str] | None = None,
    images: Url | None = None,
    title: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Write one self-contained HTML page about a run.

    Args:
        out: The output directory of `label`.
        to: The file to write.
        truth: Ground truth for some of the images. It adds the accuracy section.
        classes: The classes to show in detail. By default, those with the most detections.
        images: The directory to which the collection has moved, if it has.
        title: The heading. By default, the name of `out`.
        progress: Receives progress updates.

    Returns:
        The page's conclusions: each class's `verdict`, the images to check, and `next_commands`.

    Raises:
        UserError: An option is invalid, or `to` exists and is not an unmodified report.
        OSError: The disk or TMPDIR is full.

    >>> report("labels", "report.html", truth="checked.json")
    """
    output = OutputDirectory.open(out)
    run = output.run
    settings = validate_settings(ExportSettings, {"classes": classes, "images": images})
    class_names = select_classes(run, settings.classes)
    with stage_page(to, "report", [output]) as page_path:
        accuracy = None if truth is None else _measure_accuracy(output, truth)
        audit_result = _run_audit(out, progress)
        statistics = RunStatistics(run.thresholds)
        shard_count = len(output.list_file_indices("images"))
        for shard in track_progress(output.read_shards(STATISTICS_COLUMNS), shard_count, "Counting", progress):
            statistics.add_shard(shard)

        accepted_counts = statistics.count_accepted()
        detailed_classes = sorted(class_names, key=lambda name: -accepted_counts[name])
        if not settings.classes:
            detailed_classes = detailed_classes[:_DETAILED_CLASS_COUNT]
        pictures = select_pictures(output, statistics, detailed_classes)
        read_errors = render_thumbnails(pictures.iterate_thumbnails(), output, settings.images, progress)
        if read_errors:
            log.warning(f"Images missing from the report: {len(read_errors):,}. {read_errors[0]}")

        metrics = audit_result or (accuracy.metrics if accuracy else None)
        measurements = metrics["per_class"] if metrics else {}
        verdicts = {
            record.name: judge_class(record, accepted_counts[record.name], measurements.get(record.name))
            for record in run.classes
        }
        next_steps = list_next_steps(
            quote_path(out), verdicts, audit_result, bool(measurements), statistics.labeled_count > 0
        )
        page = render_page(
            "page.html",
            run.thresholds,
            title=output.root.name if title is None else title,
            model_name=run.model.name.rpartition("/")[2],
            bank_fingerprint=run.bank,
            earlier_bank_count=sum(not bank.retired and bank.fingerprint != run.bank for bank in run.list_banks()),
            held_out_ap=run.validation and run.validation.ap,
            multi_label=run.settings.multi_label,
            is_finished=output.success_marker.exists(),
            statistics=statistics,
            accepted_counts=accepted_counts,
            class_indices={name: index for index, name in enumerate(run.thresholds)},
            class_records={record.name: record for record in run.classes},
            accuracy=accuracy,
            audit=audit_result,
            measurements=measurements,
            verdicts=verdicts,
            min_reliable_value=MIN_RELIABLE_VALUE,
            next_steps=next_steps,
            unreadable_count=len(read_errors),
            **vars(pictures),
        )
        page_path.write_bytes(page)
    return {
        "images": statistics.labeled_count,
        "corrected": statistics.corrected_count,
        "empty": statistics.empty_count,
        "errors": statistics.error_count,
        "per_class": {
            name: {"detections": accepted_counts[name], "verdict": verdict.level, "reason": verdict.reason}
            for name, verdict in verdicts.items()
        },
        "uncertain_images": [thumbnail.row["path"] for thumbnail in pictures.grids["uncertain"]],
        "empty_images": [thumbnail.row["path"] for thumbnail in pictures.grids["empty"]],
        "next_commands": [step.command for step in next_steps],
    }


def _measure_accuracy(output: OutputDirectory, truth: Url) -> Accuracy:
    ground_truth = read_ground_truth(output, truth)
    samples = join_ground_truth(output, ground_truth)
    return compute_accuracy(samples, ground_truth, output.run.thresholds, output.run.settings.multi_label)


def _run_audit(out: Url, progress: ProgressCallback) -> AuditResult | None:
    try:
        return audit(out, progress=progress)
    except NoSampleError:
        return None
