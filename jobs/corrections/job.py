"""`devit.correct`: store a person's annotations in an output, in place of the model's detections."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from devit_model.errors import UserError
from jobs.corrections.conversion import ConvertedImage, convert_annotations
from jobs.corrections.examples import is_output_directory
from jobs.corrections.matching import ImageRow, match_images
from jobs.corrections.reading import read_human_annotations
from jobs.output.corrections import Correction, append_correction_rows, make_correction_rows
from jobs.output.directory import OutputDirectory
from jobs.output.finalize import finalize_output
from prototypes.annotations.structures import AnnotatedImage
from prototypes.progress import ProgressCallback, ignore_progress, track_progress
from prototypes.storage import StoragePath, Url

logger = logging.getLogger("devit")

_MAX_LISTED_NAMES = 5

type _ShardMatches = dict[int, tuple[ImageRow, list[AnnotatedImage]]]  # By image id.


@dataclass(frozen=True)
class CorrectionSummary:
    """The result of `correct`. `devit correct --json` prints these fields.

    Attributes:
        corrected: Images that got a new correction.
        boxes: The human boxes on those images.
        replaced: The model's accepted detections on those images.
        reverted: Images that were reverted to the model's detections.
        repeated: Images that were skipped because these annotations of them were stored before.
        unconfirmed: Images that were skipped because they have no boxes, or exactly the model's.
        unmatched: The names of the annotated images that have no `ok` row, or whose row shows something else.
        new_classes: The classes that the annotations added to the output.
        total_corrected: All images of the output whose correction is in effect.
    """

    corrected: int
    boxes: int
    replaced: int
    reverted: int
    repeated: int
    unconfirmed: int
    unmatched: list[str]
    new_classes: list[str]
    total_corrected: int

    def __str__(self) -> str:
        lines = []
        if self.corrected:
            lines.append(
                f"Corrected images: {self.corrected:,}, with {self.boxes:,} human boxes in place of "
                f"{self.replaced:,} detections"
            )
        if self.reverted:
            lines.append(f"Reverted images: {self.reverted:,}")
        if self.repeated:
            lines.append(f"Skipped, since these annotations were stored before: {self.repeated:,}")
        if self.unconfirmed:
            lines.append(
                f"Skipped, since they have no boxes or exactly the model's: {self.unconfirmed:,}. If you checked them, "
                "pass --confirm-unchanged"
            )
        if self.unmatched:
            lines.append(
                f"Skipped, since the output lacks them or has other content under their names: {len(self.unmatched):,} "
                f"({', '.join(self.unmatched[:_MAX_LISTED_NAMES])})"
            )
        if self.new_classes:
            lines.append(
                f"New classes, which only corrected images have: {', '.join(self.new_classes)}. `devit remap` merges "
                "or drops a class"
            )
        return "\n".join([*lines, f"Corrected images in the output: {self.total_corrected:,}"])


def correct(
    out: Url,
    annotations: Url | Sequence[Url],
    *,
    confirm_unchanged: bool = False,
    revert: bool = False,
    images: Url | None = None,
    progress: ProgressCallback = ignore_progress,
) -> CorrectionSummary:
    """Replace the model's detections on the annotated images with the human boxes, for this and all later runs.

    Args:
        out: The output directory of `label`.
        annotations: Review directories and their exports, or annotations in any supported format.
        confirm_unchanged: Also store the images that have no boxes or exactly the model's, as checked by a person.
        revert: Restore the model's detections on the annotated images instead.
        images: The directory to which the collection has moved, if it has.
        progress: Called with (stage, done, total).

    Returns:
        The counts of the images that were stored and skipped.

    Raises:
        UserError: The annotations are malformed or ambiguous, or none of their images is in the output. Nothing is
            stored then.

    >>> correct("labels", ["round1", "job_7.zip"])
    """
    output = OutputDirectory.open(out)
    urls = [annotations] if isinstance(annotations, str | os.PathLike) else annotations
    locations = list(dict.fromkeys(map(StoragePath.from_url, urls)))
    matches_by_shard, unmatched_names = _read_matches(
        output, locations, confirm_unchanged or revert, str(images) if images else None, progress
    )
    annotated_count = sum(map(len, matches_by_shard.values()))

    # Every shard is validated before the first is written.
    rows_by_shard = {}
    counts_by_id: dict[int, tuple[int, int]] = {}  # The numbers of human boxes and of detections.
    for shard_index in track_progress(sorted(matches_by_shard), len(matches_by_shard), "Converting", progress):
        matches = list(matches_by_shard.pop(shard_index).values())
        if revert:
            converted = [ConvertedImage(Correction(row["image_id"], row["sha256"], None), 0) for row, _ in matches]
        else:
            converted = convert_annotations(output, shard_index, matches)
        if converted:
            corrections = [item.correction for item in converted]
            rows_by_shard[shard_index] = make_correction_rows(output, shard_index, corrections)
        for item in converted:
            counts_by_id[item.correction.image_id] = len(item.correction.instances or ()), item.detection_count

    stored_ids = []
    if rows_by_shard:
        output.success_marker.remove()
    for shard_index, rows in track_progress(rows_by_shard.items(), len(rows_by_shard), "Saving", progress):
        stored_ids += append_correction_rows(output, shard_index, rows)
    stats_by_shard = finalize_output(output, progress)
    return CorrectionSummary(
        corrected=0 if revert else len(stored_ids),
        boxes=sum(counts_by_id[image_id][0] for image_id in stored_ids),
        replaced=sum(counts_by_id[image_id][1] for image_id in stored_ids),
        reverted=len(stored_ids) if revert else 0,
        repeated=0 if revert else len(counts_by_id) - len(stored_ids),
        unconfirmed=annotated_count - len(counts_by_id),
        unmatched=unmatched_names,
        new_classes=[name for name in output.reload().run.thresholds if name not in output.run.thresholds],
        total_corrected=sum(stats.corrected_count for stats in stats_by_shard.values()),
    )


def _read_matches(
    output: OutputDirectory,
    locations: Sequence[StoragePath],
    confirm_unchanged: bool,
    images: str | None,
    progress: ProgressCallback,
) -> tuple[dict[int, _ShardMatches], list[str]]:
    """Read the annotations, and return them by shard index, and the names of those that match no `ok` row."""
    for location in locations:
        if is_output_directory(location):
            raise UserError(f"{location}: is an output directory of `devit label`, not a person's annotations")
    annotations = read_human_annotations(locations, confirm_unchanged)
    if not annotations.images:
        reason = "; ".join(annotations.notes) or f"{annotations.source}: has no images"
        raise UserError(f"{reason}. If you checked the unchanged images, pass --confirm-unchanged")
    for note in annotations.notes:
        logger.warning(note)
    matches_by_shard: dict[int, _ShardMatches] = defaultdict(dict)
    unmatched_names = []
    for image, row in zip(annotations.images, match_images(output, annotations, images, progress), strict=True):
        if row and row["width"]:
            matches_by_shard[row["shard"]].setdefault(row["image_id"], (row, []))[1].append(image)
        else:
            unmatched_names.append(image.name)
    if not matches_by_shard:
        raise UserError(
            f"{annotations.source}: none of its {len(unmatched_names):,} images, such as {unmatched_names[0]}, is "
            f"labeled in {output.root} with the same content"
        )
    return matches_by_shard, unmatched_names
