"""Select the images to review by priority, in one pass that keeps only a shortlist for each class."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jobs.evaluate.random_sample import DRAW_COLUMNS, find_reviewable_rows
from jobs.output.tables import MODEL_SOURCE, SOURCE_COLUMN
from jobs.review.priorities import CandidateArray, RankingStrategy, compute_priorities, find_duplicates

SELECTION_COLUMNS = [*DRAW_COLUMNS, "candidates"]
_BATCH_SIZE = 512


class _ShortlistEntry(NamedTuple):
    priority: float
    image_id: int
    layout: CandidateArray


class _Shortlist:
    """The `capacity` images of a class with the highest priority, in descending order.

    It keeps only the first of several near-duplicates, so that the frames of a video cannot fill it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.entries: list[_ShortlistEntry] = []

    @property
    def min_priority(self) -> float:
        """The priority that a new entry must exceed."""
        return self.entries[-1].priority if len(self.entries) == self._capacity else -1

    def add_images(
        self, priorities: NDArray[np.float64], image_ids: NDArray[np.int64], layouts: CandidateArray
    ) -> None:
        """Insert the images that qualify. All arguments have one item per image."""
        pending_indices = np.argsort(-priorities, kind="stable")
        while len(pending_indices) and priorities[pending_indices[0]] > self.min_priority:
            pending_indices = pending_indices[priorities[pending_indices] > self.min_priority]
            index = pending_indices[0]
            self._insert(_ShortlistEntry(float(priorities[index]), int(image_ids[index]), layouts[index].copy()))
            pending_indices = pending_indices[1:]
            pending_indices = pending_indices[~find_duplicates(layouts[index], layouts[pending_indices])]

    def _insert(self, new_entry: _ShortlistEntry) -> None:
        layouts = np.array([entry.layout for entry in self.entries]).reshape(-1, *new_entry.layout.shape)
        is_duplicate = find_duplicates(new_entry.layout, layouts)
        if any(entry.priority >= new_entry.priority for entry in compress(self.entries, is_duplicate)):
            return
        entries = [*compress(self.entries, ~is_duplicate), new_entry]
        self.entries = sorted(entries, key=lambda entry: -entry.priority)[: self._capacity]


class ImageSelector:
    """Selects uncorrected images of high priority, balanced over the classes and without near-duplicates.

    Args:
        thresholds: The minimum score of each class.
        count: The maximum number of images.
        strategy: What gives an image a high priority.
    """

    def __init__(self, thresholds: Mapping[str, float], count: int, strategy: RankingStrategy) -> None:
        self._thresholds = thresholds
        self._count = count
        self._strategy = strategy
        self._shortlists: dict[int, _Shortlist] = defaultdict(lambda: _Shortlist(count))

    def add_shard(self, shard: pa.Table) -> None:
        """Consider the images of `shard`, a table from `OutputDirectory.read_shard` with the `SELECTION_COLUMNS`."""
        for start in range(0, len(shard), _BATCH_SIZE):
            images = shard.slice(start, _BATCH_SIZE)
            images = images.filter(
                find_reviewable_rows(images) & pc.equal(images[SOURCE_COLUMN], MODEL_SOURCE).to_numpy()
            )
            image_ids = images["image_id"].to_numpy()
            batch = compute_priorities(images, self._thresholds, self._strategy)
            for class_index in np.unique(batch.class_indices).tolist():
                shortlist = self._shortlists[class_index]
                pair_mask = (batch.class_indices == class_index) & (batch.priorities > shortlist.min_priority)
                image_indices = batch.image_indices[pair_mask]
                shortlist.add_images(
                    batch.priorities[pair_mask], image_ids[image_indices], batch.layouts[image_indices]
                )

    def select_images(self) -> list[int]:
        """Return the ids of the selected images, in the order of their selection."""
        shortlists = sorted(self._shortlists.items())
        return _merge_queues({index: list(item.entries) for index, item in shortlists if item.entries}, self._count)


def _merge_queues(queues: dict[int, list[_ShortlistEntry]], count: int) -> list[int]:
    """Pop up to `count` images from the non-empty `queues`. A class's priority is divided by 1 + its images."""
    selected_layouts: dict[int, CandidateArray] = {}  # By image id.
    class_counts: Counter[int] = Counter()
    while queues and len(selected_layouts) < count:
        class_index = max(queues, key=lambda index: queues[index][0].priority / (1 + class_counts[index]))
        entry = queues[class_index].pop(0)
        if not queues[class_index]:
            del queues[class_index]
        if entry.image_id not in selected_layouts:
            if selected_layouts and find_duplicates(entry.layout, np.array(list(selected_layouts.values()))).any():
                continue
            selected_layouts[entry.image_id] = entry.layout
        class_counts[class_index] += 1
    return list(selected_layouts)
