"""Read the images inside tar, zip and Parquet files and videos, by the entries in the run's manifest."""

from functools import lru_cache, partial
from threading import Lock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.output.directory import OutputDirectory
from jobs.output.tables import MANIFEST_SCHEMA, cast_to_schema, read_parquet
from jobs.sources import ImageEntry
from jobs.sources.members.locators import get_archive_format, split_member_version
from jobs.sources.members.reader import MemberReader
from prototypes.storage import StoragePath, get_file_version

_ENTRY_SCHEMA = pa.schema(MANIFEST_SCHEMA.field(name) for name in ("image_id", "offset", "size", "version", "shard"))
_MAX_CACHED_PARTS = 8
_NO_PART = -1


class ArchiveReader:
    """Reads the archived images of `output`, from any thread. The manifest is indexed on the first read."""

    def __init__(self, output: OutputDirectory) -> None:
        self._output = output
        self._lock = Lock()
        self._members = MemberReader()
        self._read_part = lru_cache(_MAX_CACHED_PARTS)(partial(_read_part, output))
        self._positions = np.zeros((0, 2), np.int32)

    def read_image(self, archive: StoragePath, image_id: int) -> bytes:
        """Read one image.

        Args:
            archive: The tar, zip or Parquet file, or the video.
            image_id: The image's id in the run.

        Returns:
            An image file's content; for a link, that of its target; for a video frame, a binary PPM file.

        Raises:
            UserError: The archive has changed, or the manifest has no entry for the image.
        """
        return self._members.read_member(archive, self._get_entry(image_id))

    def is_unchanged_video(self, archive: StoragePath, image_id: int) -> bool:
        """Return whether `archive` is a video that still has the version from which `image_id` was labeled."""
        if get_archive_format(archive.name) != "video":
            return False
        shard_file = self._output.get_file("images", self._get_entry(image_id)["shard"])
        rows = read_parquet(shard_file, ["image_id", "version"]).filter(pc.field("image_id") == image_id)
        file_version = get_file_version(archive.get_details())
        return any(split_member_version(version)[0] == file_version for version in rows["version"].to_pylist())

    def _get_entry(self, image_id: int) -> ImageEntry:
        with self._lock:
            if not self._has_entry(image_id):  # A running job may have extended the manifest.
                self._positions = self._find_positions()
            if not self._has_entry(image_id):
                raise UserError(
                    f"{self._output.root}: manifest/ is missing, and with it the offsets of archived images"
                )
            part_index, row_index = self._positions[image_id].tolist()
            return self._read_part(part_index).slice(row_index, 1).to_pylist()[0]

    def _has_entry(self, image_id: int) -> bool:
        return image_id < len(self._positions) and self._positions[image_id, 0] != _NO_PART

    def _find_positions(self) -> NDArray[np.int32]:
        """Return (part index, row index) by image id. A later part of the manifest overrides an earlier one."""
        part_indices = sorted(self._output.list_file_indices("manifest"))
        ids_by_part = {index: self._read_part(index)["image_id"].to_numpy() for index in part_indices}
        max_image_id = max((image_ids.max(initial=0) for image_ids in ids_by_part.values()), default=0)
        positions = np.full((max_image_id + 1, 2), _NO_PART, np.int32)
        for part_index, image_ids in ids_by_part.items():
            positions[image_ids, 0] = part_index
            positions[image_ids, 1] = np.arange(len(image_ids))
        return positions


def _read_part(output: OutputDirectory, part_index: int) -> pa.Table:
    """Read the entries of archived images in one part of the manifest."""
    part = cast_to_schema(read_parquet(output.get_file("manifest", part_index), _ENTRY_SCHEMA.names), _ENTRY_SCHEMA)
    return part.filter(pc.is_valid(part["offset"]))
