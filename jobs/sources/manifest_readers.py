"""Stream a table of image URIs from Parquet, CSV or text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from devit_model.errors import UserError
from jobs.sources.columns import STRING_TYPES, find_uri_column, make_plain_schema
from jobs.sources.files import LISTING_BATCH_SIZE
from prototypes.images.decoding import is_image_name
from prototypes.storage import StoragePath

ManifestBatch = tuple[pa.Array, pa.Table]  # The URIs, and the other columns.

MANIFEST_SUFFIXES = (".parquet", ".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t|"
_TOTAL_LABEL = re.compile(r"(grand )?totals?(:\s*\d*)?", re.IGNORECASE)
_MAX_HEADER_LINE = 20  # A spreadsheet may have title lines before its header.
_MAX_QUOTED_LENGTH = 200  # Characters of a line in an error message.
_PARQUET_BUFFER_BYTES = 2**20
_NOT_UTF8_MESSAGE = "is not UTF-8 text; save it as UTF-8"


def read_manifest_file(file: StoragePath, uri_column: str | None) -> Iterator[ManifestBatch]:
    """Read a manifest in batches of at most `LISTING_BATCH_SIZE` rows.

    Args:
        file: A Parquet file, a delimited text file with a header, or a text file with one URI per line.
        uri_column: The name of the column with the URIs. None detects it.

    Yields:
        The URIs, and a table of the other columns. The cells of a text file are strings, or null if they are empty.

    Raises:
        UserError: `file` is malformed, is not UTF-8, or has no URI column.
    """
    try:
        with file.open() as stream:
            if file.name.lower().endswith(".parquet"):
                parquet_file = pq.ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
                yield from _read_parquet(parquet_file, uri_column)
            else:
                yield from _read_text(io.TextIOWrapper(stream, "utf-8-sig", newline=""), file.name, uri_column)
    except UnicodeDecodeError as error:
        raise UserError(f"{file}: {_NOT_UTF8_MESSAGE}") from error
    except (ValueError, csv.Error, pa.ArrowException, OSError) as error:
        raise UserError(f"{file}: {error}") from error


def _read_parquet(parquet_file: pq.ParquetFile, uri_column: str | None) -> Iterator[ManifestBatch]:
    names = parquet_file.schema_arrow.names
    uri_index = find_uri_column(names, uri_column)
    if uri_index is None:
        raise ValueError(_describe_missing_column(uri_column, ", ".join(names)))
    decoded_schema = make_plain_schema(parquet_file.schema_arrow)
    uri_type = decoded_schema.types[uri_index]
    if uri_type not in STRING_TYPES:
        raise ValueError(f"its column {names[uri_index]} has the type {uri_type}, but URIs must be strings")
    for batch in parquet_file.iter_batches(LISTING_BATCH_SIZE, use_threads=False):
        table = pa.Table.from_batches([batch]).cast(decoded_schema)
        yield batch.column(uri_index).cast(pa.string()), table.remove_column(uri_index)


def _read_text(lines: io.TextIOWrapper, file_name: str, uri_column: str | None) -> Iterator[ManifestBatch]:
    """Read a delimited file if one of its first lines is a header with a URI column, and otherwise a list of URIs."""
    first_lines = list(islice(lines, _MAX_HEADER_LINE))
    for line_number, line in enumerate(first_lines, 1):
        for delimiter in _DELIMITERS:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            uri_index = find_uri_column(header, uri_column)
            if uri_index is not None:
                body_lines = chain(first_lines[line_number:], lines)
                cells = csv.reader(body_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                body_rows = _drop_total_row(_pad_rows(cells, len(header), line_number + 1), uri_index)
                yield from _make_batches(body_rows, header, uri_index)
                return

    first_text = next(filter(None, map(str.strip, first_lines)), "")
    if not first_text:
        raise ValueError("is empty")
    if "\0" in first_text:
        raise ValueError(_NOT_UTF8_MESSAGE)
    is_uri = is_image_name(first_text.strip('"')) or (file_name.lower().endswith(".txt") and "://" in first_text)
    if uri_column or not is_uri:
        raise ValueError(_describe_missing_column(uri_column, first_text[:_MAX_QUOTED_LENGTH]))
    rows = ([line.strip().strip('"')] for line in chain(first_lines, lines))
    yield from _make_batches(_drop_total_row(rows, 0), ["uri"], 0)


def _drop_total_row(rows: Iterable[list[str]], uri_index: int) -> Iterator[list[str]]:
    """Yield the rows that are not blank, except a last one that is a spreadsheet's total."""
    last_row = None
    for row in rows:
        if "".join(row).strip():
            if last_row:
                yield last_row
            last_row = row
    if last_row and not _is_total_row(last_row, uri_index):
        yield last_row


def _is_total_row(row: Sequence[str], uri_index: int) -> bool:
    """Return whether `row` begins with a label such as "Total", and has that label or a count in place of a URI."""
    first_cell = next(filter(None, map(str.strip, row)))
    uri = row[uri_index].strip()
    return bool(_TOTAL_LABEL.fullmatch(first_cell)) and (uri == first_cell or uri.isdecimal())


def _pad_rows(rows: Iterable[list[str]], column_count: int, first_row_number: int) -> Iterator[list[str]]:
    """Give each row `column_count` cells. A further cell that is not empty is an error."""
    for row_number, row in enumerate(rows, first_row_number):
        if any(cell.strip() for cell in row[column_count:]):
            raise ValueError(
                f"row {row_number} has {len(row)} cells, but the header has {column_count}; "
                "quote cells that contain the delimiter"
            )
        yield (row + [""] * column_count)[:column_count]


def _make_batches(rows: Iterable[list[str]], header: list[str], uri_index: int) -> Iterator[ManifestBatch]:
    names = [name or f"column_{column_number}" for column_number, name in enumerate(header, 1)]
    for batch in batched(rows, LISTING_BATCH_SIZE, strict=False):
        columns = [
            pa.array([cell.strip() or None for cell in cells], pa.string()) for cells in zip(*batch, strict=True)
        ]
        yield columns[uri_index], pa.table(columns, names).remove_column(uri_index)


def _describe_missing_column(uri_column: str | None, header_text: str) -> str:
    if uri_column:
        return f"has no column {uri_column}, but: {header_text}"
    return (
        f"has no column named uri, url, path or file_name, but: {header_text}; "
        "name the images' column with --uri-column"
    )
