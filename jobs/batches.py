"""The detector as a step of a user's own Ray Data pipeline."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from devit_model.errors import UserError
from devit_model.ops.finite import NonFiniteError
from jobs.output.tables import make_images_schema
from jobs.sources.columns import find_image_column
from jobs.sources.members.parquet import BYTES_FIELD, PATH_FIELD
from prototypes.bank.bank import Bank
from prototypes.images.decoding import AnyImage, DecodedImage, ImageError
from prototypes.inference.detector import Detector
from prototypes.storage import Url

_DEFAULT_IMAGE_COLUMNS = ("bytes", "image")  # Those of Ray's `read_binary_files` and `read_images`.


class DetectBatch:
    """A callable class for `map_batches`. It replaces the image column by `width`, `height`, `detections` and `error`.

    >>> ray.data.read_binary_files("photos", include_paths=True).map_batches(
    ...     DetectBatch, fn_constructor_args=["bank.safetensors"], batch_size=8
    ... )
    """

    def __init__(
        self, bank: Bank | Url, column: str | None = None, min_score: float | None = None, **settings: Any
    ) -> None:
        """Load the detector.

        Args:
            bank: A bank, or the path or URL of its file.
            column: The column of encoded images, of Hugging Face's `struct<bytes, path>`, or of arrays. By default it
                is `bytes` or `image`, or else the one that `devit label` detects in a Parquet file.
            min_score: Replaces the threshold of every class. 0 returns all candidates.
            **settings: The fields of `DetectorSettings`.
        """
        self.detector = Detector(bank, **settings)
        self._min_score = min_score
        self._image_column = column
        images_schema = make_images_schema(self.detector.settings.masks)
        self._result_schema = pa.schema(
            [
                images_schema.field("width"),
                images_schema.field("height"),
                images_schema.field("candidates").with_name("detections"),
                images_schema.field("error"),
            ]
        )

    def __call__(self, batch: Mapping[str, NDArray[Any]] | pa.Table) -> pa.Table:
        """Detect in a batch.

        Args:
            batch: The columns, in Ray's `numpy` or `pyarrow` batch format.

        Returns:
            One row per image, with the other columns unchanged, except that one with the name of a result column gets
            the prefix `input_`. The path in a `struct<bytes, path>` becomes the column `path`, unless there is one.
            An image that fails has a message in `error`.

        Raises:
            UserError: If `batch` has no image column.
        """
        columns = dict(zip(batch.column_names, batch.columns, strict=True) if isinstance(batch, pa.Table) else batch)
        cells = _convert_cells(columns.pop(self._find_image_column(columns)))
        other_columns = {
            f"input_{name}" if name in self._result_schema.names else name: _convert_column(values)
            for name, values in columns.items()
        }
        if any(isinstance(cell, Mapping) for cell in cells):
            paths = [cell.get(PATH_FIELD) if cell else None for cell in cells]
            other_columns.setdefault(PATH_FIELD, pa.array(paths, pa.string()))
            cells = [cell.get(BYTES_FIELD) if cell else None for cell in cells]
        rows = []
        for images in batched(cells, self.detector.batch_size, strict=False):
            rows += self._compute_rows(images)
        results = pa.Table.from_pylist(rows, self._result_schema)
        return pa.table(other_columns | dict(zip(results.column_names, results.columns, strict=True)))

    def _find_image_column(self, columns: Mapping[str, Any]) -> str:
        names = (self._image_column,) if self._image_column else _DEFAULT_IMAGE_COLUMNS
        image_column = next((name for name in names if name in columns), None)
        if image_column is None and not self._image_column:
            schema = pa.table({name: _convert_column(values) for name, values in columns.items()}).schema
            with suppress(ValueError):  # Several columns may hold images.
                image_column = find_image_column(schema, None)
        if image_column is None:
            raise UserError(
                f"the batch has no column {' or '.join(names)}, only {', '.join(columns)}; name it with `column`"
            )
        return image_column

    def _compute_rows(self, images: Sequence[AnyImage | None]) -> list[dict[str, Any]]:
        decoded_images: dict[int, DecodedImage] = {}
        rows: dict[int, dict[str, Any]] = {}
        for index, image in enumerate(images):
            try:
                decoded_images[index] = self.detector.load_image(b"" if image is None else image)
            except ImageError as error:
                rows[index] = {"error": str(error)}
        rows |= zip(decoded_images, self._detect_rows(list(decoded_images.values())), strict=True)
        return [rows[index] for index in range(len(images))]

    def _detect_rows(self, images: list[DecodedImage]) -> list[dict[str, Any]]:
        """If the batch has non-finite outputs, each image runs alone, so that only the affected ones get an error."""
        try:
            batch_candidates = self.detector.candidates(images)
        except NonFiniteError as error:
            if len(images) == 1:
                return [{"error": f"the model failed: {error}"}]
            return [row for image in images for row in self._detect_rows([image])]
        rows = []
        for candidates in batch_candidates:
            detections = self.detector.select_accepted(candidates, self._min_score)
            rows.append({"width": detections.width, "height": detections.height, "detections": detections.records()})
        return rows


def _convert_cells(values: NDArray[Any] | pa.ChunkedArray) -> Sequence[Any]:
    """Return the cells of the image column `values` as bytes, mappings, arrays or None."""
    if not isinstance(values, pa.ChunkedArray):
        return list(values)
    return [cell.to_numpy() if isinstance(cell, pa.FixedShapeTensorScalar) else cell.as_py() for cell in values]


def _convert_column(values: NDArray[Any] | pa.ChunkedArray) -> Any:
    """Return `values` in a form that `pa.table` accepts. Arrow converts only one-dimensional arrays."""
    return values.tolist() if isinstance(values, np.ndarray) and values.ndim > 1 else values
