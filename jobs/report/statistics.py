"""Collect the counts, score histograms and example detections of a run in one pass over its shards."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.output.tables import BOX_COLUMNS, HUMAN_SOURCE, SOURCE_COLUMN, flatten_candidates
from jobs.report.thumbnails import Row
from jobs.review.selection import ImageSelector

STATISTICS_COLUMNS = ["image_id", "uri", "path", "status", "error", "width", "height", "candidates"]
_HISTOGRAM_BIN_COUNT = 40
_GALLERY_SIZE = 8
_GRID_SIZE = 8  # Whole images of one kind.
_MAX_ERROR_ROWS = 200
_KNUTH_MULTIPLIER = 2654435761


class RunStatistics:
    """Statistics of a run, whose size does not depend on the number of images in its shards.

    Args:
        thresholds: The minimum score of each class. Its order defines the class indices.

    Attributes:
        labeled_count: The number of images with the status `ok`.
        corrected_count: The number of those with a correction.
        nonempty_count: The number of images with an accepted detection or a human box.
        empty_count: The number of labeled images with neither a detection nor a correction.
        error_count: The number of images that failed.
        histograms: The model's candidates by score, shape [class_count, 2 (rejected, accepted), bin_count].
        class_image_counts: The number of images with an accepted detection of each class, shape [class_count].
        error_rows: The `path` and `error` of the first failed images.
    """

    def __init__(self, thresholds: Mapping[str, float]) -> None:
        self.thresholds = thresholds
        self.labeled_count = 0
        self.corrected_count = 0
        self.nonempty_count = 0
        self.empty_count = 0
        self.error_count = 0
        self.histograms = np.zeros((len(thresholds), 2, _HISTOGRAM_BIN_COUNT), np.int64)
        self.class_image_counts = np.zeros(len(thresholds), np.int64)
        self.error_rows: list[Row] = []
        self._accepted_counts = np.zeros(len(thresholds), np.int64)
        self._gallery_candidates: pa.Table | None = None
        self._sample_ids: list[int] = []
        self._empty_images: list[tuple[float, int]] = []  # The negated best score, and the image id.
        self._selector = ImageSelector(thresholds, _GRID_SIZE, "uncertain")
        self._id_ranges: dict[int, tuple[int, int]] = {}  # By shard index.

    def add_shard(self, shard: pa.Table) -> None:
        """Update the statistics with `shard`, a table from `OutputDirectory.read_shard` with `STATISTICS_COLUMNS`."""
        failed_rows = shard.filter(pc.not_equal(shard["status"], "ok"))
        self.error_count += len(failed_rows)
        remaining_count = _MAX_ERROR_ROWS - len(self.error_rows)
        self.error_rows += failed_rows.select(["path", "error"]).slice(0, remaining_count).to_pylist()
        images = shard.filter(pc.equal(shard["status"], "ok"))
        if not len(images):
            return
        image_ids = images["image_id"].to_numpy()
        is_corrected = pc.equal(images[SOURCE_COLUMN], HUMAN_SOURCE).to_numpy()
        self.labeled_count += len(images)
        self.corrected_count += int(is_corrected.sum())
        self._id_ranges[images["shard"][0].as_py()] = (int(image_ids.min()), int(image_ids.max()))
        self._selector.add_shard(images)

        candidates = flatten_candidates(images)
        class_indices = pc.index_in(candidates["label"], pa.array(list(self.thresholds), pa.string())).to_numpy()
        row_indices = pc.list_parent_indices(images["candidates"].combine_chunks()).to_numpy()
        scores = candidates["score"].to_numpy().astype(np.float64)
        is_accepted = candidates["accepted"].to_numpy()
        class_count = len(self.thresholds)
        self._accepted_counts += np.bincount(class_indices[is_accepted], minlength=class_count)
        image_class_keys = np.unique(row_indices[is_accepted] * class_count + class_indices[is_accepted])
        self.class_image_counts += np.bincount(image_class_keys % class_count, minlength=class_count)

        is_nonempty = np.bincount(row_indices[is_accepted], minlength=len(images)) > 0
        self.nonempty_count += int(is_nonempty.sum())
        # The lowest hashes are a deterministic sample from all shards.
        sample_ids = [*self._sample_ids, *image_ids[is_nonempty].tolist()]
        self._sample_ids = sorted(sample_ids, key=_hash_image_id)[:_GRID_SIZE]

        is_empty = ~is_nonempty & ~is_corrected
        self.empty_count += int(is_empty.sum())
        best_scores = np.zeros(len(images))
        np.maximum.at(best_scores, row_indices, scores)
        empty_images = zip((-best_scores[is_empty]).tolist(), image_ids[is_empty].tolist(), strict=True)
        self._empty_images = sorted([*self._empty_images, *empty_images])[:_GRID_SIZE]

        # A candidate that another class suppresses is irrelevant to its own threshold.
        is_below_threshold = scores < np.array(list(self.thresholds.values()))[class_indices]
        is_shown = (is_accepted | is_below_threshold) & ~is_corrected[row_indices]
        bin_indices = (scores * _HISTOGRAM_BIN_COUNT).astype(int).clip(0, _HISTOGRAM_BIN_COUNT - 1)
        np.add.at(self.histograms, (class_indices, is_accepted.astype(int), bin_indices), is_shown.astype(np.int64))
        candidates = candidates.select(["image_id", "label", "score", *BOX_COLUMNS, "accepted"])
        self._update_galleries(candidates.append_column("class_index", pa.array(class_indices)).filter(is_shown))

    def count_accepted(self) -> dict[str, int]:
        """Return the number of accepted detections and human boxes of each class."""
        return dict(zip(self.thresholds, self._accepted_counts.tolist(), strict=True))

    def select_grid_images(self) -> dict[str, list[int]]:
        """Return the ids of the images to show whole: `uncertain` ones, `empty` ones, and random `samples`."""
        return {
            "uncertain": self._selector.select_images(),
            "empty": [image_id for _, image_id in self._empty_images],
            "samples": self._sample_ids,
        }

    def find_shards(self, image_ids: Collection[int]) -> list[int]:
        """List the indices of the shards that may hold any of `image_ids`."""
        sorted_ids = np.array(sorted(image_ids), np.int64)
        return [
            shard_index
            for shard_index, (first_id, last_id) in self._id_ranges.items()
            if sorted_ids.searchsorted(first_id, "left") < sorted_ids.searchsorted(last_id, "right")
        ]

    def get_galleries(self, class_name: str) -> dict[str, list[Row]]:
        """Return the example candidates of `class_name`, by descending score.

        Returns:
            `confident` and `borderline`: the highest and the lowest accepted scores, with no row in both.
            `rejected`: the highest scores below the threshold.
        """
        candidates = self._gallery_candidates
        rows = [] if candidates is None else candidates.filter(pc.equal(candidates["label"], class_name)).to_pylist()
        rows.sort(key=lambda row: (not row["accepted"], -row["score"]))
        accepted_count = sum(row["accepted"] for row in rows)
        confident_count = (accepted_count + 1) // 2
        return {
            "confident": rows[:confident_count],
            "borderline": rows[confident_count:accepted_count],
            "rejected": rows[accepted_count:],
        }

    def _update_galleries(self, candidates: pa.Table) -> None:
        """Keep the highest rejected scores of each class, and its highest and lowest accepted scores."""
        if self._gallery_candidates is not None:
            candidates = pa.concat_tables([self._gallery_candidates, candidates])
        accepted_mask = candidates["accepted"].to_numpy()
        group_keys = 2 * candidates["class_index"].to_numpy() + accepted_mask
        order = np.lexsort((-candidates["score"].to_numpy(), group_keys))
        sorted_keys = group_keys[order]
        positions = np.arange(len(order))
        is_highest = positions < sorted_keys.searchsorted(sorted_keys, "left") + _GALLERY_SIZE
        is_lowest = positions >= sorted_keys.searchsorted(sorted_keys, "right") - _GALLERY_SIZE
        self._gallery_candidates = candidates.take(order[is_highest | (accepted_mask[order] & is_lowest)])


def _hash_image_id(image_id: int) -> int:
    """Knuth's multiplicative hash, which spreads consecutive ids over 32 bits."""
    return image_id * _KNUTH_MULTIPLIER % 2**32
