"""Decide by content whether a listing shows the collection that an output holds, and which images were renamed."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.label.planning.manifest_diff import HASH_SCHEMA, ManifestDiff
from jobs.output.directory import OutputDirectory
from jobs.output.tables import cast_to_schema, make_images_schema, read_parquet
from jobs.sources import ImageEntry, ImageSource
from prototypes.images.content import compute_content_sha256
from prototypes.storage import StorageUnavailableError

# At an unchanged location, fewer replaced images than this are no evidence of another collection.
_MIN_REPLACED_COUNT = 5
_READ_THREAD_COUNT = 10
_ROW_HASH_SCHEMA = pa.schema(make_images_schema(False).field(name) for name in ("image_id", "sha256"))

type _ContentMatch = Literal["same", "different", "unreadable"]


def check_same_collection(
    diff: ManifestDiff, output: OutputDirectory, source: ImageSource, committed_shards: Collection[int]
) -> None:
    """Refuse a source that is another collection than the one in the output.

    Images are read only if the source has a new location, or if no image has kept its version.

    Args:
        diff: The difference between the listing and the manifest.
        output: The output directory.
        source: The listed collection.
        committed_shards: The indices of the output's committed shards.

    Raises:
        UserError: A sample of the images that have rows differs from those rows.
    """
    overlap = diff.measure_overlap()
    if not overlap.is_relocated and (overlap.has_unchanged_image or not overlap.listed_count):
        return
    match_counts = _compare_content(diff.sample_overlap(committed_shards), output, source)
    sample_size = match_counts.total()
    if not overlap.is_relocated:
        is_same = match_counts["same"] > 0 or match_counts["different"] < _MIN_REPLACED_COUNT
    elif sample_size:
        is_same = match_counts["same"] >= max(1, match_counts["different"])
    else:  # No listed image has a row yet, so only the paths can be compared.
        is_same = 2 * overlap.listed_count >= overlap.known_count
    if is_same:
        return
    if sample_size:
        evidence = (
            f"of {sample_size} sampled images with the same paths, {match_counts['different']} have other content and "
            f"{match_counts['unreadable']} cannot be read"
        )
    else:
        evidence = f"it has {overlap.listed_count:,} of the output's {overlap.known_count:,} paths"
    raise UserError(
        f"{source.files}: is not the collection that {output.root} holds: {evidence}. Choose another --out, or pass "
        "--force to replace the rows that have the same paths"
    )


def match_renamed_images(
    diff: ManifestDiff, output: OutputDirectory, source: ImageSource, committed_shards: Collection[int]
) -> None:
    """Give each renamed image the id of its existing row, so that it is neither labeled nor counted twice.

    Args:
        diff: The difference between the listing and the manifest. It is updated.
        output: The output directory.
        source: The listed collection.
        committed_shards: The indices of the output's committed shards.
    """
    candidate_shards, targets = diff.find_rename_candidates()
    if shard_indices := [shard_index for shard_index in candidate_shards if shard_index in committed_shards]:
        tables = (_read_row_hashes(output, shard_index).drop_null() for shard_index in shard_indices)
        source_hashes = (table.rename_columns(HASH_SCHEMA.names) for table in tables)
        diff.apply_renames(source_hashes, _hash_rename_targets(targets, source))


def check_no_duplicate_uris(diff: ManifestDiff, output: OutputDirectory, source: ImageSource) -> None:
    """Refuse a new path for a file that already has a row under another path.

    Args:
        diff: The difference between the listing and the manifest.
        output: The output directory.
        source: The listed collection.

    Raises:
        UserError: A new image has the URI of an unlisted one.
    """
    new_tables = (table.filter(pc.is_null(table["image_id"])) for table in diff.read_pending_images())
    if path := diff.find_unlisted_path(map(source.get_uris, new_tables)):
        raise UserError(
            f"{source.files}: lists a file that {output.root} holds under another path, {path}, so it would get two "
            "rows. Give IMAGES as in the earlier run, choose another --out, or pass --prune"
        )


def _compare_content(
    entries: Sequence[ImageEntry], output: OutputDirectory, source: ImageSource
) -> Counter[_ContentMatch]:
    """Compare each entry's image with its row. An entry whose row has no hash is not counted."""
    image_ids = pa.array([entry["image_id"] for entry in entries], pa.int64())
    rows: dict[int, dict[str, Any]] = {}
    for shard_index in {entry["shard"] for entry in entries}:
        table = _read_row_hashes(output, shard_index)
        rows |= {row["image_id"]: row for row in table.filter(pc.is_in(table["image_id"], image_ids)).to_pylist()}
    match_counts: Counter[_ContentMatch] = Counter()
    for entry, sha256 in zip(entries, _hash_images(entries, source), strict=True):
        row = rows.get(entry["image_id"])
        if row is None or row["sha256"] is None:
            continue
        if sha256 is None:
            match_counts["unreadable"] += 1
        else:
            match_counts["same" if row["sha256"] == sha256 else "different"] += 1
    return match_counts


def _hash_rename_targets(tables: Iterable[pa.Table], source: ImageSource) -> Iterator[pa.Table]:
    for table in tables:
        # Without a size, a version says nothing about the file, and every new image would be a candidate.
        entries = table.filter(pc.is_valid(table["size"])).to_pylist()
        row_indices = [entry["row"] for entry in entries]
        yield pa.table([row_indices, _hash_images(entries, source)], schema=HASH_SCHEMA).drop_null()


def _hash_images(entries: Sequence[ImageEntry], source: ImageSource) -> list[str | None]:
    """Compute each entry's SHA-256, or None if it cannot be read."""

    def hash_image(entry: ImageEntry) -> str | None:
        try:
            return compute_content_sha256(source.read_image(entry))
        except StorageUnavailableError as error:
            if source.settings.keep_going:
                return None
            raise StorageUnavailableError(f"{source.files}: {entry['path']}: {error}") from error
        except UserError:
            return None

    with ThreadPoolExecutor(_READ_THREAD_COUNT) as thread_pool:
        return list(thread_pool.map(hash_image, entries))


def _read_row_hashes(output: OutputDirectory, shard_index: int) -> pa.Table:
    return cast_to_schema(
        read_parquet(output.get_file("images", shard_index), _ROW_HASH_SCHEMA.names), _ROW_HASH_SCHEMA
    )
