"""Select the images of a review by a strategy. The export and the editor share this selection."""

import logging
from collections.abc import Iterable, Iterator
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from devit_model.errors import UserError
from jobs.evaluate.random_sample import DRAW_COLUMNS, draw_sample, find_reviewable_rows
from jobs.output.directory import OutputDirectory
from jobs.review.selection import SELECTION_COLUMNS, ImageSelector
from prototypes.images import limits
from prototypes.progress import ProgressCallback, ignore_progress, track_progress
from prototypes.storage.schema import Record

log = logging.getLogger("devit")

MAX_REVIEW_COUNT = 1000


class ReviewSettings(Record):
    """Which images a review selects."""

    count: int = Field(default=20, ge=1, le=MAX_REVIEW_COUNT)
    strategy: Literal["uncertain", "random", "confident"] = "uncertain"
    seed: int | None = Field(default=None, ge=0)  # Of the strategy "random". None continues the latest sample.


def select_review_rows(
    output: OutputDirectory, settings: ReviewSettings, progress: ProgressCallback = ignore_progress
) -> pa.Table:
    """Select images that have no correction. The strategy "random" records its draw in `output`, for the audit.

    Args:
        output: The run.
        settings: The strategy and the maximum number of images.
        progress: Receives progress updates.

    Returns:
        Rows from `OutputDirectory.read_shard`, in the order in which to correct them.

    Raises:
        UserError: No image qualifies, or `seed` is given for a strategy that has none.
    """
    if settings.seed is not None and settings.strategy != "random":
        raise UserError(f"--seed has no effect with --strategy {settings.strategy}; it is for --strategy random")
    shard_count = len(output.list_file_indices("images"))

    def read_shards(stage: str, columns: list[str] | None) -> Iterator[pa.Table]:
        shards = track_progress(output.read_shards(columns, model_only=True), shard_count, stage, progress)
        return _warn_of_large_rasters(shards) if columns else shards

    if settings.strategy == "random":
        selected_ids = draw_sample(output, read_shards("Choosing", DRAW_COLUMNS), settings.count, settings.seed)
        exclusions = "are corrected or could not be labeled"
    else:
        selector = ImageSelector(output.run.thresholds, settings.count, settings.strategy)
        for shard in read_shards("Choosing", SELECTION_COLUMNS):
            selector.add_shard(shard)
        selected_ids = selector.select_images()
        exclusions = "are corrected or have no candidates"
        if selected_ids:
            exclusions = f"are near-duplicates of these, or {exclusions}"
    if not selected_ids:
        raise UserError(f"{output.root}: there is nothing to review: all images {exclusions}")
    if len(selected_ids) < settings.count:
        log.warning(f"Images to review: only {len(selected_ids)}. Any others {exclusions}")
    if not output.success_marker.exists():
        log.warning(f"{output.root}: the run is unfinished; the selection is from the images labeled so far")

    image_ids = pa.array(selected_ids, pa.int64())
    tables = (shard.filter(pc.is_in(shard["image_id"], image_ids)) for shard in read_shards("Collecting", None))
    rows = pa.concat_tables(filter(len, tables), promote_options="default")
    return rows.take(pc.index_in(image_ids, rows["image_id"].combine_chunks()).drop_null())


def _warn_of_large_rasters(shards: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield `shards`, and then log the number of their labeled images that are too large to review."""
    raster_count = 0
    for shard in shards:
        raster_count += int((pc.equal(shard["status"], "ok").to_numpy() & ~find_reviewable_rows(shard)).sum())
        yield shard
    if raster_count:
        log.warning(
            f"Rasters beyond {limits.MAX_PIXELS // 10**6} megapixels are not reviewed: {raster_count:,}. "
            "Cut them into tiles with `devit export --copy-images`, and label those"
        )
