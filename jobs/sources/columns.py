"""The columns of a user's table: which one has the images or their URIs, and how the others reach the output."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from devit_model.errors import UserError
from jobs.output.tables import RESERVED_COLUMNS
from jobs.sources.members.parquet import BYTES_FIELD
from prototypes.storage import StoragePath

STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# In order of precedence, as `_normalize_name` spells them.
_URI_COLUMN_NAMES = "uri imageuri s3uri imagepath filepath path imageurl url filename file image"
_IMAGE_COLUMN_NAMES = "image img imagebytes imagedata bytes jpg jpeg png webp content"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def find_uri_column(names: Sequence[str], uri_column: str | None) -> int | None:
    """Return the index in `names` of `uri_column` or, if that is None, of the best name for a column of URIs."""
    return _find_name(names, [_normalize_name(uri_column)] if uri_column else _URI_COLUMN_NAMES.split())


def find_image_column(schema: pa.Schema, image_column: str | None) -> str | None:
    """Find the column that contains image files.

    Args:
        schema: The table's schema.
        image_column: The column's name. None detects it.

    Returns:
        The name of a binary or `struct<bytes, ...>` column. None if there is none, or if the table is a manifest: it
        has a column of URIs, and binary columns only under other names than those usual for images.

    Raises:
        ValueError: Several columns are equally likely.
    """
    binary_names = [field.name for field in schema if field.type in _BINARY_TYPES or _is_file_struct(field.type)]
    if image_column:
        return image_column if image_column in binary_names else None
    if (index := _find_name(binary_names, _IMAGE_COLUMN_NAMES.split())) is not None:
        return binary_names[index]
    candidates = [field.name for field in schema if _is_file_struct(field.type)]
    if not candidates and find_name_column(schema) is None:
        candidates = binary_names
    if len(candidates) > 1:
        raise ValueError(f"several columns may hold the images ({', '.join(candidates)}); name one with --image-column")
    return candidates[0] if candidates else None


def find_name_column(schema: pa.Schema) -> str | None:
    """Return the name of the string column of `schema` that most likely has the images' paths or URIs, if any."""
    string_names = [field.name for field in schema if field.type in STRING_TYPES]
    index = find_uri_column(string_names, None)
    return None if index is None else string_names[index]


def contains_files(field: pa.Field) -> bool:
    """Return whether the cells of `field` are whole files, such as images or masks, by its type and its name."""
    has_image_name = _normalize_name(field.name) in _IMAGE_COLUMN_NAMES.split()
    return _is_file_struct(field.type) or (field.type in _BINARY_TYPES and has_image_name)


def make_plain_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with nullable fields, and without metadata and dictionary encoding."""
    return pa.schema(
        (field.name, field.type.value_type if pa.types.is_dictionary(field.type) else field.type) for field in schema
    )


def make_output_names(names: Sequence[str], file: StoragePath) -> list[str]:
    """Return the name in the output of each of the columns `names` of `file`. Those that devit uses get a prefix.

    Raises:
        UserError: Two names are equal, apart from letter case.
    """
    output_names = [f"manifest_{name}" if name.casefold() in RESERVED_COLUMNS else name for name in names]
    if len({name.casefold() for name in output_names}) < len(output_names):
        raise UserError(f"{file}: two of its columns have the same name: {', '.join(output_names)}")
    return output_names


def add_partition_columns(table: pa.Table, path: str, file: StoragePath) -> pa.Table:
    """Append a string column for each `key=value` directory of `path`, unless `table` has a column of that name.

    Args:
        table: Rows from `file`, with the output's column names.
        path: The path of `file`, relative to the root of the collection.
        file: For error messages.
    """
    pairs = (directory.partition("=") for directory in path.split("/")[:-1])
    values = {unquote(key): unquote(value) for key, separator, value in pairs if key and separator}
    existing_names = {name.casefold() for name in table.column_names}
    for name, value in zip(make_output_names(list(values), file), values.values(), strict=True):
        if name.casefold() not in existing_names:
            scalar = pa.scalar(None if value == _NULL_PARTITION else value, pa.string())
            table = table.append_column(name, pa.repeat(scalar, len(table)))
    return table


def _is_file_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and any(
        field.name == BYTES_FIELD and field.type in _BINARY_TYPES for field in data_type
    )


def _find_name(names: Sequence[str], accepted_names: Sequence[str]) -> int | None:
    normalized_names = [_normalize_name(name) for name in names]
    return next((normalized_names.index(name) for name in accepted_names if name in normalized_names), None)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
