"""Write a review directory: the selected images, their accepted detections, and the record of what was shown."""

import re
from functools import partial
from pathlib import Path
from typing import Literal

import pyarrow as pa

from jobs.export.copies import SUFFIXES, UNIVERSAL_FORMATS
from jobs.export.destination import check_outside, stage_files
from jobs.export.formats import FORMATS
from jobs.export.formats.cvat import write_cvat
from jobs.export.formats.images import INDEX_NAME
from jobs.export.selection import ExportedImage, ExportSelection
from jobs.export.settings import ExportSettings
from jobs.export.split import TrainValidationSplit
from jobs.output.directory import OutputDirectory
from jobs.review.strategies import ReviewSettings, select_review_rows
from prototypes.annotations.corrections.records import (
    REVIEW_RECORD_NAME,
    ReviewedImage,
    ReviewRecord,
    append_key,
    derive_image_key,
    extract_key,
)
from prototypes.annotations.formats.yolo_classes import is_class_list
from prototypes.annotations.paths import get_stem
from prototypes.images.decoding import is_image_name
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url, compute_sha256

_MAX_STEM_LENGTH = 40


class _ExportedReviewSettings(ReviewSettings):
    format: Literal["coco", "cvat", "label-studio", "voc", "yolo"]


class _ReviewSelection(ExportSelection):
    """Names each copy by its rank and its key into the record, and collects the record's entries."""

    def __init__(
        self, output: OutputDirectory, rows: pa.Table, settings: ExportSettings, progress: ProgressCallback
    ) -> None:
        split = TrainValidationSplit([rows], settings.validation_fraction) if settings.validation_fraction else None
        super().__init__(output, [rows], settings, UNIVERSAL_FORMATS, split=split)
        self.shown_images: dict[str, ReviewedImage] = {}
        self._versions = rows["version"].to_pylist()
        self._progress = progress

    def _assign_name(self, image: ExportedImage) -> None:
        assert image.copy
        index = len(self.shown_images)
        detections = [(label, (x0, y0, x1, y1)) for label, _, (x0, y0, x1, y1) in image.iterate_detections()]
        key = derive_image_key(self._versions[index], image.path, detections)
        ascii_stem = re.sub(r"[^A-Za-z0-9]+", "_", get_stem(image.path))[:_MAX_STEM_LENGTH]  # Tools rewrite the rest.
        image.name = append_key(f"{index + 1:04d}-{ascii_stem}", key) + SUFFIXES[image.copy.format][0]
        self.shown_images[key] = ReviewedImage(
            path=image.path, file=image.name, size=image.source.size, detections=detections
        )
        image.path = image.name  # Only the record names the original.
        self._progress("Copying images", index + 1, len(self._versions))


def review(
    out: Url,
    to: Url,
    *,
    count: int = 20,
    strategy: str = "uncertain",
    seed: int | None = None,
    format: str = "coco",
    images: Url | None = None,
    keep_metadata: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Export images of a run that have no correction yet, for correction in an annotation tool.

    Args:
        out: The output directory of `label`.
        to: A new or empty directory.
        count: The maximum number of images.
        strategy: `uncertain` selects the images whose correction would improve the bank most. `random` draws the
            sample for `audit`, and records it in `out`. `confident` selects each class's best detections.
        seed: With `random`: another value starts an independent sample. None extends the latest one.
        format: `coco`, `cvat`, `label-studio`, `voc` or `yolo`.
        images: The directory to which the collection has moved, if it has.
        keep_metadata: Keep location data in the copies.
        progress: Receives progress updates.

    Returns:
        The paths of the selected images, in the order in which to correct them.

    Raises:
        UserError: An option is invalid, `to` is not empty, or a selected image is missing or has changed.
        OSError: The disk or TMPDIR is full.

    >>> review("labels", "round1", count=10, format="cvat")
    """
    values = {"count": count, "strategy": strategy, "seed": seed, "format": format.lower().replace("_", "-")}
    options = validate_settings(_ExportedReviewSettings, values)
    settings = validate_settings(
        ExportSettings,
        {"format": options.format, "copy_images": True, "images": images, "keep_metadata": keep_metadata},
    )
    output = OutputDirectory.open(out)
    directory = StoragePath.from_url(to)
    check_outside(output, directory)
    directory.check_empty()
    export_format = FORMATS[options.format]
    # CVAT takes a task's images and its annotations in two steps.
    write = partial(write_cvat, embed_images=False) if options.format == "cvat" else export_format.write

    with stage_files(directory, defer_uploads=True) as writer:
        rows = select_review_rows(output, options, progress)
        selection = _ReviewSelection(output, rows, settings, progress)
        write(selection, writer, export_format.main_file or "")
        writer.discard_file(INDEX_NAME)  # It would name the copies; the record names the originals.
        record = _make_record(writer.staging_directory, selection.shown_images, options.format == "label-studio")
        writer.reserve_path(REVIEW_RECORD_NAME).write_bytes(record.model_dump_json().encode())
    return rows["path"].to_pylist()


def _make_record(directory: Path, shown_images: dict[str, ReviewedImage], as_predictions: bool) -> ReviewRecord:
    """Record the files in `directory`: the name of each image, and the SHA-256 of each annotation file."""
    names = list(StoragePath.from_url(directory).list_files())
    image_names = {extract_key(name): name for name in names if is_image_name(name)}
    label_names = [name for name in names if not is_image_name(name) and not is_class_list(name)]
    return ReviewRecord(
        as_predictions=as_predictions,
        files={name: compute_sha256((directory / name).read_bytes()) for name in label_names},
        images={key: shown.model_copy(update={"file": image_names[key]}) for key, shown in shown_images.items()},
    )
