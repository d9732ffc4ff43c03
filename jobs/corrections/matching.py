"""Find the row of an output that each annotated image refers to, by name and by content."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image

from devit_model.errors import UserError
from jobs.corrections.examples import LabeledImagePath
from jobs.export.image_reader import SOURCE_COLUMNS, ImageReader
from jobs.output.directory import OutputDirectory
from jobs.output.tables import read_parquet
from prototypes.annotations.image_locator import ImageLocator
from prototypes.annotations.paths import PathIndex
from prototypes.annotations.structures import AnnotatedImage, Annotations
from prototypes.images.bands import Bands
from prototypes.images.content import compute_content_sha256, read_image_content
from prototypes.images.decoding import read_image
from prototypes.progress import ProgressCallback, track_progress
from prototypes.storage import StoragePath

_MAX_BUFFERED_ROWS = 500_000
_MAX_PATHS_PER_NAME = 2  # A second path suffices to report that a name is ambiguous.
_READ_THREAD_COUNT = 8
_READ_BATCH_SIZE = 1000
# A resized or recompressed copy has nearly the same mean color as the original in each cell of a grid.
_GRID_SIZE = 24
_MIN_DECODE_SIZE = 384
_MAX_CELL_DIFFERENCE = 16  # Of 255.

type ImageRow = dict[str, Any]  # The `SOURCE_COLUMNS` of a row of `images/`, and `shard`.


def match_images(
    output: OutputDirectory, annotations: Annotations, images: str | None, progress: ProgressCallback
) -> list[ImageRow | None]:
    """Match annotated images to rows.

    An image is matched by its name. If the annotations come with the image's file, that file decides: it matches a row
    with the same SHA-256 under any name, and does not match a row of the same name that shows something else.

    Args:
        output: The output directory.
        annotations: The annotated images.
        images: The directory to which the collection has moved, if it has.
        progress: Called with (stage, done, total).

    Returns:
        The row of each of `annotations.images`, or None if the output does not have that image.

    Raises:
        UserError: A name matches several rows equally well, and no file decides between them.
    """
    files = _locate_files(annotations)
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as thread_pool:
        hashes = [
            sha256
            for batch in batched(track_progress(files, len(files), "Hashing", progress), _READ_BATCH_SIZE, strict=False)
            for sha256 in (thread_pool.map(_hash_file, batch) if any(batch) else [None] * len(batch))
        ]
    rows = _read_candidate_rows(output, {image.name for image in annotations.images}, set(hashes) - {None}, progress)
    rows_by_path = {row["path"]: row for row in rows}
    rows_by_hash = {row["sha256"]: row for row in reversed(rows)}
    path_index = PathIndex(rows_by_path)
    reader = ImageReader(output, images)

    def match_image(image: AnnotatedImage, file: StoragePath | None, sha256: str | None) -> ImageRow | None:
        paths = [image.name] if image.name in rows_by_path else path_index.find(image.name)
        named_rows = [rows_by_path[path] for path in paths]
        if sha256 and sha256 in rows_by_hash:
            return next((row for row in named_rows if row["sha256"] == sha256), rows_by_hash[sha256])
        if len(paths) > 1:
            path_index.find_unique(image.name, image.source or annotations.source, output.root)
        if not named_rows or not (file and sha256):
            return next(iter(named_rows), None)
        original = LabeledImagePath.from_row(named_rows[0], reader)
        return None if _show_different_content(file, original, output.run.settings.bands) else named_rows[0]

    items = track_progress(zip(annotations.images, files, hashes, strict=True), len(files), "Matching", progress)
    return [match_image(*item) for item in items]


def _locate_files(annotations: Annotations) -> list[StoragePath | None]:
    """Find the image files that come with `annotations`."""
    locator = ImageLocator(annotations)

    def locate_file(image: AnnotatedImage) -> StoragePath | None:
        with suppress(UserError):
            return locator.find(image)
        return None

    return list(map(locate_file, annotations.images))


def _hash_file(file: StoragePath | None) -> str | None:
    with suppress(UserError):
        return compute_content_sha256(read_image_content(file)) if file else None
    return None


def _read_candidate_rows(
    output: OutputDirectory, names: Collection[str], hashes: Collection[str | None], progress: ProgressCallback
) -> list[ImageRow]:
    """Read the rows that have one of `hashes` or best match one of `names`, and possibly others, in bounded memory."""
    tables: list[pa.Table] = []
    row_count = 0
    max_row_count = _MAX_BUFFERED_ROWS
    for table in _read_rows(output, progress):
        tables.append(table)
        row_count += len(table)
        if row_count > max_row_count:
            tables = [_select_candidate_rows(pa.concat_tables(tables), names, hashes)]
            row_count = len(tables[0])
            max_row_count = 2 * row_count + _MAX_BUFFERED_ROWS
    if row_count > _MAX_PATHS_PER_NAME * len(names):
        tables = [_select_candidate_rows(pa.concat_tables(tables), names, hashes)]
    return [row for table in tables for row in table.to_pylist()]


def _read_rows(output: OutputDirectory, progress: ProgressCallback) -> Iterator[pa.Table]:
    shard_indices: Sequence[int] = sorted(output.list_file_indices("images"))
    for shard_index in track_progress(shard_indices, len(shard_indices), "Reading", progress):
        table = read_parquet(output.get_file("images", shard_index), list(SOURCE_COLUMNS))
        yield table.append_column("shard", pa.repeat(shard_index, len(table)))


def _select_candidate_rows(table: pa.Table, names: Collection[str], hashes: Collection[str | None]) -> pa.Table:
    path_index = PathIndex(table["path"].to_pylist())
    paths = [path for name in names for path in path_index.find(name)[:_MAX_PATHS_PER_NAME]]
    has_path = pc.is_in(table["path"], pa.array(paths, pa.string()))
    return table.filter(pc.or_(has_path, pc.is_in(table["sha256"], pa.array(list(hashes), pa.string()))))


def _show_different_content(file: StoragePath, original: StoragePath, bands: Bands | None) -> bool:
    """Check whether `file` is known not to be a copy of `original`. An image that cannot be read is no evidence."""
    try:
        differences = _compute_cell_colors(file, bands) - _compute_cell_colors(original, bands)
    except UserError:
        return False
    return bool(np.abs(differences).max() > _MAX_CELL_DIFFERENCE)


def _compute_cell_colors(file: StoragePath, bands: Bands | None) -> NDArray[np.int16]:
    """Compute the mean color of each grid cell, shape [_GRID_SIZE, _GRID_SIZE, 3]."""
    image = Image.fromarray(read_image(file, _MIN_DECODE_SIZE, bands).pixels)
    return np.asarray(image.resize((_GRID_SIZE, _GRID_SIZE), Image.Resampling.BILINEAR), np.int16)
