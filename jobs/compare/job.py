"""Compare two runs, and write a page of the images that changed most."""

import logging
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.compare.changes import Changes
from jobs.compare.runs import load_labels, pair_images
from jobs.export.settings import ExportSettings
from jobs.output.directory import OutputDirectory
from jobs.report.rendering import render_page, stage_page
from jobs.report.thumbnails import Thumbnail, read_image_rows, render_thumbnails
from prototypes.annotations.structures import get_class_key
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import Url

log = logging.getLogger("devit")

_LISTED_IMAGE_COUNT = 24
_THUMBNAIL_SIZE = 800  # The longer side, in pixels.


def compare(
    first: Url,
    second: Url,
    to: Url | None = None,
    *,
    images: Url | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Count the detections that were gained, lost and renamed between two runs, on the images that both have labeled.

    Two boxes are the same object if their IoU is at least 0.5. A corrected image has its human boxes.

    Args:
        first: The earlier output directory of `label`.
        second: The later one.
        to: An HTML file to write, which shows the images that changed most.
        images: The directory to which the collection of `second` has moved, if it has.
        progress: Receives progress updates.

    Returns:
        What `devit compare --json` prints. `per_class` has the counts of each class.

    Raises:
        UserError: The runs have no image in common, or `to` exists and is not an unmodified comparison.
        OSError: The disk or TMPDIR is full.

    >>> compare("labels", "labels2", "changes.html")["per_class"]["cat"]["lost"]
    """
    settings = validate_settings(ExportSettings, {"images": images})
    if settings.images and to is None:
        raise UserError("--images has no effect without --to")
    first_output = OutputDirectory.open(first)
    second_output = OutputDirectory.open(second)
    outputs = (first_output, second_output)
    names_by_key = {get_class_key(name): name for output in outputs for name in output.run.thresholds}
    class_indices = {key: index for index, key in enumerate(names_by_key)}
    class_names = list(names_by_key.values())

    with nullcontext() if to is None else stage_page(to, "comparison", outputs) as page_path:
        first_labels = load_labels(first_output, class_indices, "Reading the first run", progress)
        second_labels = load_labels(second_output, class_indices, "Reading the second run", progress)
        first_rows, second_rows = pair_images(first_labels.images, second_labels.images)
        image_count = len(first_rows)
        if not image_count:
            raise UserError(f"{first_output.root} and {second_output.root}: have no labeled image in common")
        for output in outputs:
            if not output.success_marker.exists():
                log.warning(f"{output.root}: the run is unfinished; the comparison is of the images labeled so far")
        result: dict[str, Any] = {
            "images": image_count,
            "only_in_first": len(first_labels.images) - image_count,
            "only_in_second": len(second_labels.images) - image_count,
        }
        first_labels = first_labels.select_images(first_rows)
        second_labels = second_labels.select_images(second_rows)
        changes = Changes(first_labels.detections, second_labels.detections, class_names, image_count)
        changed_indices = changes.rank_changed_images()
        listed_indices = changed_indices[:_LISTED_IMAGE_COUNT]
        listed_images = second_labels.images.take(listed_indices)
        most_changed = [
            {"path": path, **{name: int(counts[index]) for name, counts in changes.image_counts.items()}}
            for index, path in zip(listed_indices, listed_images["path"].to_pylist(), strict=True)
        ]
        result |= {"changed_images": len(changed_indices), **changes.summarize_classes(), "most_changed": most_changed}

        if page_path:
            thumbnail_pairs = _make_thumbnail_pairs(second_output, changes, listed_indices, listed_images)
            thumbnails = (thumbnail for pair in thumbnail_pairs.values() for thumbnail in pair)
            read_errors = render_thumbnails(thumbnails, second_output, settings.images, progress)
            if read_errors:
                log.warning(f"Images missing from the page: {len(read_errors):,}. {read_errors[0]}")
            run_names = [output.root.name for output in outputs]
            page = render_page(
                "comparison.html",
                class_names,
                title=" → ".join(run_names),
                run_names=run_names,
                result=result,
                thumbnail_pairs=thumbnail_pairs,
                unreadable_count=len(read_errors),
            )
            page_path.write_bytes(page)
    return result


def _make_thumbnail_pairs(
    output: OutputDirectory, changes: Changes, image_indices: NDArray[np.int64], images: pa.Table
) -> dict[str, list[Thumbnail]]:
    """Show each of `images`, rows of `output` at `image_indices`, with the boxes of either run. Keyed by path."""
    image_ids = images["image_id"].to_pylist()
    rows = read_image_rows(output, set(images["shard"].to_pylist()), image_ids)
    return {
        row["path"]: [Thumbnail.from_image(row, boxes, _THUMBNAIL_SIZE) for boxes in changes.list_boxes(image_index)]
        for image_index, image_id in zip(image_indices.tolist(), image_ids, strict=True)
        if (row := rows.get(image_id))
    }
