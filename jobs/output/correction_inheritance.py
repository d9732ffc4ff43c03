"""Give a newly labeled image the correction of the same content, so that a copied or re-uploaded file keeps it."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from jobs.output.correction_files import CORRECTIONS_SCHEMA, parse_corrections
from jobs.output.directory import OutputDirectory
from jobs.output.tables import cast_to_schema, read_parquet, set_column, to_parquet

_IMAGE_COLUMNS = ["image_id", "path", "sha256", "labelled_at"]


def inherit_corrections(output: OutputDirectory) -> None:
    """Copy corrections to the images of `output` that have none, and were labeled later with the same SHA-256.

    Only the shards that have changed since the last record in `changes/` are read. Their derived files become stale.
    """
    corrected_indices = output.list_file_indices("corrections")
    if not corrected_indices:
        return
    recorded_versions, _ = output.read_recorded_versions()
    changed_indices = [
        shard_index
        for shard_index, version in output.list_file_versions("images").items()
        if recorded_versions.get(f"images/{output.get_file('images', shard_index).name}") != version
    ]
    if not changed_indices:
        return
    corrections = pa.concat_tables(map(output.read_corrections, corrected_indices)).sort_by("corrected_at")
    # A later row supersedes an earlier one, also if it is a revert.
    indices_by_hash = {sha256: index for index, sha256 in enumerate(corrections["sha256"].to_pylist()) if sha256}
    for shard_index in changed_indices:
        _inherit_in_shard(output, shard_index, corrections, indices_by_hash)


def _inherit_in_shard(
    output: OutputDirectory, shard_index: int, corrections: pa.Table, indices_by_hash: Mapping[str, int]
) -> None:
    images = read_parquet(output.get_file("images", shard_index), _IMAGE_COLUMNS)
    rows = corrections.take(pa.array(map(indices_by_hash.get, images["sha256"].to_pylist()), pa.int64()))
    is_inherited = pc.and_(pc.is_valid(rows["boxes"]), pc.greater(images["labelled_at"], rows["corrected_at"]))
    for name in ("image_id", "path"):
        rows = set_column(rows, name, images[name])
    rows = cast_to_schema(set_column(rows, "revision", pa.repeat(1, len(rows))), CORRECTIONS_SCHEMA).filter(
        is_inherited
    )
    file = output.get_file("corrections", shard_index)

    def append_rows(content: bytes | None) -> bytes | None:
        stored = parse_corrections(content, file)
        new_rows = rows.filter(pc.invert(pc.is_in(rows["image_id"], stored["image_id"].combine_chunks())))
        return to_parquet(pa.concat_tables([stored, new_rows])) if len(new_rows) else None

    if len(rows):
        file.update(append_rows)
