"""Match the detections of two runs one to one, in all images at once."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from prototypes.evaluation.matching import UNMATCHED
from prototypes.structures.boxes import compute_box_iou

MIN_IOU = 0.5  # The sweep in `_find_overlapping_pairs` is exact for 0.5 and above.
_MAX_BATCH_PAIRS = 2**20


@dataclass(frozen=True)
class DetectionArrays:
    """The detections of many images. The first dimension of each array is the detection."""

    image_indices: NDArray[np.int64]
    class_indices: NDArray[np.int32]
    boxes: NDArray[np.float32]  # [detection_count, 4]: x0, y0, x1, y1
    scores: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, mask: NDArray[np.bool_]) -> DetectionArrays:
        """Return the detections where `mask` is true."""
        return DetectionArrays(self.image_indices[mask], self.class_indices[mask], self.boxes[mask], self.scores[mask])


def match_runs(first: DetectionArrays, second: DetectionArrays) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Match boxes of the same image greedily by IoU. Pairs of the same class take precedence over all others.

    Args:
        first: The detections of one run.
        second: Those of the other, with the same image and class indices.

    Returns:
        For each detection of `first`, the index of its match in `second`, or `UNMATCHED`. Then the reverse.
    """
    first_indices, second_indices, ious = _find_overlapping_pairs(first, second)
    is_renamed = first.class_indices[first_indices] != second.class_indices[second_indices]
    order = np.lexsort((-ious, is_renamed))
    first_indices = first_indices[order]
    second_indices = second_indices[order]

    first_matches = np.full(len(first), UNMATCHED)
    second_matches = np.full(len(second), UNMATCHED)
    # A greedy pass would accept every pair that is the best of both of its boxes, so these are accepted together.
    while len(first_indices):
        is_best = _mark_first_occurrences(first_indices) & _mark_first_occurrences(second_indices)
        first_matches[first_indices[is_best]] = second_indices[is_best]
        second_matches[second_indices[is_best]] = first_indices[is_best]
        is_pending = (first_matches[first_indices] == UNMATCHED) & (second_matches[second_indices] == UNMATCHED)
        first_indices = first_indices[is_pending]
        second_indices = second_indices[is_pending]
    return first_matches, second_matches


def _find_overlapping_pairs(
    first: DetectionArrays, second: DetectionArrays
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.floating]]:
    """Return the two indices and the IoU of each pair with at least `MIN_IOU`, each of shape [pair_count].

    Such a box contains the center of the other. With `second` sorted by image and then by the x of its centers, the
    candidates for a box of `first` are therefore one contiguous range.
    """
    centers = (second.boxes[:, :2].astype(np.float64) + second.boxes[:, 2:]) / 2
    keys = second.image_indices + 1j * centers[:, 0]  # Complex numbers sort lexicographically.
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    center_ys = centers[order, 1]
    starts = keys.searchsorted(first.image_indices + 1j * first.boxes[:, 0], "left")
    lengths = (keys.searchsorted(first.image_indices + 1j * first.boxes[:, 2], "right") - starts).clip(min=0)

    batch_starts = np.flatnonzero(np.diff(lengths.cumsum() // _MAX_BATCH_PAIRS)) + 1
    batches = []
    for start, end in pairwise([0, *batch_starts.tolist(), len(first)]):
        batch_lengths = lengths[start:end]
        rows = np.repeat(np.arange(start, end), batch_lengths)
        range_offsets = starts[start:end] - (batch_lengths.cumsum() - batch_lengths)
        positions = np.arange(len(rows)) + np.repeat(range_offsets, batch_lengths)
        pair_ys = center_ys[positions]
        contains_center = (first.boxes[rows, 1] <= pair_ys) & (pair_ys <= first.boxes[rows, 3])
        rows = rows[contains_center]
        columns = order[positions[contains_center]]
        first_boxes = first.boxes[rows]
        second_boxes = second.boxes[columns]
        # A box that was clipped to no area has an IoU of 0 even with itself.
        ious = np.where((first_boxes == second_boxes).all(1), 1, compute_box_iou(first_boxes, second_boxes))
        is_match = ious >= MIN_IOU
        batches.append((rows[is_match], columns[is_match], ious[is_match]))
    first_indices, second_indices, pair_ious = map(np.concatenate, zip(*batches, strict=True))
    return first_indices, second_indices, pair_ious


def _mark_first_occurrences(values: NDArray[np.int64]) -> NDArray[np.bool_]:
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask
