"""Compare a listing with the output's manifest. Both go to a scratch disk, where DuckDB joins them in little memory."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from jobs.label.settings import JobSettings
from jobs.output.pending_tasks import ShardTask
from jobs.output.tables import cast_to_schema, is_columns_only
from jobs.sources import ImageEntry
from jobs.sources.files import LISTING_BATCH_SIZE, LISTING_SCHEMA

HASH_SCHEMA = pa.schema({"id": pa.int64(), "sha256": pa.string()})
_DUCKDB_CONFIG = {
    "memory_limit": "64MB",
    "threads": 1,
    "autoinstall_known_extensions": False,
    "preserve_insertion_order": True,
}
_SAMPLE_SIZE = 32
_MAX_SAMPLED_SHARDS = 8
_MIN_MEMORY_BYTES = 64 * 10**6
_MEMORY_BYTES_PER_ROW = 6  # DuckDB spills the rest, but a partition of a join must fit.
_REVISION_SCHEMA = pa.schema({"shard": pa.int32(), "revision": pa.int32()})

# A manifest source gives an image the version "CELL_HASH+FILE_VERSION", so a new column changes only the first part.
_FILE_VERSION_SQL = "md5_number(CASE WHEN contains(version, '+') THEN substr(version, instr(version, '+')) END)"

# Paths (`key`), versions and URIs are compared by their 128-bit hashes. A null version marks a pruned image.
#   listed_rows: all rows of the listing
#   listing:  the listed images; of several rows with one path, the first counts
#   manifest: every entry of the manifest; `relocated` if the source now gives its path another URI,
#             `lacks_columns` if the source now has more columns, `columns_only` if it only adds those
#   latest:   each image's last entry
#   pending:  the listed images that need a new entry, and must be read
#   extended: the other listed images that need a new entry, for their new columns
#   unlisted: the unpruned images that the listing lacks
# A join and a sort are separate statements, because together they exceed the memory limit.
_COMPARE_SQL = """
CREATE OR REPLACE TABLE latest AS
    SELECT image_id, key: arg_max(key, part), part: max(part), version: arg_max_null(version, part),
        relocated: arg_max_null(relocated, part), lacks_columns: arg_max(lacks_columns, part), shard: min(shard)
    FROM manifest GROUP BY image_id;
CREATE OR REPLACE TABLE unplanned_relabels AS
    SELECT image_id FROM relabeled ANTI JOIN (
        FROM manifest JOIN revisions USING (shard) WHERE part > revision AND NOT columns_only
    ) USING (image_id);
CREATE OR REPLACE TABLE unchanged_files AS
    SELECT row FROM listed_rows JOIN (FROM manifest WHERE lacks_columns) AS entry USING (key, file_version)
    SEMI JOIN latest USING (image_id, part);
CREATE OR REPLACE TABLE pending AS
    SELECT row, key, listing.version, image_id, shard FROM listing LEFT JOIN latest USING (key)
    WHERE (listing.version IS DISTINCT FROM latest.version AND row NOT IN (FROM unchanged_files))
        OR relocated OR {recheck} OR image_id IN (FROM retried) OR image_id IN (FROM unplanned_relabels);
CREATE OR REPLACE TABLE pending AS FROM pending ORDER BY row;
CREATE OR REPLACE TABLE extended AS
    SELECT row, image_id, shard FROM listing JOIN (FROM latest WHERE lacks_columns) USING (key)
    ANTI JOIN pending USING (row);
CREATE OR REPLACE TABLE extended AS FROM extended ORDER BY row;
CREATE OR REPLACE TABLE unlisted AS
    SELECT image_id, shard, part, version FROM latest ANTI JOIN listing USING (key) WHERE version IS NOT NULL;
"""
_SAMPLE_OVERLAP_SQL = f"""
CREATE OR REPLACE TABLE overlap_sample AS
    WITH overlap AS NOT MATERIALIZED (
        SELECT row, key, image_id, shard FROM listing JOIN latest USING (key)
        WHERE latest.version IS NOT NULL AND shard IN (FROM committed)
    ), shards AS (FROM (SELECT DISTINCT shard FROM overlap) ORDER BY hash(shard) LIMIT {_MAX_SAMPLED_SHARDS})
    FROM overlap SEMI JOIN shards USING (shard) ORDER BY key LIMIT {_SAMPLE_SIZE}
"""
# A rename preserves the size and the modification time or ETag, so only images with equal versions are candidates.
_RENAME_CANDIDATES_SQL = """
CREATE OR REPLACE TABLE rename_targets AS
    SELECT row, image_id, shard, version FROM pending SEMI JOIN unlisted USING (version) WHERE pending.image_id IS NULL;
CREATE OR REPLACE TABLE rename_targets AS FROM rename_targets ORDER BY row;
"""
_APPLY_RENAMES_SQL = """
CREATE OR REPLACE TABLE renames AS
    SELECT row, image_id, shard
    FROM (SELECT row: id, sha256, rank: row_number() OVER (PARTITION BY sha256 ORDER BY id) FROM target_hashes)
    JOIN (SELECT image_id: id, sha256, rank: row_number() OVER (PARTITION BY sha256 ORDER BY id) FROM source_hashes)
        USING (sha256, rank)
    JOIN unlisted USING (image_id);
UPDATE pending SET image_id = renames.image_id, shard = renames.shard FROM renames WHERE pending.row = renames.row;
DELETE FROM unlisted WHERE image_id IN (SELECT image_id FROM renames);
"""
_TASKS_SQL = """
WITH uncommitted AS NOT MATERIALIZED (
        FROM manifest LEFT JOIN revisions USING (shard) WHERE part > coalesce(revision, 0)
    ), images AS (
        SELECT shard, is_read: arg_max_null(version, part) IS NOT NULL AND NOT bool_and(columns_only)
        FROM uncommitted GROUP BY shard, image_id
    ), counts AS (
        SELECT shard, image_count: count(*) FILTER (is_read) FROM images GROUP BY shard
    ), parts AS (
        SELECT shard, part_indices: list(part ORDER BY part)
        FROM (SELECT DISTINCT shard, part FROM manifest) GROUP BY ALL
    )
SELECT shard_index: shard, part_indices, image_count FROM counts JOIN parts USING (shard) ORDER BY shard
"""
_COUNT_READS_SQL = """
WITH images AS (
    SELECT has_row: coalesce(arg_max(version IS NOT NULL, part) FILTER (part <= revision), false)
    FROM manifest LEFT JOIN revisions USING (shard) GROUP BY image_id
    HAVING arg_max_null(version, part) IS NOT NULL AND bool_or(part > coalesce(revision, 0) AND NOT columns_only)
)
SELECT count(*) FILTER (NOT has_row), count(*) FILTER (has_row) FROM images
"""


@dataclass(frozen=True)
class Overlap:
    """How a listing relates to the manifest, by path.

    Attributes:
        known_count: Unpruned images in the manifest.
        listed_count: Those that the listing has too.
        has_unchanged_image: Whether any of them has the same version in both.
        is_relocated: Whether the latest manifest part was listed at another location.
    """

    known_count: int
    listed_count: int
    has_unchanged_image: bool
    is_relocated: bool


class ManifestDiff:
    """The difference between a listing and the manifest.

    Call `add_listing`, `add_part` for each manifest part, and `compare`. The other methods read the result.

    Args:
        scratch_directory: Receives the database and a copy of the listing.
        revisions: The revision of each committed shard, by shard index.

    Attributes:
        row_count: Number of rows in the listing, including repeated paths.
        sample: Entries drawn uniformly from the listing.
    """

    def __init__(self, scratch_directory: Path, revisions: Mapping[int, int]) -> None:
        self._spool_path = scratch_directory / "listing.arrows"
        database_path = scratch_directory / "plan.duckdb"
        self._duckdb = duckdb.connect(database_path, config=_DUCKDB_CONFIG)  # type: ignore[arg-type]
        self._duckdb.execute("SET enable_progress_bar = false")
        self._duckdb.execute(
            "CREATE TABLE listed_rows (row BIGINT, key UHUGEINT, version UHUGEINT, file_version UHUGEINT)"
        )
        self._duckdb.execute(
            "CREATE TABLE manifest (part INT, key UHUGEINT, version UHUGEINT, image_id BIGINT, shard INT, "
            "path VARCHAR, uri UHUGEINT, relocated BOOLEAN, lacks_columns BOOLEAN, columns_only BOOLEAN, "
            "file_version UHUGEINT)"
        )
        self._duckdb.register(
            "revisions", pa.table([list(revisions), list(revisions.values())], schema=_REVISION_SCHEMA)
        )
        self.row_count = 0
        self.sample: list[ImageEntry] = []

    def close(self) -> None:
        """Close the scratch database."""
        self._duckdb.close()

    def add_listing(self, tables: Iterable[pa.Table], schema: pa.Schema) -> int:
        """Store the listing `tables`, cast to `schema`, and return the number of distinct paths."""
        rng = np.random.default_rng(0)
        sample: list[tuple[float, ImageEntry]] = []
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(str(self._spool_path), schema, options=options) as spool:
            for table in filter(len, tables):
                spool.write_table(table.cast(schema), LISTING_BATCH_SIZE)
                rows = pa.array(np.arange(self.row_count, self.row_count + len(table)))
                self._duckdb.register("batch", table.select(["path", "version"]).append_column("row", rows))
                self._duckdb.execute(
                    f"INSERT INTO listed_rows SELECT row, md5_number(path), md5_number(version), {_FILE_VERSION_SQL} "
                    "FROM batch"
                )
                self.row_count += len(table)
                # Reservoir sampling: keep the entries with the lowest random priorities.
                priorities = rng.random(len(table))
                indices = priorities.argsort()[:_SAMPLE_SIZE]
                entries = table.select(LISTING_SCHEMA.names).take(indices).to_pylist()
                sample += zip(priorities[indices], entries, strict=True)
                sample = sorted(sample, key=lambda item: item[0])[:_SAMPLE_SIZE]
        self._set_memory_limit(self.row_count)
        self.sample = [entry for _, entry in sample]
        self._duckdb.execute(
            "CREATE TABLE listing AS "
            "SELECT key, row: min(row), version: arg_min(version, row) FROM listed_rows GROUP BY key"
        )
        return self.count_listed_images()

    def add_part(
        self, part_index: int, part: pa.Table, current_uris: pa.Array | pa.ChunkedArray, lacks_columns: bool = False
    ) -> None:
        """Store a part of the manifest.

        Args:
            part_index: The part's index.
            part: Its entries.
            current_uris: The URI that the source now gives each entry's path.
            lacks_columns: Whether the source has columns that the part lacks.
        """
        batch = part.select(["path", "version", "image_id", "shard", "uri"]).append_column("current_uri", current_uris)
        self._duckdb.register("batch", batch)
        self._duckdb.execute(
            f"INSERT INTO manifest SELECT {part_index}, md5_number(path), md5_number(version), image_id, shard, path, "
            f"md5_number(uri), uri <> current_uri, {lacks_columns}, {is_columns_only(part)}, "
            f"{_FILE_VERSION_SQL if lacks_columns else 'NULL'} FROM batch"
        )

    def compare(self, settings: JobSettings, retried_ids: pa.ChunkedArray, relabeled_ids: pa.ChunkedArray) -> int:
        """Find the images that are pending, and those that are no longer listed.

        Args:
            settings: Provides `recheck` and `limit`.
            retried_ids: Images that are pending even if they are unchanged.
            relabeled_ids: Likewise, unless an interrupted run has already added their entries.

        Returns:
            The number of pending images that `limit` excludes.
        """
        self._set_memory_limit(max(self.row_count, self._query_value("SELECT count(*) FROM manifest")))
        self._duckdb.register("retried", pa.table({"image_id": retried_ids}))
        self._duckdb.register("relabeled", pa.table({"image_id": relabeled_ids}))
        self._duckdb.execute(_COMPARE_SQL.format(recheck=settings.recheck))
        if not settings.limit:
            return 0
        # The lowest hashes are spread over the collection, and are the same in every run.
        last_key = f"SELECT max(key) FROM (SELECT key FROM listing ORDER BY key LIMIT {settings.limit})"
        return self._query_value(f"DELETE FROM pending WHERE key > ({last_key})")

    def count_listed_images(self) -> int:
        """Count the distinct paths of the listing."""
        return self._query_value("SELECT count(*) FROM listing")

    def count_new_images(self) -> int:
        """Count the pending images that have no id."""
        return self._query_value("SELECT count(*) FROM pending WHERE image_id IS NULL")

    def count_unlisted_images(self) -> int:
        """Count the unpruned images that the listing lacks."""
        return self._query_value("SELECT count(*) FROM unlisted")

    def count_known_images(self) -> int:
        """Count the unpruned images of the manifest."""
        return self._query_value("SELECT count(version) FROM latest")

    def measure_overlap(self) -> Overlap:
        """Relate the listing to the manifest."""
        known_count = self.count_known_images()
        last_part = "SELECT max(part) FROM latest WHERE version IS NOT NULL"
        return Overlap(
            known_count=known_count,
            listed_count=known_count - self.count_unlisted_images(),
            has_unchanged_image=bool(
                self._query_value("SELECT EXISTS (FROM latest JOIN listing USING (key, version))")
            ),
            is_relocated=bool(self._query_value(f"SELECT bool_or(relocated) FROM latest WHERE part = ({last_part})")),
        )

    def sample_overlap(self, committed_shards: Collection[int]) -> list[ImageEntry]:
        """Sample listed images that the manifest has too, with their ids, from a few of `committed_shards`."""
        self._duckdb.register("committed", pa.table({"shard": pa.array(list(committed_shards), pa.int32())}))
        self._duckdb.execute(_SAMPLE_OVERLAP_SQL)
        return [entry for table in self._read_listing("overlap_sample") for entry in table.to_pylist()]

    def find_rename_candidates(self) -> tuple[list[int], Iterator[pa.Table]]:
        """Find new and unlisted images with equal versions.

        Returns:
            The shards of the unlisted ones, and the listing's rows of the new ones, with their index as `row`.
        """
        self._duckdb.execute(_RENAME_CANDIDATES_SQL)
        shards = self._query_table("SELECT DISTINCT shard FROM unlisted SEMI JOIN rename_targets USING (version)")
        return shards["shard"].to_pylist(), self._read_listing("rename_targets", with_row_index=True)

    def apply_renames(self, source_hashes: Iterable[pa.Table], target_hashes: Iterable[pa.Table]) -> None:
        """Give each new image the id of an unlisted image with the same content, one to one.

        Args:
            source_hashes: `HASH_SCHEMA` tables of rows in the output, by image id.
            target_hashes: `HASH_SCHEMA` tables of new images, by their index in the listing.
        """
        for name, tables in (("source_hashes", source_hashes), ("target_hashes", target_hashes)):
            self._duckdb.execute(f"CREATE OR REPLACE TABLE {name} (id BIGINT, sha256 VARCHAR)")
            for table in tables:
                self._duckdb.register("batch", table)
                self._duckdb.execute(f"INSERT INTO {name} FROM batch")
        self._duckdb.execute("DELETE FROM source_hashes WHERE id NOT IN (SELECT image_id FROM unlisted)")
        self._duckdb.execute(_APPLY_RENAMES_SQL)

    def find_unlisted_path(self, uris: Iterable[pa.Array]) -> str | None:
        """Return the path of an unlisted image whose URI is among `uris`, or None."""
        self._duckdb.execute("CREATE OR REPLACE TABLE uris (uri UHUGEINT)")
        for batch in uris:
            self._duckdb.register("batch", pa.table({"uri": batch}))
            self._duckdb.execute("INSERT INTO uris SELECT md5_number(uri) FROM batch")
        return self._query_value(
            "SELECT min(path) FROM manifest SEMI JOIN unlisted USING (image_id, part) WHERE uri IN (FROM uris)"
        )

    def get_next_ids(self) -> tuple[int, int]:
        """Return the first image id and the first shard index that the manifest does not use."""
        query = "SELECT coalesce(max(image_id), 0) + 1, coalesce(max(shard), -1) + 1 FROM manifest"
        return self._duckdb.execute(query).fetchall()[0]

    def read_pending_images(self) -> Iterator[pa.Table]:
        """Read the listing's rows that are pending, with `image_id` and `shard` where the manifest has them."""
        return self._read_listing("pending")

    def read_extended_images(self) -> Iterator[pa.Table]:
        """Read the listing's rows that are not pending, and whose entries lack some of the source's columns."""
        return self._read_listing("extended")

    def read_unlisted(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Read the unlisted images as manifest entries of `schema` with a null version, which prunes them."""
        self._duckdb.execute(
            "CREATE OR REPLACE TABLE pruned AS "
            "SELECT image_id, shard, path FROM manifest SEMI JOIN unlisted USING (image_id, part);"
            "CREATE OR REPLACE TABLE pruned AS FROM pruned ORDER BY image_id"
        )
        for start in range(0, self.count_unlisted_images(), LISTING_BATCH_SIZE):
            table = self._query_table(f"FROM pruned WHERE rowid >= {start} AND rowid < {start + LISTING_BATCH_SIZE}")
            yield cast_to_schema(table, schema)

    def get_unlisted_ids(self, shard_indices: Collection[int]) -> pa.Array:
        """Return the ids of the unlisted images in the shards `shard_indices`."""
        self._duckdb.register("batch", pa.table({"shard": pa.array(list(shard_indices), pa.int32())}))
        table = self._query_table("SELECT image_id FROM unlisted SEMI JOIN batch USING (shard)")
        return table["image_id"].combine_chunks()

    def count_images_to_read(self) -> tuple[int, int]:
        """Count the images that the tasks read: those without a row, and those with one."""
        return self._duckdb.execute(_COUNT_READS_SQL).fetchall()[0]

    def find_tasks(self) -> list[ShardTask]:
        """Find the shards that the manifest names in a part after their committed revision."""
        return [ShardTask(**row) for row in self._query_table(_TASKS_SQL).to_pylist()]

    def _read_listing(self, table_name: str, with_row_index: bool = False) -> Iterator[pa.Table]:
        """Read the listing's rows that the table `table_name` names, with that table's `image_id` and `shard`.

        With `with_row_index`, the index in the listing replaces a source's additional columns.
        """
        if not self._query_value(f"SELECT count(*) FROM {table_name}"):
            return
        start = 0
        with pa.OSFile(str(self._spool_path)) as spool:
            for batch in pa.ipc.open_stream(spool):
                end = start + len(batch)
                matches = self._query_table(
                    f"SELECT row, image_id, shard FROM {table_name} WHERE row >= {start} AND row < {end} ORDER BY row"
                )
                if len(matches):
                    table = pa.Table.from_batches([batch]).take(matches["row"].to_numpy() - start)
                    if with_row_index:
                        table = table.select(LISTING_SCHEMA.names).append_column("row", matches["row"])
                    yield table.append_column("image_id", matches["image_id"]).append_column("shard", matches["shard"])
                start = end

    def _set_memory_limit(self, row_count: int) -> None:
        self._duckdb.execute(f"SET memory_limit = '{max(_MIN_MEMORY_BYTES, _MEMORY_BYTES_PER_ROW * row_count)}B'")
        pa.default_memory_pool().release_unused()

    def _query_table(self, query: str) -> pa.Table:
        return self._duckdb.sql(query).to_arrow_table()

    def _query_value(self, query: str) -> Any:
        return self._duckdb.execute(query).fetchall()[0][0]
