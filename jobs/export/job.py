"""Validate an export's options and destination, and run the writer of its format."""

import json
import logging
from typing import Any

from devit_model.errors import UserError
from devit_model.version import __version__
from jobs.export.destination import check_outside, stage_files
from jobs.export.formats import FORMATS
from jobs.export.groups import list_group_columns, parse_group_keys
from jobs.export.names import NameAllocator
from jobs.export.selection import ExportSelection
from jobs.export.settings import ExportSettings
from jobs.export.split import TrainValidationSplit
from jobs.export.summary import SKIP_REASONS, ExportSummary
from jobs.output.directory import OutputDirectory
from prototypes.progress import ProgressCallback, ignore_progress, track_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url

log = logging.getLogger("devit")

MARKER_NAME = "devit-export.json"  # `devit label` skips a directory that has this file.
MARKER_FORMAT_VERSION = 1
_FILE_SUFFIXES = (".json", ".csv", ".zip", ".xml", ".yaml", ".geojson", ".parquet")


def export(out: Url, to: Url, *, progress: ProgressCallback = ignore_progress, **settings: Any) -> int:
    """Write a run's accepted detections in the format of a training or annotation tool.

    Args:
        out: The output directory of `label`.
        to: The file or directory to write.
        progress: Receives progress updates.
        **settings: The fields of `ExportSettings`.

    Returns:
        The number of exported detections.

    Raises:
        UserError: An option is invalid or has no effect, `to` may not be replaced, or an image has changed.
        OSError: The disk or TMPDIR is full.

    >>> export("labels", "dataset", format="yolo", classes=["cat"], copy_images=True)
    """
    return write_export(out, to, progress=progress, **settings).detection_count


def write_export(out: Url, to: Url, *, progress: ProgressCallback = ignore_progress, **settings: Any) -> ExportSummary:
    """Do what `export` does with `out`, `to`, `progress` and `settings`, and return all of its counts."""
    options = validate_settings(ExportSettings, settings)
    output = OutputDirectory.open(out)
    options.check_combination(output.run)
    target = StoragePath.from_url(to)
    check_outside(output, target)
    if options.link_images and not target.is_local:
        raise UserError(f"{target}: --link-images needs a local --to; use --copy-images")
    export_format = FORMATS[options.format]
    names = (
        NameAllocator(export_format.has_flat_names) if options.with_images or export_format.main_file is None else None
    )
    shard_count = len(output.list_file_indices("images"))
    split = None
    if options.validation_fraction:
        keys = parse_group_keys(options.group_by or (), output.run)
        # With the model's candidates, a correction does not move an image to another group.
        shards = output.read_shards(list_group_columns(keys), model_only=True)
        shards = track_progress(shards, shard_count, "Splitting", progress)
        split = TrainValidationSplit(shards, options.validation_fraction, keys)
    if options.min_score is not None:
        # Of all classes: an object of an excluded class must not be exported under its second-best label.
        output = output.with_thresholds(dict.fromkeys(output.run.thresholds, options.min_score))
    tables = track_progress(output.read_shards(), shard_count, "Exporting", progress)
    selection = ExportSelection(output, tables, options, export_format.image_formats, names, split)

    if _is_file_export(options, target):
        with stage_files(target.parent, replaced_format=options.format) as writer:
            export_format.write(selection, writer, target.name)
    else:
        target.check_empty()
        with stage_files(target) as writer:
            marker = {"format_version": MARKER_FORMAT_VERSION, "devit_version": __version__, "format": options.format}
            writer.write_file(MARKER_NAME, json.dumps(marker).encode())
            export_format.write(selection, writer, export_format.main_file or "")

    _warn_of_changes(selection.summary)
    if not output.success_marker.exists():
        log.warning(f"{output.root}: the run is unfinished; the export holds the images labeled so far")
    return selection.summary


def _warn_of_changes(summary: ExportSummary) -> None:
    if summary.converted_count:
        log.warning(f"Images converted to upright 8-bit JPEG or PNG copies: {summary.converted_count:,}")
    if summary.boxed_polygon_count:
        log.warning(f"Detections without a mask, whose polygon is their box: {summary.boxed_polygon_count:,}")
    for reason, image_count in summary.skipped_counts.items():
        log.warning(f"Images {SKIP_REASONS[reason]}, and are left out: {image_count:,}")


def _is_file_export(options: ExportSettings, target: StoragePath) -> bool:
    """Decide whether `target` names a file, and not a directory."""
    export_format = FORMATS[options.format]
    has_file_suffix = target.name.lower().endswith(_FILE_SUFFIXES)
    if export_format.main_file and (export_format.is_archive or not options.with_images):
        return has_file_suffix or not (export_format.has_subset_files and options.validation_fraction)
    if has_file_suffix:
        raise UserError(f"{target}: this export has several files, so --to names a directory")
    return False
