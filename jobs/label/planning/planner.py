"""Keep the output's manifest up to date, and find the shards that have work left."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.label.health_check import SourceHealthCheck
from jobs.label.planning.identity import check_no_duplicate_uris, check_same_collection, match_renamed_images
from jobs.label.planning.manifest_diff import ManifestDiff
from jobs.label.settings import JobSettings
from jobs.output.directory import OutputDirectory
from jobs.output.labels import fill_bank_column
from jobs.output.pending_tasks import PendingTasks
from jobs.output.shard_metadata import select_unread_rows
from jobs.output.shard_stats import ShardStats, read_shard_stats
from jobs.output.tables import BANK_COLUMN, COLUMNS_ONLY_KEY, MANIFEST_SCHEMA, cast_to_schema, read_parquet, to_parquet
from jobs.sources import ImageSource
from jobs.sources.files import LISTING_SCHEMA
from prototypes.storage import StoragePath

logger = logging.getLogger("devit")

MAX_PART_ROWS = 50_000
_MAX_PART_BYTES = 16 * 2**20
_ROW_GROUP_SIZE = 5000
_LOG_INTERVAL_SECONDS = 30
# Pruning needs --force if it drops at least this many rows, and more than this fraction of all rows.
_MIN_LARGE_PRUNE_COUNT = 5
_MAX_PRUNE_FRACTION = 0.2
# Dispatching a task takes some tenths of a second, so a small job gets fewer than √n shards.
_MIN_TARGET_SHARD_SIZE = 16
_MIN_SHARDS_PER_WORKER = 2
# These bound the memory that a worker needs for one shard.
_MAX_SHARD_SIZE = 10_000
_MAX_CANDIDATES_PER_SHARD = 5_000_000


@dataclass(frozen=True)
class Plan:
    """The work of one run.

    Attributes:
        pending: The shard tasks.
        health_check: The source's health check. None if there are no tasks.
        unlisted_count: Images that keep their rows although the source no longer lists them.
        unlisted_ids: The ids of those in shards that have a task or unread images.
        pruned_count: Images whose rows this run prunes.
    """

    pending: PendingTasks
    health_check: SourceHealthCheck | None
    unlisted_count: int
    unlisted_ids: pa.Array
    pruned_count: int


def plan_tasks(
    output: OutputDirectory,
    source: ImageSource,
    settings: JobSettings,
    get_worker_count: Callable[[int], int],
    connect: Callable[[], object],
) -> Plan:
    """Append the new, changed, moved and pruned images to the output's manifest, and find the outdated shards.

    Args:
        output: The output directory.
        source: The collection.
        settings: The job's settings.
        get_worker_count: Returns the number of workers for a number of images. It may connect to Ray, so it is called
            only if there are new images.
        connect: Connects to Ray. It is called only if the source must index archives.

    Returns:
        The work that is left.

    Raises:
        UserError: The source is empty, unreadable or another collection, or too many rows would be pruned.
    """
    stats_by_shard = read_shard_stats(output)

    def get_shard_size(new_count: int) -> int:
        if settings.shard_size:
            return settings.shard_size
        worker_count = get_worker_count(new_count) if new_count else 1
        return select_shard_size(new_count, worker_count, output.run.model.config.max_detections)

    with compare_listing(source, output.root / "archives", stats_by_shard, connect) as diff:
        get_health_check = cache(lambda: SourceHealthCheck.from_sample(source, diff.sample, settings.keep_going))

        def write_part(part_index: int, part: pa.Table) -> bool:
            get_health_check()  # Raises if no image can be read, which keeps such a listing out of the manifest.
            output.success_marker.remove()
            return output.get_file("manifest", part_index).create(to_parquet(part, _ROW_GROUP_SIZE))

        revision, unplanned_count = extend_manifest(
            diff, output, source, settings, stats_by_shard, get_shard_size=get_shard_size, write_part=write_part
        )
        tasks = diff.find_tasks()
        unlisted_count = diff.count_unlisted_images()
        unread_shards = {shard_index for shard_index, stats in stats_by_shard.items() if stats.unread_count}
        return Plan(
            pending=PendingTasks(
                revision=revision, start_time=time.time(), tasks=tasks, unplanned_count=unplanned_count
            ),
            health_check=get_health_check() if tasks else None,
            unlisted_count=0 if settings.prune else unlisted_count,
            unlisted_ids=diff.get_unlisted_ids(unread_shards | {task.shard_index for task in tasks}),
            pruned_count=unlisted_count if settings.prune else 0,
        )


@contextmanager
def compare_listing(
    source: ImageSource,
    index_directory: StoragePath,
    stats_by_shard: Mapping[int, ShardStats],
    connect: Callable[[], object],
) -> Iterator[ManifestDiff]:
    """List a collection into a temporary `ManifestDiff`.

    Args:
        source: The collection.
        index_directory: Caches the indexes of its archives.
        stats_by_shard: The statistics of the output's committed shards.
        connect: Connects to Ray. It is called only if the source must index archives.

    Yields:
        The diff, to which no manifest part has been added.

    Raises:
        UserError: The source is empty or cannot be listed.
    """
    revisions = {shard_index: stats.revision for shard_index, stats in stats_by_shard.items()}
    with (
        tempfile.TemporaryDirectory(prefix="devit-plan-") as scratch_directory,
        closing(ManifestDiff(Path(scratch_directory), revisions)) as diff,
    ):
        listing = _log_listing_progress(source.list_images(index_directory, connect))
        image_count = diff.add_listing(listing, pa.schema([*LISTING_SCHEMA, *source.columns]))
        if not image_count:
            raise UserError(f"{source.files}: holds no images")
        if repeat_count := diff.row_count - image_count:
            logger.warning(f"{source.files}: {repeat_count:,} rows name an image again; the first row of each is used")
        yield diff


def extend_manifest(
    diff: ManifestDiff,
    output: OutputDirectory,
    source: ImageSource,
    settings: JobSettings,
    stats_by_shard: Mapping[int, ShardStats],
    *,
    get_shard_size: Callable[[int], int],
    write_part: Callable[[int, pa.Table], bool],
) -> tuple[int, int]:
    """Add the stored manifest to `diff`, and then the parts that bring it up to date with the listing.

    Args:
        diff: From `compare_listing`.
        output: The output directory.
        source: The collection.
        settings: The job's settings.
        stats_by_shard: The statistics of the committed shards.
        get_shard_size: Returns the size of new shards for a number of new images.
        write_part: Stores a new part under an index. Returns false if another job has taken that index.

    Returns:
        The index of the last part, and the number of images that `settings.limit` excludes.

    Raises:
        UserError: The source is another collection, too many rows would be pruned, or a part is missing.
    """
    retried_ids = _read_retried_ids(output, stats_by_shard, settings.retry_errors)
    relabeled_ids = _read_relabeled_ids(output, stats_by_shard)
    revision = 0
    while True:
        revision = _load_manifest(diff, output, source, stats_by_shard, revision)
        unplanned_count = diff.compare(settings, retried_ids, relabeled_ids)
        _reconcile_paths(diff, output, source, settings, stats_by_shard.keys())
        for part in _build_parts(diff, source, get_shard_size(diff.count_new_images()), settings.prune):
            if not write_part(revision + 1, part):
                break  # Compare again, with the other job's part.
            revision += 1
            diff.add_part(revision, part, part["uri"])
        else:
            return revision, unplanned_count


def select_shard_size(image_count: int, worker_count: int, max_detections: int) -> int:
    """Select the number of images per shard: about √n, for √n shards.

    The size is reduced until all workers get equally many shards, so that none is idle at the end.

    Args:
        image_count: Number of new images, n.
        worker_count: Number of workers.
        max_detections: The maximum number of candidates per image.

    Returns:
        The shard size, at least 1.
    """
    size_limits = (
        max(_MIN_TARGET_SHARD_SIZE, math.isqrt(image_count)),
        image_count // (_MIN_SHARDS_PER_WORKER * worker_count),
        _MAX_SHARD_SIZE,
        _MAX_CANDIDATES_PER_SHARD // max_detections,
    )
    max_size = max(1, min(size_limits))
    shards_per_worker = max(1, math.ceil(image_count / (max_size * worker_count)))
    return max(1, math.ceil(image_count / (shards_per_worker * worker_count)))


def _load_manifest(
    diff: ManifestDiff,
    output: OutputDirectory,
    source: ImageSource,
    stats_by_shard: Mapping[int, ShardStats],
    loaded_revision: int,
) -> int:
    """Add the manifest parts after `loaded_revision` to `diff`, and return the index of the last one."""
    part_indices = output.list_file_indices("manifest")
    source_names = {field.name for field in source.columns}
    revision = max([0, *part_indices, *(stats.revision for stats in stats_by_shard.values())])
    for part_index in range(loaded_revision + 1, revision + 1):
        file = output.get_file("manifest", part_index)
        if part_index not in part_indices:  # Planning without it would give its images second ids.
            raise UserError(f"{file}: is missing; restore it, or choose another --out")
        stored_part = read_parquet(file, [*MANIFEST_SCHEMA.names, *source_names])
        part = cast_to_schema(stored_part, MANIFEST_SCHEMA).replace_schema_metadata(stored_part.schema.metadata)
        diff.add_part(part_index, part, source.get_uris(part), not source_names <= set(stored_part.column_names))
    return revision


def _reconcile_paths(
    diff: ManifestDiff,
    output: OutputDirectory,
    source: ImageSource,
    settings: JobSettings,
    committed_shards: Collection[int],
) -> None:
    """Match renamed images to their rows, and refuse a listing that would lose or duplicate rows."""
    if not settings.force:
        check_same_collection(diff, output, source, committed_shards)
    if diff.count_unlisted_images() and diff.count_new_images():
        match_renamed_images(diff, output, source, committed_shards)
        if not settings.prune:
            check_no_duplicate_uris(diff, output, source)
    if settings.prune and not settings.force:
        pruned_count = diff.count_unlisted_images()
        known_count = diff.count_known_images()
        if pruned_count >= _MIN_LARGE_PRUNE_COUNT and pruned_count > _MAX_PRUNE_FRACTION * known_count:
            raise UserError(
                f"{source.files}: --prune would drop {pruned_count:,} of {known_count:,} rows; check that the "
                "collection is complete and mounted, and add --force to drop them"
            )


def _build_parts(diff: ManifestDiff, source: ImageSource, shard_size: int, prune: bool) -> Iterator[pa.Table]:
    """Build the new manifest parts. Entries that only add columns get parts of their own."""
    schema = pa.schema([*MANIFEST_SCHEMA, *source.columns])
    yield from _group_into_parts(_build_entries(diff, source, schema, shard_size, prune))
    entries = (_make_entries(table, source, schema) for table in diff.read_extended_images())
    for part in _group_into_parts(entries):
        yield part.replace_schema_metadata({COLUMNS_ONLY_KEY: b"true"})


def _make_entries(listing_rows: pa.Table, source: ImageSource, schema: pa.Schema) -> pa.Table:
    return cast_to_schema(listing_rows.append_column("uri", source.get_uris(listing_rows)), schema)


def _build_entries(
    diff: ManifestDiff, source: ImageSource, schema: pa.Schema, shard_size: int, prune: bool
) -> Iterator[pa.Table]:
    """Build the manifest entries. A known image keeps its id and its shard, and new images go into new shards."""
    first_id, first_shard = diff.get_next_ids()
    new_count = 0
    for table in diff.read_pending_images():
        new_indices = new_count + np.cumsum(table["image_id"].is_null()) - 1  # Each row's index among the new images.
        new_count += table["image_id"].null_count
        new_values = {"image_id": first_id + new_indices, "shard": first_shard + new_indices // shard_size}
        for name, values in new_values.items():
            table = table.drop_columns(name).append_column(name, pc.coalesce(table[name], pa.array(values)))
        yield _make_entries(table, source, schema)
    if prune:
        yield from diff.read_unlisted(schema)


def _group_into_parts(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate `tables` into manifest parts. A part ends with the table at which it reaches a size limit."""
    buffered_tables: list[pa.Table] = []
    for table in tables:
        buffered_tables.append(table)
        part = pa.concat_tables(buffered_tables)
        if len(part) >= MAX_PART_ROWS or part.nbytes >= _MAX_PART_BYTES:
            yield part
            buffered_tables = []
    if buffered_tables:
        yield pa.concat_tables(buffered_tables)


def _read_retried_ids(
    output: OutputDirectory, stats_by_shard: Mapping[int, ShardStats], retry_errors: bool
) -> pa.ChunkedArray:
    """Read the ids of the images whose last read failed and, with `retry_errors`, those of all `error` rows."""
    chunks = []
    for shard_index, stats in stats_by_shard.items():
        if stats.unread_count or (retry_errors and stats.error_count):
            rows = read_parquet(output.get_file("images", shard_index), ["image_id", "status"])
            chunks += select_unread_rows(rows)["image_id"].chunks
            if retry_errors:
                chunks += rows.filter(pc.field("status") == "error")["image_id"].chunks
    return pa.chunked_array(chunks, pa.int64())


def _read_relabeled_ids(output: OutputDirectory, stats_by_shard: Mapping[int, ShardStats]) -> pa.ChunkedArray:
    """Read the ids of the rows whose bank is marked `relabel`."""
    fingerprints = output.run.list_relabeled_banks()
    chunks = []
    for shard_index, stats in stats_by_shard.items():
        if not stats.count_rows_by_bank(output.run).keys().isdisjoint(fingerprints):
            rows = read_parquet(output.get_file("images", shard_index), ["image_id", "status", BANK_COLUMN])
            rows = fill_bank_column(rows, output.run)
            chunks += rows.filter(pc.field(BANK_COLUMN).isin(fingerprints))["image_id"].chunks
    return pa.chunked_array(chunks, pa.int64())


def _log_listing_progress(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    row_count = 0
    last_log_time = time.monotonic()
    for table in tables:
        row_count += len(table)
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            logger.warning(f"Listing: {row_count:,} images so far")
            last_log_time = time.monotonic()
        yield table
