"""Load the labels of two runs into arrays, and pair their images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jobs.compare.matching import DetectionArrays
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import get_class_key
from prototypes.evaluation.matching import UNMATCHED
from prototypes.progress import ProgressCallback, track_progress

_IMAGE_SCHEMA = pa.schema(
    {"image_id": pa.int64(), "shard": pa.int32(), "path": pa.large_string(), "sha256": pa.large_string()}
)
_COLUMNS = ["image_id", "path", "sha256", "status", "candidates"]


@dataclass(frozen=True)
class RunLabels:
    """The labeled images of a run, and its accepted detections and human boxes."""

    images: pa.Table  # Of `_IMAGE_SCHEMA`.
    detections: DetectionArrays  # The image indices are rows of `images`.

    def select_images(self, rows: NDArray[np.int64]) -> RunLabels:
        """Keep the images at the distinct indices `rows`, in that order."""
        new_indices = np.full(len(self.images), UNMATCHED)
        new_indices[rows] = np.arange(len(rows))
        detections = replace(self.detections, image_indices=new_indices[self.detections.image_indices])
        return RunLabels(self.images.take(rows), detections.select(detections.image_indices != UNMATCHED))


def load_labels(
    output: OutputDirectory, class_indices: Mapping[str, int], stage: str, progress: ProgressCallback
) -> RunLabels:
    """Read the labels of a run, at 32 bytes per detection.

    Args:
        output: The run.
        class_indices: The index to give each class, by `get_class_key`.
        stage: The name under which progress is reported.
        progress: Receives progress updates.

    Returns:
        The images with the status `ok`, and their detections.
    """
    class_names = pa.array(list(output.run.thresholds), pa.string())
    shared_indices = np.array([class_indices[get_class_key(name)] for name in output.run.thresholds], np.int32)
    image_tables = [_IMAGE_SCHEMA.empty_table()]
    parts = [(np.zeros(0, np.int64), shared_indices[:0], np.zeros((0, 4), np.float32), np.zeros(0, np.float32))]
    image_count = 0
    for shard in track_progress(output.read_shards(_COLUMNS), len(output.list_file_indices("images")), stage, progress):
        images = shard.filter(pc.equal(shard["status"], "ok"))
        lists = images["candidates"].combine_chunks()
        is_accepted = lists.flatten().field("accepted")
        accepted = lists.flatten().filter(is_accepted)
        parts.append(
            (
                image_count + pc.list_parent_indices(lists).filter(is_accepted).to_numpy(),
                shared_indices[pc.index_in(accepted.field("label"), class_names).to_numpy()],
                accepted.field("box").flatten().to_numpy().reshape(-1, 4),
                accepted.field("score").to_numpy(),
            )
        )
        image_tables.append(images.select(_IMAGE_SCHEMA.names).cast(_IMAGE_SCHEMA))
        image_count += len(images)
    return RunLabels(pa.concat_tables(image_tables), DetectionArrays(*map(np.concatenate, zip(*parts, strict=True))))


def pair_images(first: pa.Table, second: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Pair the images of two runs that have the same path and content, and then the rest by content alone.

    Args:
        first: `RunLabels.images` of one run.
        second: That of the other.

    Returns:
        The rows of the pairs in `first`, ascending, and in `second`. No row is in two pairs.
    """
    partners = pc.index_in(first["path"], second["path"].combine_chunks())
    has_same_content = pc.equal(first["sha256"], second["sha256"].take(partners)).fill_null(True)
    second_rows = np.where(has_same_content.to_numpy(), partners.fill_null(UNMATCHED).to_numpy(), UNMATCHED)

    # The collection may have been renamed, or labeled from another directory. Equal files are paired in order.
    first_remaining = np.flatnonzero((second_rows == UNMATCHED) & pc.is_valid(first["sha256"]).to_numpy())
    second_remaining = np.setdiff1d(np.arange(len(second)), second_rows)
    first_keys = _number_occurrences(first["sha256"].take(first_remaining))
    content_partners = pc.index_in(first_keys, _number_occurrences(second["sha256"].take(second_remaining)))
    has_partner = pc.is_valid(content_partners).to_numpy(zero_copy_only=False)
    second_rows[first_remaining[has_partner]] = second_remaining[content_partners.drop_null().to_numpy()]
    first_rows = np.flatnonzero(second_rows != UNMATCHED)
    return first_rows, second_rows[first_rows].astype(np.int64)


def _number_occurrences(hashes: pa.ChunkedArray) -> pa.Array:
    """Make `hashes` distinct, by appending to each the number of equal ones before it."""
    occurrences = pc.subtract(pc.rank(hashes, tiebreaker="first"), pc.rank(hashes, tiebreaker="min"))
    separator = pa.scalar("-", pa.large_string())
    return pc.binary_join_element_wise(hashes, occurrences.cast(pa.large_string()), separator).combine_chunks()
