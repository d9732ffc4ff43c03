"""Convert image results to the columns of `images/`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jobs.label.workers.image_result import ImageResult
from jobs.output.tables import BOX_COLUMNS, MANIFEST_SCHEMA, make_images_schema

_MANIFEST_COLUMNS = set(MANIFEST_SCHEMA.names) - {"image_id"}


def make_results_schema(masks: bool) -> pa.Schema:
    """Make `make_images_schema(masks)` without the columns that are joined from the manifest by `image_id`."""
    return pa.schema(field for field in make_images_schema(masks) if field.name not in _MANIFEST_COLUMNS)


def make_results_table(results: Sequence[ImageResult], masks: bool) -> pa.Table:
    """Make a table of `make_results_schema(masks)`, with one row for each of `results`."""
    schema = make_results_schema(masks)
    columns = {
        "image_id": [result.entry["image_id"] for result in results],
        "width": [None if result.detections is None else result.detections.width for result in results],
        "height": [None if result.detections is None else result.detections.height for result in results],
        "status": ["error" if result.detections is None else "ok" for result in results],
        "sha256": [result.sha256 or None for result in results],
        "captured_at": [result.captured_at for result in results],
        "error": [result.error for result in results],
        "labelled_at": [result.labeled_at for result in results],
        "candidates": _make_candidates_column(results, schema.field("candidates").type),
    }
    return pa.table(columns, schema)


def _make_candidates_column(results: Sequence[ImageResult], column_type: pa.ListType) -> pa.ListArray:
    """Build it one field at a time: a dict for each of 1,000 candidates would cost more than decoding the image."""
    candidate_type = column_type.value_type
    image_detections = [result.detections for result in results if result.detections]
    labels = [label for detections in image_detections for label in detections.labels]
    scores = np.concatenate([np.zeros(0), *(detections.scores for detections in image_detections)], dtype=np.float32)
    coordinates = np.concatenate(  # [candidates * 4]
        [np.zeros(0), *(detections.boxes.ravel() for detections in image_detections)], dtype=np.float32
    )
    box_offsets = np.arange(0, len(coordinates) + 1, len(BOX_COLUMNS), dtype=np.int32)
    field_arrays = [
        pa.array(labels, pa.string()),
        pa.array(scores),
        pa.ListArray.from_arrays(box_offsets, pa.array(coordinates)),
    ]
    if "mask" in candidate_type.names:
        masks = [mask for detections in image_detections for mask in detections.masks or ()]
        field_arrays.append(pa.array(masks, candidate_type.field("mask").type))
    candidates = pa.StructArray.from_arrays(field_arrays, fields=list(candidate_type))
    candidate_counts = [len(result.detections) if result.detections else 0 for result in results]
    return pa.ListArray.from_arrays(np.cumsum([0, *candidate_counts], dtype=np.int32), candidates, column_type)
