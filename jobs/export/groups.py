"""Find the groups of images that a split keeps in one subset."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.export.near_duplicates import SIGNATURE_COLUMNS, group_near_duplicates, merge_groups
from jobs.output.run import RunRecord
from jobs.output.tables import HUMAN_SOURCE, SOURCE_COLUMN, set_column

_VIDEO_COLUMN = "video_path"
_BUILT_IN_COLUMNS = (_VIDEO_COLUMN, "captured_at", "width", "height")
_DIRECTORY_KEY = re.compile(r"directory(?::(?P<depth>[1-9]\d{0,2}))?")


@dataclass(frozen=True)
class GroupKey:
    """A value that the images of a group share: a `column`, or the part of it that the regex `pattern` captures."""

    column: str
    pattern: str | None = None

    def compute_values(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the value of each of `rows` as text. An image with a null joins no group by this key."""
        if self.column not in rows.column_names:  # The shard is older than the column.
            return pa.chunked_array([pa.nulls(len(rows), pa.large_string())])
        try:
            values = rows[self.column].cast(pa.large_string())
        except pa.ArrowException as error:
            raise UserError(f"--group-by {self.column}: cannot group by {rows[self.column].type} values") from error
        if self.pattern:
            return pc.struct_field(pc.extract_regex(values, self.pattern), 0)
        return pc.if_else(pc.equal(values, ""), pa.scalar(None, values.type), values)  # An empty cell of a CSV file.


@dataclass(frozen=True)
class ImageGroups:
    """The labeled images of a run, sorted by id. Each array has shape [image_count]."""

    image_ids: NDArray[np.int64]
    group_numbers: NDArray[np.int64]
    is_human: NDArray[np.bool_]  # A correction is in effect.


def parse_group_keys(names: Sequence[str], run: RunRecord) -> list[GroupKey]:
    """Resolve the values of `--group-by`.

    Args:
        names: Each is a column of `run`, `directory`, or `directory:DEPTH` for the first DEPTH levels of the path.
        run: The run.

    Returns:
        One key for each name.

    Raises:
        UserError: `run` has no such column.
    """
    columns = [*(name for name, _ in run.columns), *_BUILT_IN_COLUMNS]
    keys = []
    for name in names:
        if name in columns:
            keys.append(GroupKey(name))
        elif match := _DIRECTORY_KEY.fullmatch(name):
            keys.append(GroupKey("path", rf"^(?P<directory>(?:[^/\\]*[/\\]+){{0,{match['depth'] or ''}}})"))
        else:
            raise UserError(
                f"--group-by {name}: the run has no such column; "
                f"give directory, directory:DEPTH, or one of {', '.join(columns)}"
            )
    return keys


def list_group_columns(keys: Sequence[GroupKey]) -> list[str]:
    """List the columns of `images/` that `find_groups` reads for `keys`."""
    return list(dict.fromkeys([*SIGNATURE_COLUMNS, _VIDEO_COLUMN, *(key.column for key in keys)]))


def find_groups(tables: Iterable[pa.Table], keys: Sequence[GroupKey] = ()) -> ImageGroups:
    """Connect near-duplicates, the frames of a video, and images that share the value of any key.

    Args:
        tables: Rows from `OutputDirectory.read_shard`, with the columns of `list_group_columns`.
        keys: The result of `parse_group_keys`.

    Returns:
        The connected components.
    """
    keys = [GroupKey(_VIDEO_COLUMN), *keys]
    parts: list[pa.Table] = []

    def collect_keys() -> Iterator[pa.Table]:
        for table in tables:
            is_human = pc.equal(table[SOURCE_COLUMN], HUMAN_SOURCE)
            # A corrected image is exported even if the model failed on it.
            rows = set_column(table, "status", pc.if_else(is_human, "ok", table["status"]))
            columns = {"image_id": rows["image_id"], "is_human": is_human}
            columns |= {str(index): key.compute_values(rows) for index, key in enumerate(keys)}
            parts.append(pa.table(columns).filter(pc.equal(rows["status"], "ok")))
            yield rows

    image_ids, group_numbers = group_near_duplicates(collect_keys())
    if not len(image_ids):
        return ImageGroups(image_ids, group_numbers, np.zeros(0, np.bool_))
    images = pa.concat_tables(parts).sort_by("image_id")
    for values in images.columns[-len(keys) :]:
        indices = np.flatnonzero(pc.is_valid(values).to_numpy())
        codes = values.drop_null().combine_chunks().dictionary_encode().indices.to_numpy()
        _, first_indices = np.unique(codes, return_index=True)
        group_numbers = merge_groups(group_numbers, indices, indices[first_indices[codes]])
    return ImageGroups(image_ids, group_numbers, images["is_human"].to_numpy())
