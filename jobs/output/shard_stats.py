"""The files derived from a committed shard: `detections/`, `coco/`, and its statistics in `tallies/`."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import Field, ValidationError

from jobs.output.coco import ANNOTATION_IDS_PER_IMAGE, serialize_coco_shard
from jobs.output.correction_files import list_lapsed_paths
from jobs.output.directory import VERSIONED_KINDS, OutputDirectory
from jobs.output.labels import compute_labels, fill_bank_column
from jobs.output.run import UNKNOWN_RUNTIME, RunRecord, Runtime, merge_runtimes
from jobs.output.shard_metadata import ShardMetadata, select_unread_rows
from jobs.output.tables import (
    BANK_COLUMN,
    HUMAN_SOURCE,
    SOURCE_COLUMN,
    cast_to_schema,
    make_detections_table,
    make_shard_schema,
    read_parquet,
    to_parquet,
)
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.storage import PathNotFoundError, get_file_version
from prototypes.storage.schema import Record

_READ_THREAD_COUNT = 8
_WRITE_THREAD_COUNT = 2
_MAX_STORED_MESSAGES = 20
_DERIVATION_KEY_LENGTH = 16
# Such as " (12 bytes not processed)", which would make equal errors count as different ones.
_NUMERIC_DETAIL_PATTERN = re.compile(r" \(\d[^)]*\)")


class AttemptStats(Record):
    """Statistics of one attempt at a shard's task.

    Attributes:
        labeled_count: Rows that the attempt wrote, including `error` rows.
        failed_count: The `error` rows among them, except for images that already had one.
        start_time: In seconds since the epoch, advanced by the time spent loading the model.
        end_time: In seconds since the epoch.
        runtime: None if the model labeled no image.
        skipped_page_count: Pages after the first, in the multi-page files among the labeled images.
    """

    labeled_count: Annotated[int, Field(alias="labelled")] = 0
    failed_count: Annotated[int, Field(alias="failed")] = 0
    start_time: Annotated[float, Field(alias="started")] = 0
    end_time: Annotated[float, Field(alias="finished")] = 0
    runtime: Runtime | None = None
    skipped_page_count: Annotated[int, Field(alias="skipped_pages")] = 0


class ShardStats(Record):
    """The content of a file in `tallies/`: a shard's counts, and the inputs that they were derived from.

    Attributes:
        revision: The last manifest part that the shard accounts for.
        image_count: Number of rows.
        error_count: Number of `error` rows.
        error_message_counts: The most common error messages, with their numbers of rows.
        detection_count: Number of accepted detections.
        derivation_key: The result of `compute_derivation_key` when the derived files were written.
        file_versions: The version of each of the shard's files, by kind. A file with another version is stale,
            whichever job wrote it.
        attempt: The attempt that committed the shard. None if a crash lost its statistics.
        unread_count: Rows whose image could not be read, and is read again by the next run.
        stale_count: The `ok` rows among those.
        runtimes: Every runtime that has labeled rows of the shard.
        class_counts: Number of accepted detections of each class that has any.
        bank_counts: Number of `ok` rows by bank fingerprint. None in format versions 3 and 4.
        corrected_count: Images whose correction is in effect.
        lapsed_count: Images whose content has changed since their last correction.
        column_names: The columns of the `images/` file. Empty in format versions 3 and 4.
    """

    revision: int
    image_count: Annotated[int, Field(alias="images")]
    error_count: Annotated[int, Field(alias="errors")]
    error_message_counts: Annotated[dict[str, int], Field(alias="causes")]
    detection_count: Annotated[int, Field(alias="detections")]
    derivation_key: Annotated[str, Field(alias="thresholds")]
    file_versions: Annotated[dict[str, str], Field(alias="versions")]
    attempt: Annotated[AttemptStats | None, Field(alias="work")] = None
    unread_count: Annotated[int, Field(alias="unread")] = 0
    stale_count: Annotated[int, Field(alias="stale")] = 0
    runtimes: list[Runtime] = Field(default_factory=lambda: [UNKNOWN_RUNTIME])  # Format version 3 lacks the field.
    class_counts: dict[str, int] = Field(default_factory=dict)
    bank_counts: dict[str, int] | None = None
    corrected_count: int = 0
    lapsed_count: int = 0
    column_names: list[str] = Field(default_factory=list)

    def count_rows_by_bank(self, run: RunRecord) -> dict[str, int]:
        """Count the `ok` rows by bank fingerprint. Those that name no bank are from the first bank of `run`."""
        if self.bank_counts is None:
            return {run.list_banks()[0].fingerprint: self.image_count - self.error_count}
        return self.bank_counts


@dataclass(frozen=True)
class _LabeledShard:
    """A shard's effective labels, and the run that they were computed with."""

    run: RunRecord
    images: pa.Table
    detections: pa.Table
    lapsed_count: int
    stored_column_names: list[str]


def write_derived_files(output: OutputDirectory, shard_index: int, attempt: AttemptStats | None = None) -> ShardStats:
    """Write a committed shard's `detections/` and `coco/` files, and then its statistics.

    Args:
        output: The output directory.
        shard_index: The shard.
        attempt: The attempt that committed it, if known.

    Returns:
        The shard's statistics.
    """
    images_file = output.get_file("images", shard_index)
    # The versions are taken before the reads, so that a rewrite between the two makes the derived files stale.
    file_versions = {"images": get_file_version(images_file.get_details())}
    with suppress(PathNotFoundError):
        file_versions["corrections"] = get_file_version(output.get_file("corrections", shard_index).get_details())
    shard = _read_labeled_shard(output, shard_index, read_parquet(images_file))
    file_versions["detections"] = output.get_file("detections", shard_index).write(to_parquet(shard.detections))
    document = serialize_coco_shard(shard.run, shard.images, shard.detections)
    file_versions["coco"] = output.get_file("coco", shard_index).write(document)
    stats = _compute_stats(shard, file_versions, attempt)
    output.get_file("tallies", shard_index).write(stats.model_dump_json().encode())
    return stats


def rewrite_derived_files(output: OutputDirectory, shard_index: int) -> ShardStats:
    """Call `write_derived_files` for the shard `shard_index` of `output`, and keep the statistics of its attempt."""
    attempt = None
    with suppress(PathNotFoundError, ValidationError):
        attempt = ShardStats.model_validate_json(output.get_file("tallies", shard_index).read()).attempt
    return write_derived_files(output, shard_index, attempt)


def read_shard_stats(output: OutputDirectory) -> dict[int, ShardStats]:
    """Read the statistics of every committed shard, without writing anything.

    Args:
        output: The output directory.

    Returns:
        The statistics by shard index. Those that a crash left missing or stale are computed from the shard, and
        have no `file_versions`.
    """
    committed_versions = output.list_file_versions("images")
    stored_indices = output.list_file_indices("tallies")

    def read_stats(shard_index: int) -> ShardStats:
        if shard_index in stored_indices:
            with suppress(ValidationError):
                stats = ShardStats.model_validate_json(output.get_file("tallies", shard_index).read())
                if stats.file_versions["images"] == committed_versions[shard_index]:
                    return stats
        shard = _read_labeled_shard(output, shard_index, read_parquet(output.get_file("images", shard_index)))
        return _compute_stats(shard, file_versions={}, attempt=None)

    return _map_shards(read_stats, committed_versions, _READ_THREAD_COUNT)


def repair_derived_files(
    output: OutputDirectory, progress: ProgressCallback = ignore_progress
) -> dict[int, ShardStats]:
    """Rewrite every derived file that is missing or stale.

    Args:
        output: The output directory.
        progress: Called with (stage, done, total).

    Returns:
        The statistics of every committed shard, by shard index.
    """
    stats_by_shard = read_shard_stats(output)
    get_derivation_key = cache(partial(compute_derivation_key, output.run))
    versions_by_kind = {kind: output.list_file_versions(kind) for kind in VERSIONED_KINDS}

    def is_stale(shard_index: int) -> bool:
        stats = stats_by_shard[shard_index]
        current_versions = {
            kind: versions[shard_index] for kind, versions in versions_by_kind.items() if shard_index in versions
        }
        derivation_key = get_derivation_key(frozenset(stats.count_rows_by_bank(output.run)))
        is_derived = stats.derivation_key == derivation_key and bool(stats.file_versions)
        return not is_derived or stats.file_versions != current_versions

    def rewrite_files(shard_index: int) -> ShardStats:
        return write_derived_files(output, shard_index, stats_by_shard[shard_index].attempt)

    return stats_by_shard | _map_shards(rewrite_files, filter(is_stale, stats_by_shard), _WRITE_THREAD_COUNT, progress)


def add_missing_columns(
    output: OutputDirectory, source_columns: Iterable[pa.Field], progress: ProgressCallback = ignore_progress
) -> None:
    """Give every committed shard the columns that this run's workers write, so that a glob sees one schema.

    Args:
        output: The output directory.
        source_columns: The columns that the source adds.
        progress: Called with (stage, done, total).
    """
    schema = make_shard_schema(output.run.settings.masks, source_columns)
    stats_by_shard = read_shard_stats(output)

    def extend_table(content: bytes | None) -> bytes | None:
        if content is None:
            return None
        images = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        if set(schema.names) <= set(images.column_names):
            return None
        extended = cast_to_schema(fill_bank_column(images, output.run), schema)
        return to_parquet(extended.replace_schema_metadata(images.schema.metadata))

    def extend_shard(shard_index: int) -> ShardStats:
        images_file = output.get_file("images", shard_index)
        read_parquet(images_file, ["image_id"])  # Reports a damaged file.
        images_file.update(extend_table)
        return write_derived_files(output, shard_index, stats_by_shard[shard_index].attempt)

    shard_indices = [index for index, stats in stats_by_shard.items() if set(schema.names) - set(stats.column_names)]
    _map_shards(extend_shard, shard_indices, _WRITE_THREAD_COUNT, progress)


def list_most_common_errors(shard_stats: Iterable[ShardStats], max_count: int) -> list[tuple[str, int]]:
    """List the `max_count` most common error messages in `shard_stats`, each with its number of rows."""
    message_counts: Counter[str] = Counter()
    for stats in shard_stats:
        message_counts.update(stats.error_message_counts)
    return message_counts.most_common(max_count)


def collect_runtimes(shard_stats: Iterable[ShardStats]) -> list[Runtime]:
    """List the distinct runtimes in `shard_stats`."""
    return merge_runtimes(runtime for stats in shard_stats for runtime in stats.runtimes)


def compute_derivation_key(run: RunRecord, fingerprints: Collection[str] | None = None) -> str:
    """Hash everything in `run` that determines the derived files of a shard with rows of the banks `fingerprints`.

    Args:
        run: The output's run.
        fingerprints: None means all banks.

    Returns:
        A short hexadecimal digest.
    """
    banks = [
        [bank.fingerprint, bank.remap_index, {record.name: record.threshold for record in bank.classes}]
        for bank in run.list_banks()
        if fingerprints is None or bank.fingerprint in fingerprints
    ]
    inputs = [
        run.format_version,
        list(run.thresholds),
        banks,
        [step.model_dump() for step in run.remaps],
        run.settings.multi_label,
        ANNOTATION_IDS_PER_IMAGE,
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:_DERIVATION_KEY_LENGTH]


def _read_labeled_shard(output: OutputDirectory, shard_index: int, stored_images: pa.Table) -> _LabeledShard:
    corrections = output.read_corrections(shard_index)
    # `run.json` names a bank or a class before any row does, so reading it last makes it cover these rows.
    run = output.reload().run
    images = compute_labels(stored_images, corrections, run)
    lapsed_count = len(list_lapsed_paths(images, corrections))
    return _LabeledShard(run, images, make_detections_table(images), lapsed_count, stored_images.column_names)


def _count_values(column: pa.ChunkedArray) -> dict[str, int]:
    return {item["values"]: item["counts"] for item in pc.value_counts(column.drop_null()).to_pylist()}


def _compute_stats(shard: _LabeledShard, file_versions: dict[str, str], attempt: AttemptStats | None) -> ShardStats:
    images = shard.images
    bank_counts = _count_values(images[BANK_COLUMN])
    messages = images["error"].drop_null().to_pylist()
    message_counts = Counter(_NUMERIC_DETAIL_PATTERN.sub("", message) for message in messages)
    metadata = ShardMetadata.from_table(images)
    unread_rows = select_unread_rows(images.select(["image_id", "status", "error"]))
    return ShardStats(
        revision=metadata.revision,
        image_count=len(images),
        error_count=len(messages),
        error_message_counts=dict(message_counts.most_common(_MAX_STORED_MESSAGES)),
        detection_count=len(shard.detections),
        derivation_key=compute_derivation_key(shard.run, bank_counts),
        file_versions=file_versions,
        attempt=attempt,
        unread_count=len(unread_rows),
        stale_count=unread_rows["error"].null_count,
        runtimes=metadata.runtimes,
        class_counts=_count_values(shard.detections["label"]),
        bank_counts=bank_counts,
        corrected_count=_count_values(images[SOURCE_COLUMN]).get(HUMAN_SOURCE, 0),
        lapsed_count=shard.lapsed_count,
        column_names=shard.stored_column_names,
    )


def _map_shards(
    function: Callable[[int], ShardStats],
    shard_indices: Iterable[int],
    thread_count: int,
    progress: ProgressCallback = ignore_progress,
) -> dict[int, ShardStats]:
    # DuckDB takes a glob's schema from its first file, so that file must be the last to gain a column.
    sorted_indices = sorted(shard_indices, reverse=True)
    stats_by_shard = {}
    with ThreadPoolExecutor(thread_count) as thread_pool:
        for shard_index, stats in zip(sorted_indices, thread_pool.map(function, sorted_indices), strict=True):
            stats_by_shard[shard_index] = stats
            progress("Writing derived files", len(stats_by_shard), len(sorted_indices))
    return dict(sorted(stats_by_shard.items()))
