"""Images stored in the cells of Parquet files, as by Hugging Face datasets, Ray Data, Spark and img2dataset."""

import io
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Self, override

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.output.tables import cast_to_schema
from jobs.sources.columns import (
    add_partition_columns,
    contains_files,
    find_image_column,
    find_name_column,
    make_output_names,
    make_plain_schema,
)
from jobs.sources.concurrency import map_concurrently
from jobs.sources.files import LISTING_SCHEMA, FileSelector
from jobs.sources.indexes import Archive, ArchiveIndex, IndexCache, merge_tables
from jobs.sources.members.locators import get_archive_format, make_member_version
from jobs.sources.members.parquet import PATH_FIELD
from jobs.sources.members.stream import ArchiveStream
from jobs.sources.settings import SourceSettings
from jobs.sources.skipped import TABLES_WITHOUT_IMAGES
from jobs.sources.source import ImageSource
from prototypes.images.decoding import is_image_name
from prototypes.storage import StoragePath, get_file_version
from prototypes.storage.listing import Listing

_MAX_INSPECTED_FILES = 20  # If none of the first files has images, the collection is of another type.
_BUFFER_BYTES = 64 * 2**10  # Joins the requests for adjacent small columns.
_THREAD_COUNT = 16
_OTHER_TYPE_MESSAGE = "a column has another type than in other files"


class ParquetSource(ImageSource):
    """Images in a binary or `struct<bytes, path>` column of Parquet files.

    The `path` of an entry is `FILE/NAME`, where NAME is the image's stored file name, or else its row index. `columns`
    are the other columns of the files, and the keys of their `key=value` directories.
    """

    @staticmethod
    @override
    def is_source_file(path: str) -> bool:
        # Spark and Delta Lake keep uncommitted files and logs in directories whose names begin with an underscore.
        is_internal = any(name.startswith("_") and "=" not in name for name in path.split("/")[:-1])
        return get_archive_format(path) == "parquet" and not is_internal

    @classmethod
    @override
    def from_files(cls, files: FileSelector, settings: SourceSettings) -> Self | None:
        """Create a source with the columns of all `files`, or return None if the first few have no image column.

        Raises:
            UserError: A file is damaged, the image column is ambiguous or is not `settings.image_column`, or a column
                has incompatible types in two files.
        """
        if settings.uri_column and not settings.image_column:
            return None
        image_column = _detect_image_column(files, settings.image_column)
        if image_column is None:
            return None
        columns = _unify_columns(files.with_retry_timeout(settings.retry_timeout), image_column)
        return cls(files, settings.model_copy(update={"image_column": image_column}), tuple(columns))

    @override
    def _list_entries(
        self, listing: Listing, index_directory: StoragePath, connect: Callable[[], object]
    ) -> Iterator[pa.Table]:
        """An unreadable or truncated file raises `UserError`."""
        image_column = self.settings.image_column
        assert image_column is not None
        index_table = partial(_index_table, image_column=image_column)
        indexes = IndexCache(index_directory, connect, self.skipped, index_table, (image_column,))
        yield from merge_tables(self._align_columns(indexes.list_entries(self.files.root, listing)), self.columns)

    def _align_columns(self, indexes: Iterable[tuple[Archive, pa.Table]]) -> Iterator[pa.Table]:
        """Give each table the source's columns. A missing one is null."""
        schema = pa.schema([*LISTING_SCHEMA, *self.columns])
        for archive, entries in indexes:
            try:
                yield cast_to_schema(add_partition_columns(entries, archive.path, archive.file), schema)
            except pa.ArrowException as error:
                raise UserError(f"{archive.file}: {_OTHER_TYPE_MESSAGE}: {error}") from error


def _detect_image_column(files: FileSelector, requested_column: str | None) -> str | None:
    """Return the image column of the first file that has one. It must be `requested_column`, if that is given."""
    names = []
    for path, details in islice(files.list_files(ParquetSource.is_source_file), _MAX_INSPECTED_FILES):
        with _open_parquet(files.root / path, get_file_version(details)) as parquet_file:
            schema = make_plain_schema(parquet_file.schema_arrow)
            if image_column := find_image_column(schema, requested_column):
                return image_column
        names = schema.names
    if requested_column and names:
        raise UserError(f"{files}: has no column {requested_column} with image bytes, but: {', '.join(names)}")
    return None


def _unify_columns(files: FileSelector, image_column: str) -> pa.Schema:
    """Read the footer of each of `files`, and return the union of the columns that they add to the output."""

    def read_columns(listed_file: tuple[str, dict[str, Any]]) -> tuple[StoragePath, pa.Schema]:
        path, details = listed_file
        file = files.root / path
        with _open_parquet(file, get_file_version(details)) as parquet_file:
            schema = make_plain_schema(parquet_file.schema_arrow)
        if not find_image_column(schema, image_column):
            return file, pa.schema([])
        table = _select_copied_columns(schema.empty_table(), image_column, file)
        return file, add_partition_columns(table, path, file).schema

    columns = pa.schema([])
    for file, schema in map_concurrently(read_columns, files.list_files(ParquetSource.is_source_file), _THREAD_COUNT):
        try:
            columns = pa.unify_schemas([columns, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise UserError(f"{file}: {_OTHER_TYPE_MESSAGE}: {error}") from error
        make_output_names(columns.names, file)  # Refuses names that differ only in letter case.
    return columns


@contextmanager
def _open_parquet(file: StoragePath, version: str) -> Iterator[pq.ParquetFile]:
    """Open `file`, which was listed with `version`, and raise the block's format errors as `UserError`."""
    stream = ArchiveStream(file, version)
    with stream.raise_storage_errors():
        try:
            yield pq.ParquetFile(io.BufferedReader(stream, _BUFFER_BYTES), pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{file}: {error}") from error


def _index_table(archive: Archive, image_column: str) -> ArchiveIndex:
    """List the rows of `archive`, with their other columns. No image is read."""
    with _open_parquet(archive.file, archive.version) as parquet_file:
        schema = make_plain_schema(parquet_file.schema_arrow)
        if not find_image_column(schema, image_column):
            return ArchiveIndex(LISTING_SCHEMA.empty_table(), Counter({TABLES_WITHOUT_IMAGES: 1}))
        copied_names = _list_copied_names(schema, image_column)
        table = parquet_file.read(copied_names, use_threads=False)
        table = table.cast(make_plain_schema(table.schema))
        sizes = _estimate_sizes(parquet_file.metadata, image_column)
        stored_names = _read_stored_names(parquet_file, table, image_column)
    row_count = len(sizes)
    columns = {
        "path": pa.array((f"{archive.path}/{name}" for name in _make_member_names(stored_names)), pa.string()),
        "size": sizes,
        "version": pa.repeat(make_member_version(archive.version, image_column), row_count),
        "archive": pa.repeat(archive.path, row_count),
        "offset": np.arange(row_count),
    }
    table = _select_copied_columns(table, image_column, archive.file)
    return ArchiveIndex(pa.table(columns | dict(zip(table.column_names, table.columns, strict=True))))


def _list_copied_names(schema: pa.Schema, image_column: str) -> list[str]:
    return [field.name for field in schema if field.name != image_column and not contains_files(field)]


def _select_copied_columns(table: pa.Table, image_column: str, file: StoragePath) -> pa.Table:
    """Return the columns of `table`, from `file`, that are copied to the output, under their names there."""
    names = _list_copied_names(table.schema, image_column)
    output_names = make_output_names(names, file)
    return table.select(names).rename_columns(output_names)


def _estimate_sizes(metadata: pq.FileMetaData, image_column: str) -> NDArray[np.int64]:
    """Return, for each row, the average bytes per row of `image_column` in its row group."""
    column_indices = [
        index
        for index in range(metadata.num_columns)
        if f"{metadata.schema.column(index).path}.".startswith(f"{image_column}.")
    ]
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    sizes = [
        sum(group.column(index).total_uncompressed_size for index in column_indices) // max(group.num_rows, 1)
        for group in row_groups
    ]
    return np.repeat(np.array(sizes, np.int64), np.array([group.num_rows for group in row_groups], np.int64))


def _read_stored_names(parquet_file: pq.ParquetFile, other_columns: pa.Table, image_column: str) -> list[object]:
    """Return each row's path: that in the struct `image_column`, or else that in one of `other_columns`, or None."""
    names: list[object] = [None] * parquet_file.metadata.num_rows
    if name_column := find_name_column(other_columns.schema):
        names = other_columns[name_column].to_pylist()
    image_type = parquet_file.schema_arrow.field(image_column).type
    if pa.types.is_struct(image_type) and PATH_FIELD in image_type.names:
        paths = parquet_file.read([f"{image_column}.{PATH_FIELD}"], use_threads=False).flatten().column(0)
        names = [path or name for path, name in zip(paths.to_pylist(), names, strict=True)]
    return names


def _make_member_names(stored_names: Iterable[object]) -> Iterator[str]:
    """Yield a unique name for each row. A unique stored name is kept, so it does not depend on the row order."""
    used_names = set()
    for row_index, stored_name in enumerate(stored_names):
        name = stored_name.replace("\\", "/") if isinstance(stored_name, str) else ""
        if name.startswith("/") or ":" in name or not is_image_name(name):
            name = posixpath.basename(name)
        if not is_image_name(name):
            name = f"{row_index:06d}"
        while name in used_names:
            name = f"{row_index:06d}/{name}"
        used_names.add(name)
        yield name
