"""Compute an output's effective labels from a shard's stored rows: acceptance, class mapping, and corrections."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.output.class_mapping import StoredLabel
from jobs.output.correction_files import NO_CORRECTION, find_effective_rows, get_revisions
from jobs.output.run import HUMAN_SCORE, BankRecord, RunRecord
from jobs.output.tables import BANK_COLUMN, BOX_COLUMNS, HUMAN_SOURCE, MODEL_SOURCE, SOURCE_COLUMN, set_column
from prototypes.structures.acceptance import UNKNOWN_CLASS, compute_accepted_mask

# The stored columns that the functions of this module need.
INPUT_COLUMNS = ("image_id", "sha256", "width", "height", "status", "error", BANK_COLUMN)
_CONCURRENT_CHANGE = "another command has changed the output's bank or classes during this one; run it again"


def compute_labels(images: pa.Table, corrections: pa.Table, run: RunRecord, model_only: bool = False) -> pa.Table:
    """Compute the rows that `OutputDirectory.read_shard` describes.

    Args:
        images: Stored rows of `images/`, with at least those of `INPUT_COLUMNS` that the file has.
        corrections: The shard's corrections.
        run: The output's run.
        model_only: Keep the model's candidates on corrected images too.

    Returns:
        `images` with `BANK_COLUMN`, `SOURCE_COLUMN`, `correction_revision` and the effective candidates.

    Raises:
        UserError: The rows use a bank or a remap that `run` does not know.
    """
    images = fill_bank_column(images, run)
    if "candidates" in images.column_names:
        images = _apply_model_labels(images, run)
    return _apply_corrections(images, corrections, run, model_only)


def fill_bank_column(images: pa.Table, run: RunRecord) -> pa.Table:
    """Add `BANK_COLUMN` to `images` if it lacks it. Such rows, of format versions 3 and 4, are from the first bank."""
    return images if BANK_COLUMN in images.column_names else add_bank_column(images, run.list_banks()[0].fingerprint)


def add_bank_column(images: pa.Table, fingerprint: str) -> pa.Table:
    """Append `BANK_COLUMN` to `images`: `fingerprint` in the `ok` rows, and null in the others."""
    is_labeled = pc.equal(images["status"], "ok")
    return images.append_column(BANK_COLUMN, pc.if_else(is_labeled, fingerprint, pa.scalar(None, pa.string())))


def map_human_labels(boxes: pa.StructArray, run: RunRecord) -> pa.Array:
    """Get the output's class name for each of `boxes`, which have `HUMAN_BOX_TYPE`. It is null for a dropped class."""
    names = boxes.field("label").dictionary_encode()
    remap_indices = boxes.field("remap_index").to_numpy()
    if remap_indices.max(initial=0) > len(run.remaps):
        raise UserError(_CONCURRENT_CHANGE)
    index_count = len(run.remaps) + 1
    codes, label_indices = np.unique(names.indices.to_numpy() * index_count + remap_indices, return_inverse=True)
    labels = (StoredLabel(names.dictionary[code // index_count].as_py(), code % index_count) for code in codes.tolist())
    return pa.array(run.map_labels(labels), pa.string()).take(label_indices)


def _apply_model_labels(images: pa.Table, run: RunRecord) -> pa.Table:
    """Decide which candidates are accepted, and give them the output's class names.

    Acceptance is decided under each bank's own classes and thresholds, so an object of a dropped class is not accepted
    under its second-best label. Candidates of dropped classes are removed, and so are those that duplicate another of
    their merged class.
    """
    lists = images["candidates"].combine_chunks()
    candidates = lists.flatten()
    row_indices = pc.list_parent_indices(lists).to_numpy()
    boxes = candidates.field("box").flatten().to_numpy().reshape(-1, len(BOX_COLUMNS))
    scores = candidates.field("score").to_numpy()
    class_indices = np.full(len(candidates), UNKNOWN_CLASS)
    is_accepted = np.zeros(len(candidates), bool)
    banks = {bank.fingerprint: bank for bank in run.list_banks()}
    for fingerprint in pc.unique(images[BANK_COLUMN]).drop_null().to_pylist():
        if fingerprint not in banks:
            raise UserError(_CONCURRENT_CHANGE)
        bank = banks[fingerprint]
        bank_names = pa.array([record.name for record in bank.classes], pa.string())
        bank_indices = pc.index_in(candidates.field("label"), bank_names).fill_null(UNKNOWN_CLASS).to_numpy()
        mask = pc.equal(images[BANK_COLUMN], fingerprint).fill_null(False).to_numpy()[row_indices]
        selection = slice(None) if mask.all() else mask  # A slice avoids copies.
        is_accepted[selection], class_indices[selection] = _label_candidates(
            run, bank, boxes[selection], scores[selection], bank_indices[selection], row_indices[selection]
        )
    is_kept = class_indices != UNKNOWN_CLASS
    fields = dict(zip(candidates.type.names, candidates.flatten(), strict=True))
    fields["label"] = pa.array(list(run.thresholds), pa.string()).take(pa.array(class_indices, mask=~is_kept))
    fields["accepted"] = pa.array(is_accepted)
    labeled = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return set_column(images, "candidates", _filter_lists(labeled, row_indices, is_kept, len(images)))


def _apply_corrections(images: pa.Table, corrections: pa.Table, run: RunRecord, model_only: bool) -> pa.Table:
    """Mark the corrected images and, unless `model_only`, replace their candidates with the human boxes."""
    correction_indices = find_effective_rows(images, corrections)
    is_corrected = correction_indices != NO_CORRECTION
    revisions = get_revisions(corrections)
    images = set_column(images, SOURCE_COLUMN, pc.if_else(is_corrected, HUMAN_SOURCE, MODEL_SOURCE))
    image_revisions = [revisions.get(image_id, 0) for image_id in images["image_id"].to_pylist()]
    images = set_column(images, "correction_revision", pa.array(image_revisions, pa.int32()))
    if model_only or not is_corrected.any():
        return images

    effective = corrections.take(pa.array(correction_indices, mask=~is_corrected))
    # A correction also outlives a later failure to label the same content.
    values = {"width": effective["width"], "height": effective["height"], "status": "ok"}
    for name, value in (values | {"error": pa.scalar(None, pa.string())}).items():
        images = set_column(images, name, pc.if_else(is_corrected, value, images[name]))
    if "candidates" not in images.column_names:
        return images
    model_lists = images["candidates"].combine_chunks()
    human_lists = _convert_to_candidates(effective["boxes"].combine_chunks(), model_lists.type.value_type, run)
    list_indices = np.arange(len(images)) + is_corrected * len(images)
    return set_column(images, "candidates", pa.concat_arrays([model_lists, human_lists]).take(list_indices))


def _label_candidates(
    run: RunRecord,
    bank: BankRecord,
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    bank_indices: NDArray[np.integer[Any]],
    row_indices: NDArray[np.int64],
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Return whether each candidate of `bank` is accepted, and its index in `run.classes`, or `UNKNOWN_CLASS`."""
    thresholds = [record.threshold for record in bank.classes]
    is_accepted = compute_accepted_mask(boxes, scores, bank_indices, thresholds, row_indices, run.settings.multi_label)
    index_by_name = {record.name: index for index, record in enumerate(run.classes)}
    targets = [index_by_name.get(name or "", UNKNOWN_CLASS) for name in run.map_class_names(bank).values()]
    class_indices = np.array([*targets, UNKNOWN_CLASS])[bank_indices]
    distinct_targets, member_counts = np.unique(targets, return_counts=True)
    merged_indices = distinct_targets[(member_counts > 1) & (distinct_targets != UNKNOWN_CLASS)]
    if len(merged_indices):
        # NMS across the members of each merged class. Every priority passes the threshold of 1, and an accepted
        # candidate outranks all others.
        members = np.flatnonzero(np.isin(class_indices, merged_indices))
        priorities = 1 + scores[members].astype(np.float64) + 2 * is_accepted[members]
        groups = row_indices[members] * len(run.classes) + class_indices[members]
        survives = compute_accepted_mask(boxes[members], priorities, bank_indices[members], [1] * len(targets), groups)
        class_indices[members[~survives]] = UNKNOWN_CLASS
    return is_accepted, class_indices


def _convert_to_candidates(box_lists: pa.ListArray, candidate_type: pa.StructType, run: RunRecord) -> pa.ListArray:
    """Convert lists of human boxes to accepted candidates, without crowd regions and dropped classes."""
    boxes = box_lists.flatten()
    fields = {
        "label": map_human_labels(boxes, run),
        "score": pa.array(np.full(len(boxes), HUMAN_SCORE, np.float32)),
        "box": boxes.field("box"),
        "mask": boxes.field("mask"),
        "accepted": pa.array(np.ones(len(boxes), bool)),
    }
    arrays = [fields[field.name].cast(field.type) for field in candidate_type]
    candidates = pa.StructArray.from_arrays(arrays, fields=list(candidate_type))
    is_kept = pc.and_not(pc.is_valid(fields["label"]), boxes.field("crowd")).to_numpy(zero_copy_only=False)
    return _filter_lists(candidates, pc.list_parent_indices(box_lists).to_numpy(), is_kept, len(box_lists))


def _filter_lists(
    values: pa.Array, row_indices: NDArray[np.int64], is_kept: NDArray[np.bool_], row_count: int
) -> pa.ListArray:
    """Group the `values` for which `is_kept` holds into `row_count` lists, by their ascending `row_indices`."""
    offsets = row_indices[is_kept].searchsorted(np.arange(row_count + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values if is_kept.all() else values.filter(is_kept))
