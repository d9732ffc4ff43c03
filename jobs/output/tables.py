"""The schemas of an output's Parquet tables, and functions to read, write and convert them."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from devit_model.errors import UserError
from prototypes.storage import StoragePath
from prototypes.structures.acceptance import UNKNOWN_CLASS, compute_accepted_mask

REVISION_KEY = b"devit.revision"
COLUMNS_ONLY_KEY = b"devit.columns_only"
BOX_COLUMNS = ("x0", "y0", "x1", "y1")
BOX_TYPE = pa.list_(pa.float32())
RLE_TYPE = pa.struct([("size", pa.list_(pa.int32())), ("counts", pa.string())])
BANK_COLUMN = "bank_fingerprint"
SOURCE_COLUMN = "label_source"  # Of an image. A detection has the same value as `source`.
HUMAN_SOURCE = "human"
MODEL_SOURCE = "model"

VIDEO_COLUMNS = {  # Null unless the image is a frame of a video.
    "video_path": pa.string(),
    "video_frame_index": pa.int64(),  # Counts all frames of the video from 0, in presentation order.
    "video_timestamp": pa.float64(),  # Seconds since the first frame.
}

MANIFEST_SCHEMA = pa.schema(
    {
        "image_id": pa.int64(),
        "uri": pa.string(),
        "path": pa.string(),
        "size": pa.int64(),
        "version": pa.string(),  # The size, and the ETag or the modification time. Null: the image is pruned.
        "archive": pa.string(),  # The tar file that holds the image, if any.
        "offset": pa.int64(),  # The byte offset of the image in that file.
        "shard": pa.int32(),
        **VIDEO_COLUMNS,
    }
)


def make_images_schema(masks: bool) -> pa.Schema:
    """Make the columns that `images/` starts with. With `masks`, each candidate has a run-length encoded mask."""
    candidate_fields = [("label", pa.string()), ("score", pa.float32()), ("box", BOX_TYPE)]
    if masks:
        candidate_fields.append(("mask", RLE_TYPE))
    return pa.schema(
        {
            "image_id": pa.int64(),
            "uri": pa.string(),
            "path": pa.string(),
            "version": pa.string(),
            "sha256": pa.string(),
            "captured_at": pa.timestamp("us"),  # EXIF times have no time zone.
            "width": pa.int32(),
            "height": pa.int32(),
            "status": pa.string(),
            "error": pa.string(),
            "labelled_at": pa.timestamp("us", "UTC"),
            "candidates": pa.list_(pa.struct(candidate_fields)),
        }
    )


# A source must not add a column with one of these names.
RESERVED_COLUMNS = frozenset(
    {*MANIFEST_SCHEMA.names, *make_images_schema(False).names, BANK_COLUMN, SOURCE_COLUMN, "correction_revision"}
)


def make_shard_schema(masks: bool, source_columns: Iterable[pa.Field]) -> pa.Schema:
    """Make the schema of `images/`: `make_images_schema(masks)`, `BANK_COLUMN`, `VIDEO_COLUMNS`, `source_columns`."""
    return pa.schema([*make_images_schema(masks), (BANK_COLUMN, pa.string()), *VIDEO_COLUMNS.items(), *source_columns])


def make_detections_table(
    images: pa.Table, thresholds: Mapping[str, float] | None = None, multi_label: bool = False
) -> pa.Table:
    """Build the table of accepted detections.

    Args:
        images: Rows from `OutputDirectory.read_shard`.
        thresholds: None selects the output's own detections, as in `detections/`. Otherwise, acceptance is decided
            again with this minimum score for each class, and a class without an entry is dropped.
        multi_label: With `thresholds`: keep every class that reaches its threshold on an object, not only the best.

    Returns:
        The accepted rows of `flatten_candidates(images)`, without its `accepted` column.
    """
    if thresholds is None:
        detections = flatten_candidates(images, accepted_only=True)
    else:
        candidates = flatten_candidates(images)
        detections = candidates.filter(compute_accepted_rows(candidates, thresholds, multi_label))
    return detections.select([name for name in detections.column_names if name != "accepted"])


def flatten_candidates(images: pa.Table, accepted_only: bool = False) -> pa.Table:
    """Build a table with one row per candidate.

    Args:
        images: Rows from `OutputDirectory.read_shard`, or stored rows of `images/`.
        accepted_only: Omit the candidates whose `accepted` is false.

    Returns:
        The columns `image_id`, `uri`, `path`, `label`, `score` and `BOX_COLUMNS`; `mask` if the run has masks; and,
        unless the rows are stored ones, `accepted`, `source` and `BANK_COLUMN`, which is null for a human box.
    """
    lists = images["candidates"].combine_chunks()
    candidates = lists.flatten()
    row_indices = pc.list_parent_indices(lists)
    if accepted_only:
        row_indices = row_indices.filter(candidates.field("accepted"))
        candidates = candidates.filter(candidates.field("accepted"))
    columns = {name: images[name].take(row_indices) for name in ("image_id", "uri", "path")}
    columns |= {name: candidates.field(name) for name in ("label", "score")}
    columns |= {name: pc.list_element(candidates.field("box"), index) for index, name in enumerate(BOX_COLUMNS)}
    columns |= {name: candidates.field(name) for name in ("mask", "accepted") if name in candidates.type.names}
    if {SOURCE_COLUMN, BANK_COLUMN} <= set(images.column_names):
        is_human = pc.equal(images[SOURCE_COLUMN], HUMAN_SOURCE)
        columns["source"] = images[SOURCE_COLUMN].take(row_indices)
        columns[BANK_COLUMN] = pc.if_else(is_human, pa.scalar(None, pa.string()), images[BANK_COLUMN]).take(row_indices)
    return pa.table(columns)


def compute_accepted_rows(
    candidates: pa.Table, thresholds: Mapping[str, float], multi_label: bool = False
) -> NDArray[np.bool_]:
    """Apply `compute_accepted_mask` to a table. A human box is accepted if its class has a threshold.

    Args:
        candidates: All candidates of some images, from `flatten_candidates`.
        thresholds: The minimum score of each class. A class without an entry is never accepted.
        multi_label: Keep every class that reaches its threshold on an object, not only the best one.

    Returns:
        Boolean mask with one entry per row.
    """
    class_indices = pc.index_in(candidates["label"], pa.array(list(thresholds), pa.string()))
    is_accepted = compute_accepted_mask(
        boxes=np.stack([candidates[name].to_numpy() for name in BOX_COLUMNS], axis=1),
        scores=candidates["score"].to_numpy(),
        class_indices=class_indices.fill_null(UNKNOWN_CLASS).to_numpy(),
        thresholds=list(thresholds.values()),
        image_indices=candidates["image_id"].to_numpy(),
        multi_label=multi_label,
    )
    if "source" in candidates.column_names:
        is_accepted |= pc.and_(pc.equal(candidates["source"], HUMAN_SOURCE), pc.is_valid(class_indices)).to_numpy()
    return is_accepted


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Select the columns of `schema` from `table` and cast them. A column that `table` lacks is filled with nulls."""
    column_names = set(table.column_names)
    columns = [
        table[field.name] if field.name in column_names else pa.nulls(len(table), field.type) for field in schema
    ]
    return pa.table(columns, schema=schema)


def set_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Replace the column `name` of `table` with `values`, or append it."""
    index = table.schema.get_field_index(name)
    return table.append_column(name, values) if index < 0 else table.set_column(index, name, values)


def to_parquet(table: pa.Table, row_group_size: int | None = None) -> bytes:
    """Serialize `table` as a zstd-compressed Parquet file, with at most `row_group_size` rows per row group."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", row_group_size=row_group_size)
    return sink.getvalue().to_pybytes()


def read_parquet(file: StoragePath, columns: list[str] | None = None, shard_index: int | None = None) -> pa.Table:
    """Read a Parquet file of an output directory.

    Args:
        file: The file.
        columns: The columns to read. None means all.
        shard_index: For a manifest part: skip the row groups whose statistics exclude this shard. The result may
            still have rows of other shards.

    Returns:
        The table, with the file's key-value metadata.

    Raises:
        UserError: The file is missing or damaged.
    """
    content = file.read()
    try:
        parquet_file = pq.ParquetFile(pa.BufferReader(content))
        if shard_index is None:
            row_groups = list(range(parquet_file.num_row_groups))
        else:
            row_groups = _find_row_groups(parquet_file, shard_index)
        return parquet_file.read_row_groups(row_groups, columns, use_threads=False)
    except (pa.ArrowInvalid, OSError) as error:
        if file.parent.name == "manifest":
            raise UserError(f"{file}: damaged; restore it, or choose another --out") from error
        raise UserError(f"{file}: damaged; delete it and run `devit label` again") from error


def get_revision(schema: pa.Schema) -> int:
    """Get the index of the last manifest part that an `images/` table with `schema` accounts for, or 0 if none."""
    return int((schema.metadata or {}).get(REVISION_KEY, 0))


def is_columns_only(manifest_part: pa.Table) -> bool:
    """Check whether the entries of `manifest_part` only add columns, so that their images need not be read."""
    return COLUMNS_ONLY_KEY in (manifest_part.schema.metadata or {})


def _find_row_groups(manifest_part: pq.ParquetFile, shard_index: int) -> list[int]:
    column_index = [column.path for column in manifest_part.schema].index("shard")
    row_groups = []
    for row_group in range(manifest_part.num_row_groups):
        statistics = manifest_part.metadata.row_group(row_group).column(column_index).statistics
        if statistics.min <= shard_index <= statistics.max:
            row_groups.append(row_group)
    return row_groups
