"""Split images into a training and a validation subset, with each group of related images in one of them."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.export.groups import GroupKey, ImageGroups, find_groups

log = logging.getLogger("devit")

TRAIN = "train"
VALIDATION = "val"
SUBSETS = (TRAIN, VALIDATION)
EXCLUDED = "excluded"  # A model-labelled image in the group of a human-checked validation image.

_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
# The size of the validation subset may differ from its target by the larger of these two.
_RELATIVE_TOLERANCE = 0.25
_ABSOLUTE_TOLERANCE = 1.5
_ASSIGNMENTS = (TRAIN, VALIDATION, EXCLUDED)
_UNKNOWN = -1


class TrainValidationSplit:
    """The subset of each image. It is computed on first use, after the export has checked its destination.

    Args:
        tables: Rows from `OutputDirectory.read_shard`, with the columns of `list_group_columns`.
        validation: The target fraction of images in the validation subset, or "human" for the corrected images.
        group_keys: What keeps images together, besides being near-duplicates or frames of one video.
    """

    def __init__(
        self, tables: Iterable[pa.Table], validation: float | Literal["human"], group_keys: Sequence[GroupKey] = ()
    ) -> None:
        self._tables = tables
        self._validation = validation
        self._group_keys = group_keys

    @cached_property
    def unassigned_fraction(self) -> float:
        """The target fraction if the run is a single image, which only its tiles can meet; otherwise 0."""
        is_single_image = np.count_nonzero(self._subset_indices != _UNKNOWN) == 1
        return self._validation if is_single_image and self._validation != "human" else 0

    def contains_images(self, image_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return whether each of `image_ids` has a subset."""
        return self._subset_indices.take(image_ids, mode="clip") != _UNKNOWN

    def get_subset(self, image_id: int) -> str:
        """Return `TRAIN`, `VALIDATION` or `EXCLUDED` for the image `image_id`."""
        return _ASSIGNMENTS[self._subset_indices[image_id]]

    @cached_property
    def _subset_indices(self) -> NDArray[np.int8]:
        """By image id. The last element is `_UNKNOWN`, for all larger ids."""
        groups = find_groups(self._tables, self._group_keys)
        image_ids = groups.image_ids
        subset_indices = np.full(image_ids.max(initial=0) + 2, _UNKNOWN, np.int8)
        if self._validation == "human":
            subset_indices[image_ids] = _assign_human_validation(groups)
            return subset_indices
        _, first_indices, group_indices, sizes = np.unique(
            groups.group_numbers, return_index=True, return_inverse=True, return_counts=True
        )
        is_validation = _choose_validation_groups(image_ids[first_indices], sizes, self._validation)
        subset_indices[image_ids] = is_validation[group_indices]
        return subset_indices


def _assign_human_validation(groups: ImageGroups) -> NDArray[np.int64]:
    """Return each image's index into `_ASSIGNMENTS`. Training on a relative of a validation image would leak it."""
    if not groups.is_human.any():
        raise UserError("--validation human: the run has no corrected image; see `devit review` and `devit correct`")
    is_related = np.isin(groups.group_numbers, groups.group_numbers[groups.is_human])
    if is_related.all():
        raise UserError(
            "--validation human: no image is left for training, since each is corrected or in the group of a corrected "
            "one (near-duplicates, a video, --group-by); give a fraction instead"
        )
    return np.select([groups.is_human, is_related], [_ASSIGNMENTS.index(VALIDATION), _ASSIGNMENTS.index(EXCLUDED)])


def _choose_validation_groups(
    min_ids: NDArray[np.int64], sizes: NDArray[np.int64], fraction: float
) -> NDArray[np.bool_]:
    # Multiples of the golden ratio are spread evenly over [0, 1), so any range of ids gets its fraction, and a group's
    # subset does not depend on images that are added later. Id 2 has position 0, so that even two images are split.
    positions = (min_ids - 2) * _GOLDEN_RATIO_CONJUGATE % 1
    is_validation = positions < fraction
    image_count = int(sizes.sum())
    target_count = fraction * image_count
    tolerance = max(_RELATIVE_TOLERANCE * min(target_count, image_count - target_count), _ABSOLUTE_TOLERANCE)

    def is_balanced() -> bool:
        count = sizes[is_validation].sum()
        return bool(0 < count < image_count and abs(count - target_count) <= tolerance)

    if image_count <= 1:
        return np.zeros(image_count, np.bool_)
    if is_balanced():
        return is_validation
    is_validation = _fill_validation_subset(np.argsort(positions), sizes, target_count)
    if not is_balanced():
        log.warning(
            f"The validation subset has {sizes[is_validation].sum():,} of {image_count:,} images, not {fraction:.0%}: "
            f"a group (near-duplicates, a video, --group-by) stays in one subset, and the largest has {sizes.max():,}"
        )
    return is_validation


def _fill_validation_subset(order: NDArray[np.int64], sizes: NDArray[np.int64], target: float) -> NDArray[np.bool_]:
    """Add each group, in `order`, that brings the subset closer to `target`. Two groups are always split."""
    is_validation = np.zeros(len(sizes), np.bool_)
    image_count = int(sizes.sum())
    count = 0
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if count + size / 2 <= target and count + size < image_count:
            is_validation[index] = True
            count += size
    if not count and len(sizes) > 1:
        is_validation[order[sizes[order].argmin()]] = True
    return is_validation
