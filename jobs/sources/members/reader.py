"""Read an entry of any archive format, and keep recently used videos and Parquet files open."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Protocol, cast

from devit_model.errors import UserError
from jobs.sources.members.locators import ImageEntry, get_archive_format, split_member_version
from jobs.sources.members.parquet import ParquetRowReader
from jobs.sources.members.tar import read_tar_member
from jobs.sources.members.zip import read_zip_member
from prototypes.images.limits import ImageError
from prototypes.storage import StoragePath

_MAX_IDLE_READERS = 2


class _Closable(Protocol):
    def close(self) -> None: ...


class MemberReader:
    """Reads images from archives, from any thread. A pickled copy starts with no open files."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._readers: dict[tuple[str, ...], _Closable] = {}  # The most recently used is last.
        self._use_counts: Counter[tuple[str, ...]] = Counter()

    def __reduce__(self) -> tuple[type[MemberReader], tuple[()]]:
        return MemberReader, ()

    def read_member(self, archive: StoragePath, entry: ImageEntry) -> bytes:
        """Read one image.

        Args:
            archive: The file. Its timeout applies to each request, and is extended for the request's size.
            entry: Has the `offset`, `size` and `version` that `locators` describes.

        Returns:
            An image file's content. For a video frame it is a binary PPM file.

        Raises:
            ImageError: The member, row or frame is damaged.
            UserError: `archive` cannot be read, or has changed since it was indexed.
        """
        archive_format = get_archive_format(archive.name)
        if archive_format == "tar":
            return read_tar_member(archive, entry["offset"], entry["size"])
        file_version, locator = split_member_version(entry["version"])
        if archive_format == "zip":
            return read_zip_member(archive, entry["offset"], entry["size"], locator)
        if archive_format == "parquet":
            create_row_reader = partial(ParquetRowReader, archive, file_version, locator)
            with self._use_reader((archive.url, file_version, locator), create_row_reader) as row_reader:
                return row_reader.read_row(entry["offset"])
        from jobs.sources.members.video import FrameReader  # Loads FFmpeg.

        with self._use_reader((archive.url, file_version), partial(FrameReader, archive, file_version)) as frame_reader:
            return frame_reader.read_frame(entry["offset"], locator)

    @contextmanager
    def _use_reader[Reader: _Closable](self, key: tuple[str, ...], create: Callable[[], Reader]) -> Iterator[Reader]:
        """Yield the reader for `key`, which `create` makes if there is none. Afterward, close the oldest idle ones."""
        with self._lock:
            reader = self._readers.pop(key, None) or create()
            self._readers[key] = reader
            self._use_counts[key] += 1
        max_idle_count = _MAX_IDLE_READERS
        try:
            yield cast(Reader, reader)
        except UserError as error:
            if not isinstance(error, ImageError):
                max_idle_count = 0  # The job now tests the store with other images, which must not come from buffers.
            raise
        finally:
            with self._lock:
                self._use_counts[key] -= 1
                idle_keys = [other_key for other_key in reversed(self._readers) if not self._use_counts[other_key]]
                for idle_key in idle_keys[max_idle_count:]:
                    self._readers.pop(idle_key).close()
                    del self._use_counts[idle_key]
