"""Classify each detection of two runs as kept, gained, lost or renamed, and count them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jobs.compare.matching import DetectionArrays, match_runs
from jobs.output.tables import BOX_COLUMNS
from jobs.report.thumbnails import MAX_DRAWN_BOXES, Row
from prototypes.evaluation.matching import UNMATCHED


@dataclass(frozen=True)
class _Side:
    """The detections of one run, each with the class index of its match in the other run, or `UNMATCHED`."""

    detections: DetectionArrays
    partner_classes: NDArray[np.int32]

    @classmethod
    def from_matches(cls, detections: DetectionArrays, other: DetectionArrays, matches: NDArray[np.int64]) -> _Side:
        return cls(detections, np.append(other.class_indices, np.int32(UNMATCHED))[matches])

    @property
    def is_kept(self) -> NDArray[np.bool_]:
        return self.partner_classes == self.detections.class_indices

    @property
    def is_unmatched(self) -> NDArray[np.bool_]:
        return self.partner_classes == UNMATCHED

    @property
    def is_renamed(self) -> NDArray[np.bool_]:
        return ~self.is_kept & ~self.is_unmatched


class Changes:
    """The differences between the detections of two runs.

    Args:
        first: The detections of the first run.
        second: Those of the second, with the same image and class indices.
        class_names: The name of each class index.
        image_count: The number of image indices.

    Attributes:
        image_counts: The `gained`, `lost` and `renamed` detections of each image, each of shape [image_count].
    """

    def __init__(
        self, first: DetectionArrays, second: DetectionArrays, class_names: Sequence[str], image_count: int
    ) -> None:
        first_matches, second_matches = match_runs(first, second)
        self._first = _Side.from_matches(first, second, first_matches)
        self._second = _Side.from_matches(second, first, second_matches)
        self._class_names = class_names
        self.image_counts = {
            "gained": np.bincount(second.image_indices[self._second.is_unmatched], minlength=image_count),
            "lost": np.bincount(first.image_indices[self._first.is_unmatched], minlength=image_count),
            "renamed": np.bincount(first.image_indices[self._first.is_renamed], minlength=image_count),
        }

    def rank_changed_images(self) -> NDArray[np.int64]:
        """Return the indices of the images with any change, by descending number of changes."""
        totals = np.sum(list(self.image_counts.values()), axis=0)
        return np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]

    def summarize_classes(self) -> dict[str, Any]:
        """Return the keys `overall`, `per_class` and `renames` of the result of `compare`."""
        first_classes = self._first.detections.class_indices
        second_classes = self._second.detections.class_indices
        groups = {
            "first": first_classes,
            "second": second_classes,
            "kept": first_classes[self._first.is_kept],
            "gained": second_classes[self._second.is_unmatched],
            "lost": first_classes[self._first.is_unmatched],
            "renamed_out": first_classes[self._first.is_renamed],
            "renamed_in": second_classes[self._second.is_renamed],
        }
        names = self._class_names
        counts = {key: np.bincount(indices, minlength=len(names)).tolist() for key, indices in groups.items()}
        rename_keys = (
            groups["renamed_out"].astype(np.int64) * len(names) + self._first.partner_classes[self._first.is_renamed]
        )
        keys, rename_counts = np.unique(rename_keys, return_counts=True)
        renames = [
            {"from": names[key // len(names)], "to": names[key % len(names)], "detections": count}
            for key, count in zip(keys.tolist(), rename_counts.tolist(), strict=True)
        ]
        return {
            "overall": {key: len(indices) for key, indices in groups.items()},
            "per_class": {name: {key: counts[key][index] for key in groups} for index, name in enumerate(names)},
            "renames": sorted(renames, key=lambda rename: -rename["detections"]),
        }

    def list_boxes(self, image_index: int) -> tuple[list[Row], list[Row]]:
        """List the boxes of the image `image_index` in each run, changed ones first, each with its `change`."""
        return self._list_side(self._first, image_index, "lost"), self._list_side(self._second, image_index, "gained")

    def _list_side(self, side: _Side, image_index: int, unmatched_change: str) -> list[Row]:
        detections = side.detections
        indices = np.flatnonzero(detections.image_indices == image_index)
        is_kept = side.partner_classes[indices] == detections.class_indices[indices]
        boxes = []
        for index in indices[np.argsort(is_kept, kind="stable")][:MAX_DRAWN_BOXES]:
            class_index = int(detections.class_indices[index])
            change = {class_index: "kept", UNMATCHED: unmatched_change}.get(int(side.partner_classes[index]), "renamed")
            corners = dict(zip(BOX_COLUMNS, detections.boxes[index].tolist(), strict=True))
            label = self._class_names[class_index]
            boxes.append({"label": label, "score": float(detections.scores[index]), "change": change, **corners})
        return boxes
