"""Compute the review priority of each class in each image, and compare images by their candidates.

Candidates are stored as arrays whose last dimension is (x0, y0, x1, y1, class index, score), with coordinates
normalized to [0, 1]. Padding is all zero. The *layout* of an image is a fixed number of its candidates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prototypes.structures.acceptance import SAME_OBJECT_IOU
from prototypes.structures.boxes import compute_box_iou

CandidateArray = NDArray[np.float32]
RankingStrategy = Literal["uncertain", "confident"]

_BOX = slice(0, 4)
_CLASS_INDEX = 4
_SCORE = 5
_FIELD_COUNT = 6

# The width of the Gaussian around a threshold, relative to the distance from the threshold to 0 or to 1.
_THRESHOLD_BANDWIDTH = 0.25
_MIN_SCORE_RANGE = 0.01
_COMPETING_CANDIDATE_COUNT = 32  # The highest-scoring candidates of an image, which are tested for class confusion.
_CONFUSION_EXPONENT = 4  # A competing class with half the score gives a confusion of 1/16.
_MIN_SCORE = 1e-6
_REJECTED_CONFIDENCE_WEIGHT = 0.1  # Ranks an image without an accepted detection of the class after the others.
_LAYOUT_SIZE = 32
_QUERY_SIZE = 8  # The leading candidates of a layout, which a near-duplicate must contain too.
_SAME_LOCATION_IOU = 0.5


@dataclass(frozen=True)
class _DuplicateCriterion:
    """A sufficient condition for two layouts to be near-duplicates."""

    min_iou: float  # Of two matching candidates.
    max_score_difference: float
    min_score_fraction: float  # The matched candidates' fraction of the sum of the query's scores.
    min_location_count: int  # The number of distinct locations among the matched candidates.


_DUPLICATE_CRITERIA = (
    # A shift of two pixels changes scores and boxes considerably, so loose matches suffice at several locations.
    _DuplicateCriterion(min_iou=0.7, max_score_difference=0.2, min_score_fraction=0.5, min_location_count=3),
    # Many unrelated images have one object in the center, so a single location must match closely.
    _DuplicateCriterion(min_iou=0.85, max_score_difference=0.05, min_score_fraction=0.8, min_location_count=1),
)


@dataclass(frozen=True)
class BatchPriorities:
    """The priority of each (image, class) pair that has candidates.

    Attributes:
        image_indices: The row of the image in the batch, shape [pair_count].
        class_indices: The index of the class in the thresholds, shape [pair_count].
        priorities: Values in [0, 1], shape [pair_count].
        layouts: Each image's candidates by descending score plus uncertainty, shape [image_count, _LAYOUT_SIZE, 6].
    """

    image_indices: NDArray[np.int64]
    class_indices: NDArray[np.int64]
    priorities: NDArray[np.float64]
    layouts: CandidateArray


def compute_priorities(images: pa.Table, thresholds: Mapping[str, float], strategy: RankingStrategy) -> BatchPriorities:
    """Compute the priorities of a batch of images.

    A candidate is uncertain if its score is near its threshold, or near that of another class on the same object. It is
    confident if its score is high, and no other class competes for its object.

    Args:
        images: Rows from `OutputDirectory.read_shard`, with the columns `width`, `height` and `candidates`.
        thresholds: The minimum score of each class.
        strategy: Which candidates give an image a high priority.

    Returns:
        The priorities, by image and class.
    """
    candidate_lists = images["candidates"].combine_chunks()
    flat_candidates = candidate_lists.flatten()
    image_indices = pc.list_parent_indices(candidate_lists).to_numpy()  # [candidate_count]
    class_indices = pc.index_in(flat_candidates.field("label"), pa.array(list(thresholds), pa.string())).to_numpy()
    scores = flat_candidates.field("score").to_numpy()
    boxes = flat_candidates.field("box").flatten().to_numpy().reshape(-1, 4)
    image_sizes = np.stack([images[name].fill_null(1).to_numpy() for name in ("width", "height") * 2], 1)
    candidates = np.column_stack([boxes / image_sizes[image_indices], class_indices, scores]).astype(np.float32)

    candidate_thresholds = np.array(list(thresholds.values()))[class_indices]
    score_ranges = np.where(scores < candidate_thresholds, candidate_thresholds, 1 - candidate_thresholds)
    margins = (scores - candidate_thresholds) / score_ranges.clip(_MIN_SCORE_RANGE)
    uncertainties = np.exp(-((margins / _THRESHOLD_BANDWIDTH) ** 2))

    accepted_mask = flat_candidates.field("accepted").to_numpy(zero_copy_only=False)
    top_candidates, top_indices, top_ranks = _select_top_candidates(
        candidates, image_indices, scores, len(images), _COMPETING_CANDIDATE_COUNT
    )
    confusions = np.zeros(len(scores))
    confusions[top_indices] = _compute_class_confusion(top_candidates)[image_indices[top_indices], top_ranks]
    uncertainties = np.maximum(uncertainties, confusions * accepted_mask)

    class_count = len(thresholds)
    pair_keys, pair_indices = np.unique(image_indices * class_count + class_indices, return_inverse=True)
    if strategy == "confident":
        confidences = scores * (1 - confusions) * np.where(accepted_mask, 1, _REJECTED_CONFIDENCE_WEIGHT)
        priorities = np.zeros(len(pair_keys))
        np.maximum.at(priorities, pair_indices, confidences)
    else:
        # A noisy OR, 1 - prod(1 - u / 2), which saturates, so that crowded images do not fill the review.
        priorities = -np.expm1(np.bincount(pair_indices, np.log1p(-uncertainties / 2), len(pair_keys)))
    layouts, _, _ = _select_top_candidates(candidates, image_indices, scores + uncertainties, len(images), _LAYOUT_SIZE)
    return BatchPriorities(pair_keys // class_count, pair_keys % class_count, priorities, layouts)


def find_duplicates(layout: CandidateArray, other_layouts: CandidateArray) -> NDArray[np.bool_]:
    """Find the near-duplicates of an image: those that contain its leading candidates.

    Args:
        layout: The layout of the image, shape [_LAYOUT_SIZE, 6].
        other_layouts: The layouts of other images, shape [image_count, _LAYOUT_SIZE, 6].

    Returns:
        Whether each other image is a near-duplicate, shape [image_count].
    """
    queries = layout[:_QUERY_SIZE]
    is_same_class = queries[:, None, _CLASS_INDEX] == other_layouts[:, None, :, _CLASS_INDEX]
    image_indices, query_indices, other_indices = np.nonzero(is_same_class)  # [pair_count] each
    pair_queries = queries[query_indices]
    pair_others = other_layouts[image_indices, other_indices]
    ious = compute_box_iou(pair_queries[:, _BOX], pair_others[:, _BOX])
    score_differences = abs(pair_queries[:, _SCORE] - pair_others[:, _SCORE])

    is_same_location = compute_box_iou(queries[:, None, _BOX], queries[:, _BOX]) > _SAME_LOCATION_IOU
    is_new_location = ~np.tril(is_same_location, -1).any(1)  # No earlier query overlaps it.
    query_scores = queries[:, _SCORE]

    is_duplicate = np.zeros(len(other_layouts), bool)
    for criterion in _DUPLICATE_CRITERIA:
        is_match = (ious > criterion.min_iou) & (score_differences < criterion.max_score_difference)
        matched_mask = np.zeros((len(other_layouts), len(queries)), bool)
        matched_mask[image_indices[is_match], query_indices[is_match]] = True
        has_enough_score = matched_mask @ query_scores >= criterion.min_score_fraction * query_scores.sum()
        has_enough_locations = (matched_mask & is_new_location).sum(1) >= criterion.min_location_count
        is_duplicate |= has_enough_score & has_enough_locations
    return is_duplicate


def _select_top_candidates(
    candidates: CandidateArray,
    image_indices: NDArray[np.int64],
    sort_keys: NDArray[np.floating],
    image_count: int,
    max_count: int,
) -> tuple[CandidateArray, NDArray[np.int64], NDArray[np.int64]]:
    """Select the `max_count` candidates of each image with the highest `sort_keys`. `image_indices` is sorted.

    Returns:
        The padded selection, shape [image_count, max_count, 6]. Then, for each selected candidate, its index in
        `candidates` and its rank in its image.
    """
    order = np.lexsort((-sort_keys, image_indices))
    ranks = np.arange(len(image_indices)) - np.searchsorted(image_indices, image_indices)
    is_selected = ranks < max_count
    top_indices = order[is_selected]
    top_ranks = ranks[is_selected]
    top_candidates = np.zeros((image_count, max_count, _FIELD_COUNT), np.float32)
    top_candidates[image_indices[top_indices], top_ranks] = candidates[top_indices]
    return top_candidates, top_indices, top_ranks


def _compute_class_confusion(candidates: CandidateArray) -> NDArray[np.floating]:
    """Map [image_count, count, 6] to [image_count, count]: 1 where another class has an equal score on the object."""
    first = candidates[:, :, None]
    second = candidates[:, None]
    is_same_object = compute_box_iou(first[..., _BOX], second[..., _BOX]) >= SAME_OBJECT_IOU
    is_competing = (first[..., _CLASS_INDEX] != second[..., _CLASS_INDEX]) & is_same_object
    lower_scores = np.minimum(first[..., _SCORE], second[..., _SCORE])
    higher_scores = np.maximum(first[..., _SCORE], second[..., _SCORE])
    return (is_competing * lower_scores / higher_scores.clip(_MIN_SCORE)).max(-1) ** _CONFUSION_EXPONENT
