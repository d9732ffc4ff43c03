"""`corrections/`: one Parquet file per shard, to which rows are only ever appended.

A row is one revision of an image's human boxes. The last revision for the image's current content is in effect.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.output.tables import BOX_TYPE, RLE_TYPE, cast_to_schema
from prototypes.migrations import CORRECTIONS_VERSION, check_corrections_version
from prototypes.storage import StoragePath

_VERSION_KEY = b"devit.format_version"

HUMAN_BOX_TYPE = pa.struct(
    {"label": pa.string(), "remap_index": pa.int32(), "box": BOX_TYPE, "mask": RLE_TYPE, "crowd": pa.bool_()}
)
CORRECTIONS_SCHEMA = pa.schema(
    {
        "image_id": pa.int64(),
        "revision": pa.int32(),  # Counts the image's rows from 1.
        "path": pa.string(),
        "sha256": pa.string(),  # Of the content that was corrected.
        "width": pa.int32(),
        "height": pa.int32(),
        "corrected_at": pa.timestamp("us", "UTC"),
        "import_key": pa.string(),  # Identifies the annotations that `devit correct` read. Null for other writers.
        "complete": pa.bool_(),
        "boxes": pa.list_(HUMAN_BOX_TYPE),  # Null: the image is reverted to the model's detections.
        "rejected_boxes": pa.list_(BOX_TYPE),
    },
    metadata={_VERSION_KEY: str(CORRECTIONS_VERSION)},
)
NO_CORRECTION = -1


def parse_corrections(content: bytes | None, file: StoragePath) -> pa.Table:
    """Parse a file of `corrections/`.

    Args:
        content: The file's bytes, or None if it does not exist.
        file: The file, for error messages.

    Returns:
        A table of `CORRECTIONS_SCHEMA`, oldest row first.

    Raises:
        UserError: The file is damaged, or has a newer format version.
    """
    if content is None:
        return CORRECTIONS_SCHEMA.empty_table()
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        version = int((table.schema.metadata or {})[_VERSION_KEY])
    except (pa.ArrowInvalid, OSError, KeyError) as error:
        raise UserError(f"{file}: damaged; restore it, since corrections cannot be rebuilt") from error
    check_corrections_version(version, str(file))
    return cast_to_schema(table, CORRECTIONS_SCHEMA)


def find_effective_rows(images: pa.Table, corrections: pa.Table) -> NDArray[np.int64]:
    """Find the correction that is in effect for each image.

    Args:
        images: Rows of `images/`, with `image_id` and `sha256`.
        corrections: The shard's corrections.

    Returns:
        Indices into `corrections`, or `NO_CORRECTION`; shape [len(images)].
    """
    if not len(corrections):
        return np.full(len(images), NO_CORRECTION)
    has_boxes = pc.is_valid(corrections["boxes"]).to_pylist()
    last_indices = {
        key: index if has_boxes[index] else NO_CORRECTION for index, key in enumerate(_list_content_keys(corrections))
    }
    return np.array([last_indices.get(key, NO_CORRECTION) for key in _list_content_keys(images)], np.int64)


def get_revisions(corrections: pa.Table) -> dict[int, int]:
    """Map the id of each image in `corrections` to its last revision."""
    return dict(zip(corrections["image_id"].to_pylist(), corrections["revision"].to_pylist(), strict=True))


def list_lapsed_paths(images: pa.Table, corrections: pa.Table) -> list[str]:
    """List the paths of the `images` whose last revision in `corrections` is for other content, if none applies."""
    if not len(corrections):
        return []
    has_boxes = dict(
        zip(corrections["image_id"].to_pylist(), pc.is_valid(corrections["boxes"]).to_pylist(), strict=True)
    )
    corrected_keys = set(_list_content_keys(corrections))
    rows = zip(_list_content_keys(images), images["path"].to_pylist(), strict=True)
    return [path for key, path in rows if has_boxes.get(key[0]) and key not in corrected_keys]


def _list_content_keys(table: pa.Table) -> list[tuple[int, str | None]]:
    return list(zip(table["image_id"].to_pylist(), table["sha256"].to_pylist(), strict=True))
