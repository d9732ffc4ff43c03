"""Read and save the corrections of single images. `devit correct` and the editor both write through this module."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.output.class_mapping import StoredLabel
from jobs.output.correction_files import (
    CORRECTIONS_SCHEMA,
    NO_CORRECTION,
    find_effective_rows,
    get_revisions,
    parse_corrections,
)
from jobs.output.directory import OutputDirectory
from jobs.output.finalize import change_run
from jobs.output.run import RunRecord
from jobs.output.shard_stats import rewrite_derived_files
from jobs.output.tables import make_shard_schema, set_column, to_parquet
from prototypes.annotations.structures import COMPLETE, NEGATIVE, Instance, get_class_key
from prototypes.images.geometry import Box
from prototypes.images.rle import resize_rle, to_rle
from prototypes.structures.boxes import compute_box_iou

_SAME_OBJECT_IOU = 0.5
_REPEATED_BOX_IOU = 0.9
_IMAGE_COLUMNS = ["image_id", "path", "sha256", "width", "height"]
_CONTENT_COLUMNS = ("boxes", "rejected_boxes", "complete")
_REPLACES_COLUMN = "replaces_rejected_boxes"
_REQUEST_SCHEMA = CORRECTIONS_SCHEMA.append(pa.field(_REPLACES_COLUMN, pa.bool_()))

type _Row = dict[str, Any]  # Of `CORRECTIONS_SCHEMA`.


class CorrectionConflictError(UserError):
    """The image, or its correction, has changed since the caller read it. Nothing was saved."""


@dataclass(frozen=True)
class Correction:
    """A person's labels for one image. They replace all of the model's detections on it.

    Attributes:
        image_id: The image.
        sha256: The hash of the content that the person saw, from the image's row.
        instances: All objects, in pixels of the upright, full-size image. A label that is not one of the output's
            classes adds a class. None reverts the image to the model's detections.
        rejected_boxes: Regions that are none of the classes, such as deleted detections. `bank build` uses them as
            negatives. Those of earlier revisions are kept, unless an instance now covers them.
        complete: Whether `bank build` may treat the rest of the image as background.
        revision: When saving: the `correction_revision` that the caller read, or None to overwrite any. When
            reading: the revision of this correction.
        import_key: Identifies the annotations that it was read from. It is not saved if a revision since the last
            revert has the same key, so that reading a file again does not undo later edits.
        replaces_rejected_boxes: The person saw the earlier rejected boxes, so `rejected_boxes` is the whole list.
    """

    image_id: int
    sha256: str | None
    instances: Sequence[Instance] | None
    rejected_boxes: Sequence[Box] = ()
    complete: bool = False
    revision: int | None = None
    import_key: str | None = None
    replaces_rejected_boxes: bool = False


def save_corrections(
    output: OutputDirectory, shard_index: int, corrections: Sequence[Correction], defer_derived_files: bool = False
) -> dict[int, int]:
    """Atomically append corrections to one shard, and update that shard's derived files.

    The cost does not depend on the number of shards. After the last call, `finalize_output` records the changes, and
    updates the other shards if a class was added.

    Args:
        output: The output directory. Labels are interpreted by its `run`; reload it to see a class that was added.
        shard_index: The `shard` of the images' rows.
        corrections: At most one per image. One that repeats the correction in effect appends nothing.
        defer_derived_files: Leave the derived files to a later `rewrite_derived_files` or `finalize_output`. Writing
            them takes most of the time. `read_shard` sees the corrections either way.

    Returns:
        The last revision of each image, by image id.

    Raises:
        CorrectionConflictError: An image's content or its revision is not the expected one.
        UserError: An image is not in the shard or has no size, or a label or a box is invalid.
    """
    rows = make_correction_rows(output, shard_index, corrections)
    append_correction_rows(output, shard_index, rows)
    if not defer_derived_files:
        rewrite_derived_files(output, shard_index)
    revisions = get_revisions(output.read_corrections(shard_index))
    return {correction.image_id: revisions.get(correction.image_id, 0) for correction in corrections}


def read_effective_corrections(
    output: OutputDirectory, image_ids: Collection[int] | None = None
) -> Iterator[tuple[_Row, Correction]]:
    """Read the corrections that are in effect, in the order of the image ids. Other shards are not read.

    Args:
        output: The output directory.
        image_ids: Read only the corrections of these images. None means all.

    Yields:
        The image's row from `read_shard`, without `candidates`, and its correction. The instances have the output's
        class names, and an RLE or None as `segmentation`. Those of dropped classes are omitted.
    """
    for shard_index in sorted(output.list_file_indices("corrections") & output.list_file_indices("images")):
        yield from read_shard_corrections(output, shard_index, image_ids)


def read_shard_corrections(
    output: OutputDirectory, shard_index: int, image_ids: Collection[int] | None = None
) -> Iterator[tuple[_Row, Correction]]:
    """Yield what `read_effective_corrections(output, image_ids)` yields for the shard `shard_index`."""
    columns = [name for name in make_shard_schema(False, ()).names if name != "candidates"]
    images = output.read_shard(shard_index, [*columns, *(name for name, _ in output.run.columns)])
    if image_ids is not None:
        images = images.filter(pc.is_in(images["image_id"], pa.array(list(image_ids), pa.int64())))
    stored = output.read_corrections(shard_index)
    indices = find_effective_rows(images, stored)
    is_corrected = indices != NO_CORRECTION
    rows = stored.take(indices[is_corrected]).to_pylist()
    for image, row in zip(images.filter(is_corrected).to_pylist(), rows, strict=True):
        instances = [
            Instance(str(number), name, tuple(box["box"]), box["mask"], box["crowd"])
            for number, (name, box) in enumerate(zip(_map_names(row, output.run), row["boxes"], strict=True), 1)
            if name
        ]
        rejected_boxes = list(map(tuple, row["rejected_boxes"]))
        correction = Correction(
            row["image_id"], row["sha256"], instances, rejected_boxes, row["complete"], row["revision"]
        )
        yield image, correction


def make_correction_rows(output: OutputDirectory, shard_index: int, corrections: Sequence[Correction]) -> pa.Table:
    """Validate the arguments of `save_corrections`, and convert them without writing anything.

    Args:
        output: The output directory.
        shard_index: The shard of the images.
        corrections: At most one per image.

    Returns:
        A table of `CORRECTIONS_SCHEMA`, with `replaces_rejected_boxes`. `revision` is the expected one, or null.

    Raises:
        CorrectionConflictError: An image's content is not the expected one.
        UserError: An image is not in the shard or has no size, or a label or a box is invalid.
    """
    image_ids = pa.array([correction.image_id for correction in corrections], pa.int64())
    table = output.read_shard(shard_index, _IMAGE_COLUMNS).select(_IMAGE_COLUMNS)
    images = {image["image_id"]: image for image in table.filter(pc.is_in(table["image_id"], image_ids)).to_pylist()}
    names = {instance.label for correction in corrections for instance in correction.instances or ()}
    labels = {name: _resolve_label(name, output.run) for name in names}
    corrected_at = datetime.now(UTC)
    rows = []
    for correction in corrections:
        image = images.pop(correction.image_id, None)
        if image is None:
            raise UserError(f"{output.root}: image {correction.image_id} is not in shard {shard_index}, or is repeated")
        if image["sha256"] != correction.sha256:
            raise CorrectionConflictError(f"{image['path']}: its content has changed; load the image again")
        if image["width"] is None:
            raise UserError(f"{image['path']}: has an `error` row, so it cannot be corrected")
        boxes = [_make_box(instance, labels[instance.label], image) for instance in correction.instances or ()]
        rejected_boxes = [_clip_box(box, "rejected", image) for box in correction.rejected_boxes]
        content = {"boxes": None if correction.instances is None else boxes, "rejected_boxes": rejected_boxes}
        fields = {name: getattr(correction, name) for name in ("revision", "complete", "import_key", _REPLACES_COLUMN)}
        rows.append(image | content | fields | {"corrected_at": corrected_at})
    return pa.Table.from_pylist(rows, _REQUEST_SCHEMA)


def append_correction_rows(output: OutputDirectory, shard_index: int, rows: pa.Table) -> list[int]:
    """Atomically append `rows`, from `make_correction_rows`, to a shard's corrections. The derived files become stale.

    Args:
        output: The output directory.
        shard_index: The shard.
        rows: The corrections.

    Returns:
        The image ids of the rows that were appended. The others repeat an earlier revision.

    Raises:
        CorrectionConflictError: An image's last revision is not the expected one.
    """
    _register_labels(output, rows)
    file = output.get_file("corrections", shard_index)
    appended_ids: list[int] = []

    def append_rows(content: bytes | None) -> bytes | None:
        stored = parse_corrections(content, file)
        new_rows = _make_revisions(rows, stored, output.run)
        appended_ids[:] = new_rows["image_id"].to_pylist()
        return to_parquet(pa.concat_tables([stored, new_rows])) if appended_ids else None

    file.update(append_rows)
    return appended_ids


def _resolve_label(name: str, run: RunRecord) -> StoredLabel:
    if get_class_key(name) in ("", NEGATIVE, COMPLETE):
        raise UserError(f"{name!r}: is not a valid class name")
    return run.resolve_label(name)


def _make_box(instance: Instance, label: StoredLabel, image: _Row) -> dict[str, Any]:
    """Convert `instance` to a value of `HUMAN_BOX_TYPE`."""
    size = image["width"], image["height"]
    return {
        "label": label.name,
        "remap_index": label.remap_index,
        "box": _clip_box(instance.box, instance.id, image),
        "mask": resize_rle(to_rle(instance.segmentation, *size), *size) if instance.segmentation else None,
        "crowd": instance.crowd,
    }


def _clip_box(box: Box, box_id: str, image: _Row) -> Box:
    width = image["width"]
    height = image["height"]
    clipped = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    if not (clipped[0] < clipped[2] and clipped[1] < clipped[3] and math.isfinite(sum(box))):
        raise UserError(f"{image['path']}: box {box_id}, {list(box)}, has no area inside the image ({width}×{height})")
    return clipped


def _register_labels(output: OutputDirectory, rows: pa.Table) -> None:
    """Add the labels of `rows` to `run.json`, which must name a class before a correction uses it."""
    boxes = rows["boxes"].combine_chunks().flatten()
    pairs = pa.table({name: boxes.field(name) for name in ("label", "remap_index")})
    distinct_pairs = pairs.group_by(pairs.column_names, use_threads=False).aggregate([]).to_pylist()
    labels = [StoredLabel(pair["label"], pair["remap_index"]) for pair in distinct_pairs]

    def add_labels(run: RunRecord) -> RunRecord:
        return run.with_changes(corrected_labels=list(dict.fromkeys([*run.corrected_labels, *labels])))

    # Always written, which also upgrades its format version: a release that ignores corrections must not open it.
    change_run(output, add_labels)


def _make_revisions(rows: pa.Table, stored: pa.Table, run: RunRecord) -> pa.Table:
    """Number the `rows` that do not repeat a revision in `stored`, and check their expected revisions."""
    import_keys: dict[tuple[int, str | None], set[str | None]] = defaultdict(set)  # By image id and content hash.
    for row in _summarize_rows(stored):
        if row["is_revert"]:
            import_keys.pop((row["image_id"], row["sha256"]), None)
        elif row["import_key"]:
            import_keys[row["image_id"], row["sha256"]].add(row["import_key"])
    last_revisions = get_revisions(stored)
    effective_indices = find_effective_rows(rows, stored).tolist()
    merged_rows: list[_Row] = []
    row_indices = []  # Into `rows` followed by `merged_rows`.
    revisions = []
    for index, (row, effective_index) in enumerate(zip(_summarize_rows(rows), effective_indices, strict=True)):
        is_imported = row["import_key"] in import_keys[row["image_id"], row["sha256"]]
        if is_imported or (row["is_revert"] and effective_index == NO_CORRECTION):
            continue
        if row["is_revert"] or effective_index == NO_CORRECTION:
            row_indices.append(index)
        elif merged_row := _merge_revisions(rows.slice(index, 1), stored.slice(effective_index, 1), run):
            row_indices.append(len(rows) + len(merged_rows))
            merged_rows.append(merged_row)
        else:
            continue
        last_revision = last_revisions.get(row["image_id"], 0)
        if row["revision"] not in (None, last_revision):
            raise CorrectionConflictError(
                f"{row['path']}: its correction has revision {last_revision}, not {row['revision']}; "
                "load the image again"
            )
        revisions.append(last_revision + 1)
    all_rows = pa.concat_tables(
        [rows.drop_columns(_REPLACES_COLUMN), pa.Table.from_pylist(merged_rows, CORRECTIONS_SCHEMA)]
    )
    return set_column(all_rows.take(pa.array(row_indices, pa.int64())), "revision", pa.array(revisions, pa.int32()))


def _summarize_rows(rows: pa.Table) -> list[_Row]:
    """Convert `rows` to Python values, with `is_revert` in place of their boxes."""
    summaries = rows.select(["image_id", "path", "sha256", "revision", "import_key"])
    return summaries.append_column("is_revert", pc.is_null(rows["boxes"])).to_pylist()


def _merge_revisions(new: pa.Table, previous: pa.Table, run: RunRecord) -> _Row | None:
    """Add to the row `new` what a person cannot see of the row `previous`.

    That is the boxes of dropped classes, the crowd regions, and the rejected boxes. Returns None if the rows are then
    equal, unless `new` has an import key to record.
    """
    (row,) = new.to_pylist()
    (previous_row,) = previous.to_pylist()
    previous_boxes = previous_row["boxes"]
    names = _map_names(previous_row, run)
    has_crowd = any(box["crowd"] for box in row["boxes"])
    corners = [box["box"] for box in row["boxes"]]
    row["boxes"] += [
        box
        for name, box in zip(names, previous_boxes, strict=True)
        if (name is None or (box["crowd"] and not has_crowd)) and not _overlaps(box["box"], corners, _REPEATED_BOX_IOU)
    ]
    earlier_boxes = [] if row[_REPLACES_COLUMN] else previous_row["rejected_boxes"]
    kept_boxes = [box for box in earlier_boxes if not _overlaps(box, corners, _SAME_OBJECT_IOU)]
    added_boxes = [box for box in row["rejected_boxes"] if not _overlaps(box, kept_boxes, _REPEATED_BOX_IOU)]
    row["rejected_boxes"] = [*kept_boxes, *added_boxes]
    is_equal = all(row[name] == previous_row[name] for name in _CONTENT_COLUMNS)
    return None if is_equal and not row["import_key"] else row


def _map_names(row: _Row, run: RunRecord) -> list[str | None]:
    """Get the output's class name of each of the `boxes` of `row`, or None if its class is dropped."""
    return run.map_labels(StoredLabel(box["label"], box["remap_index"]) for box in row["boxes"])


def _overlaps(box: Box, other_boxes: Sequence[Box], min_iou: float) -> bool:
    return bool((compute_box_iou(box, np.reshape(other_boxes, (-1, 4))) >= min_iou).any())
