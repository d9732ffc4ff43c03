"""Find the images in which the model may have missed an object."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jobs.output.tables import BOX_COLUMNS
from prototypes.structures.boxes import compute_box_iou

_SAME_LOCATION_IOU = 0.5
_CHUNK_SIZE = 64  # Candidates that are compared at once with all detections of their image, which bounds memory.


def find_uncertain_images(candidates: pa.Table, min_scores: Mapping[str, float]) -> list[int]:
    """Find the images with a rejected candidate that scores almost enough, where nothing is accepted.

    Args:
        candidates: From `flatten_candidates`, in which each image's rows are adjacent.
        min_scores: The score from which a rejected candidate counts, by class. Other classes never count.

    Returns:
        The ids of those images.
    """
    class_indices = pc.index_in(candidates["label"], pa.array(list(min_scores), pa.string())).fill_null(len(min_scores))
    bounds = np.array([*min_scores.values(), np.inf])[class_indices.to_numpy()]
    is_accepted = candidates["accepted"].to_numpy()
    is_borderline = ~is_accepted & (candidates["score"].to_numpy() >= bounds)
    boxes = np.column_stack([candidates[name].to_numpy() for name in BOX_COLUMNS])
    image_ids, starts, counts = np.unique(candidates["image_id"].to_numpy(), return_index=True, return_counts=True)
    uncertain_ids = []
    for image_id, start, count in zip(image_ids.tolist(), starts.tolist(), counts.tolist(), strict=True):
        rows = slice(start, start + count)
        if _has_uncovered_box(boxes[rows][is_borderline[rows]], boxes[rows][is_accepted[rows]]):
            uncertain_ids.append(image_id)
    return uncertain_ids


def _has_uncovered_box(boxes: NDArray[np.float32], accepted_boxes: NDArray[np.float32]) -> bool:
    for start in range(0, len(boxes), _CHUNK_SIZE):
        ious = compute_box_iou(boxes[start : start + _CHUNK_SIZE, None], accepted_boxes)  # [chunk, accepted_count]
        if (ious.max(axis=1, initial=0) < _SAME_LOCATION_IOU).any():
            return True
    return False
