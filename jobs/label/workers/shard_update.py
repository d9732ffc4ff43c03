"""Decide which of a shard's images to read, and which of its rows their results replace."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.label.workers.config import WorkerConfig
from jobs.label.workers.crash_tracker import MAX_CRASHES_PER_IMAGE
from jobs.label.workers.pipeline import ImageResult
from jobs.label.workers.rows import make_results_schema
from jobs.output.directory import OutputDirectory
from jobs.output.labels import add_bank_column, fill_bank_column
from jobs.output.pending_tasks import ShardTask
from jobs.output.shard_metadata import ShardMetadata
from jobs.output.tables import (
    BANK_COLUMN,
    MANIFEST_SCHEMA,
    cast_to_schema,
    is_columns_only,
    make_shard_schema,
    read_parquet,
)
from jobs.sources import ImageEntry, ImageSource

CRASH_ERROR = f"killed its worker {MAX_CRASHES_PER_IMAGE} times"
_COMPARED_COLUMNS = pa.schema(
    make_shard_schema(False, ()).field(name) for name in ("image_id", "uri", "version", "sha256", "error", BANK_COLUMN)
)


class ShardUpdate:
    """One attempt to bring a shard up to date with the manifest.

    Args:
        config: The worker's configuration.
        task: The shard, and the manifest parts that have entries for it.
        old_rows: The shard's committed `images/` table, or an empty one.
        old_metadata: That table's metadata.

    Attributes:
        pending_images: The images to read.
        old_error_ids: The images that had `error` rows before.
        retained_ids: The images that keep their rows because they could not be read.
        unread_ids: The images that the next run must read again.
    """

    def __init__(self, config: WorkerConfig, task: ShardTask, old_rows: pa.Table, old_metadata: ShardMetadata) -> None:
        has_masks = config.output.run.settings.masks
        old_rows = fill_bank_column(old_rows, config.output.run)
        self._fingerprint = config.output.run.bank
        self._relabeled_banks = config.output.run.list_relabeled_banks()
        self._retry_errors = config.settings.retry_errors
        self._schema = make_shard_schema(has_masks, config.source.columns)
        self._old_results = cast_to_schema(old_rows, make_results_schema(has_masks))
        self._old_results = self._old_results.append_column(BANK_COLUMN, old_rows[BANK_COLUMN])
        self._old_rows = {row["image_id"]: row for row in cast_to_schema(old_rows, _COMPARED_COLUMNS).to_pylist()}
        self._entries, part_indices = _read_live_entries(config.output, config.source, task)
        self.old_error_ids = {image_id for image_id, row in self._old_rows.items() if row["error"]}
        self.retained_ids: set[int] = set()
        self.unread_ids = set(old_metadata.unread_ids) & set(self._entries["image_id"].to_pylist())
        self.pending_images: list[ImageResult] = []
        entries = self._entries.select(MANIFEST_SCHEMA.names).to_pylist()
        for entry, part_index in zip(entries, part_indices, strict=True):
            row = self._old_rows.get(entry["image_id"])
            if row is None:
                self.pending_images.append(ImageResult(entry))
            elif part_index > old_metadata.revision:
                self.pending_images.append(ImageResult(entry, self._get_reusable_hash(entry, row)))

    def record_result(self, result: ImageResult) -> bool:
        """Account for the final `result` of a pending image, and return whether it becomes the image's row."""
        image_id = result.entry["image_id"]
        self.unread_ids.discard(image_id)
        if result.error == CRASH_ERROR:
            # The image was not read, so its version decides whether its hash, and thus its correction, still applies.
            row = self._old_rows.get(image_id)
            if row and row["version"] == result.entry["version"]:
                result.sha256 = row["sha256"]
            return True
        if result.sha256 is not None:
            return not result.is_unchanged
        has_row = image_id in self._old_rows
        has_ok_row = has_row and image_id not in self.old_error_ids
        # An entry has a size if the listing saw the file, so a dead link in a manifest is not read on every run.
        if has_ok_row or result.entry["size"] is not None:
            self.unread_ids.add(image_id)
        if has_ok_row or (has_row and not self._retry_errors):
            self.retained_ids.add(image_id)
            return False
        return True

    def merge_rows(self, new_results: pa.Table) -> pa.Table:
        """Build the shard's `images/` table from the manifest's entries, `new_results` and the earlier rows."""
        results = pa.concat_tables([add_bank_column(new_results, self._fingerprint), self._old_results])
        # `index_in` finds the first match, so a new result takes precedence.
        results = results.take(pc.index_in(self._entries["image_id"], results["image_id"].combine_chunks()))
        columns = dict(zip(self._entries.column_names, self._entries.columns, strict=True))
        columns |= zip(results.column_names, results.columns, strict=True)
        # A row's version describes the bytes that were labeled, so it stays until the image is read again.
        stale_ids = (self.unread_ids & self._old_rows.keys()) - set(new_results["image_id"].to_pylist())
        entry_versions = zip(columns["image_id"].to_pylist(), columns["version"].to_pylist(), strict=True)
        row_versions = [
            self._old_rows[image_id]["version"] if image_id in stale_ids else entry_version
            for image_id, entry_version in entry_versions
        ]
        columns["version"] = pa.array(row_versions, pa.string())
        return cast_to_schema(pa.table(columns), self._schema)

    def _get_reusable_hash(self, entry: ImageEntry, row: Mapping[str, Any]) -> str | None:
        """Return the content hash for which `row` remains valid, or None if the image must be labeled again."""
        if row[BANK_COLUMN] in self._relabeled_banks:
            return None
        # An entry that repeats the row's version and URI was planned as a retry, possibly by an interrupted run.
        is_retry = self._retry_errors or (entry["version"], entry["uri"]) == (row["version"], row["uri"])
        return None if row["error"] and is_retry else row["sha256"]


def _read_live_entries(output: OutputDirectory, source: ImageSource, task: ShardTask) -> tuple[pa.Table, list[int]]:
    """Read the latest entry of each unpruned image of a shard, ordered by id.

    Also returns, for each, the index of the last part that requires reading the image.
    """
    schema = pa.schema([*MANIFEST_SCHEMA, *source.columns])
    tables = []
    read_part_indices: dict[int, int] = {}
    for part_index in task.part_indices:
        part = read_parquet(output.get_file("manifest", part_index), shard_index=task.shard_index)
        tables.append(cast_to_schema(part.filter(pc.equal(part["shard"], task.shard_index)), schema))
        if not is_columns_only(part):
            read_part_indices |= dict.fromkeys(tables[-1]["image_id"].to_pylist(), part_index)
    entries = pa.concat_tables(tables)
    latest_indices = {image_id: index for index, image_id in enumerate(entries["image_id"].to_pylist())}
    is_live = pc.is_valid(entries["version"]).to_pylist()
    live_indices = {image_id: index for image_id, index in sorted(latest_indices.items()) if is_live[index]}
    live_entries = entries.take(pa.array(live_indices.values(), pa.int64()))
    return live_entries, [read_part_indices[image_id] for image_id in live_indices]
