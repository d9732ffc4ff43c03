"""Read single cells of a Parquet file's image column. Arrow can read a row group only from its first row."""

import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from devit_model.errors import UserError
from jobs.sources.concurrency import SerialExecutor
from jobs.sources.members.locators import make_changed_error
from jobs.sources.members.stream import ArchiveStream
from prototypes.images.limits import ImageError
from prototypes.storage import StoragePath

BYTES_FIELD = "bytes"  # Of Hugging Face's `struct<bytes, path>`.
PATH_FIELD = "path"
_BUFFER_BYTES = 2**20
_BATCH_ROW_COUNT = 16
_MAX_MEMORY_BYTES = 32 * 2**20  # Of one row group's images. A larger row group is kept in a temporary file.
_MAX_OPEN_ROW_GROUPS = 2  # Concurrent reads straddle the boundary between two.


class ParquetRowReader:
    """Reads the images of one Parquet file, from any thread. It opens the file on the first read.

    Args:
        file: The Parquet file.
        file_version: Its version when it was indexed.
        column: The name of a binary column, or of a struct column with a binary field `bytes`.
    """

    def __init__(self, file: StoragePath, file_version: str, column: str) -> None:
        self._file = file
        self._file_version = file_version
        self._column = column
        self._executor = SerialExecutor()  # Each thread that Arrow allocates in would retain a row group's memory.
        self._table: _OpenTable | None = None

    def read_row(self, row_index: int) -> bytes:
        """Return the image in the row `row_index`, counted from 0.

        Raises:
            ImageError: The cell is null, or its row group is damaged.
            UserError: The file cannot be read, or has changed.
        """
        data = self._executor.call(partial(self._read_cell, row_index))
        if not data:
            raise ImageError(f"{self._file}: the row has no image bytes in the column {self._column}")
        return data

    def close(self) -> None:
        """Release the buffered rows. No read may be in progress."""
        if self._table:
            self._table.close()
        self._table = None

    def _read_cell(self, row_index: int) -> bytes:
        try:
            stream = self._table.stream if self._table else ArchiveStream(self._file, self._file_version)
            with stream.raise_storage_errors():
                self._table = self._table or _OpenTable(self._file, stream, self._column)
                return self._table.read_row(row_index)
        except UserError as error:
            if not isinstance(error, ImageError):
                self.close()
            raise


class _OpenTable:
    """The footer of a Parquet file, and its most recently used row groups."""

    def __init__(self, file: StoragePath, stream: ArchiveStream, column: str) -> None:
        self.stream = stream
        self._file = file
        try:
            self._parquet_file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            is_struct = pa.types.is_struct(self._parquet_file.schema_arrow.field(column).type)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise make_changed_error(file) from error
        self._leaf_column = f"{column}.{BYTES_FIELD}" if is_struct else column
        metadata = self._parquet_file.metadata
        row_counts = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        self._first_rows = list(accumulate(row_counts, initial=0))
        self._row_groups: dict[int, _RowGroupBuffer] = {}  # The most recently used is last.

    def read_row(self, row_index: int) -> bytes:
        if row_index >= self._first_rows[-1]:
            raise make_changed_error(self._file)
        group_index = bisect_right(self._first_rows, row_index) - 1
        row_group = self._row_groups.pop(group_index, None) or _RowGroupBuffer(self._read_batches(group_index))
        self._row_groups[group_index] = row_group
        if len(self._row_groups) > _MAX_OPEN_ROW_GROUPS:
            self._row_groups.pop(next(iter(self._row_groups))).close()
        data = row_group.read_row(row_index - self._first_rows[group_index])
        if data is None:
            raise ImageError(f"{self._file}: damaged Parquet row group")
        return data

    def close(self) -> None:
        for row_group in self._row_groups.values():
            row_group.close()

    def _read_batches(self, group_index: int) -> Iterator[pa.Array]:
        """Yield the images of a row group, up to the first damaged page."""
        try:
            for batch in self._parquet_file.iter_batches(
                _BATCH_ROW_COUNT, [group_index], [self._leaf_column], use_threads=False
            ):
                images = batch.column(0)
                yield images.flatten()[0] if pa.types.is_struct(images.type) else images
        except pa.ArrowException, OSError:
            return


class _RowGroupBuffer:
    """Reads `batches` as far as needed, and keeps what it has read, so that rows can be requested in any order."""

    def __init__(self, batches: Iterator[pa.Array]) -> None:
        self._batches = batches
        self._buffer = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, prefix="devit-rows-")  # noqa: SIM115
        self._offsets = array("q", [0])

    def __del__(self) -> None:
        self._buffer.close()

    def read_row(self, index: int) -> bytes | None:
        """Return the cell `index`, which is empty if it is null, or None if `batches` ends before it."""
        while index + 1 >= len(self._offsets):
            images = next(self._batches, None)
            if images is None:
                return None
            self._buffer.seek(self._offsets[-1])
            for data in images.to_pylist():
                self._offsets.append(self._offsets[-1] + self._buffer.write(data or b""))
        self._buffer.seek(self._offsets[index])
        return self._buffer.read(self._offsets[index + 1] - self._offsets[index])

    def close(self) -> None:
        self._buffer.close()
        self._batches = iter(())
