"""An archive as a file object for a C library, with the retries and the timeouts of `StoragePath.read`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from devit_model.errors import UserError
from jobs.sources.members.locators import make_changed_error
from prototypes.storage import StoragePath
from prototypes.storage.range_reader import RangeReader

_MIN_BYTES_PER_SECOND = 256 * 2**10


def extend_timeout(file: StoragePath, byte_count: int) -> StoragePath:
    """Return `file` with its timeout, if it has one, extended by the maximum transfer time of `byte_count` bytes."""
    if file.timeout_seconds is None:
        return file
    return replace(file, timeout_seconds=file.timeout_seconds + byte_count / _MIN_BYTES_PER_SECOND)


class ArchiveStream(RangeReader):
    """An unbuffered stream that ends at the first storage error. Read it inside `raise_storage_errors`.

    FFmpeg and Arrow would report an exception in a read as damaged content, or would ignore it.

    Args:
        file: The archive.
        file_version: The version of `file` that was listed. Only its size is compared, so that a copy is accepted.

    Raises:
        UserError: `file` is missing, or has another size.
    """

    def __init__(self, file: StoragePath, file_version: str) -> None:
        size = file.get_details()["size"]
        if size is None:
            raise UserError(f"{file}: the server reports no size, which reading by byte range requires")
        if not file_version.startswith(f"{size}-"):
            raise make_changed_error(file)
        self._errors: list[UserError] = []
        super().__init__(partial(_read_range, file, self._errors), size)

    @contextmanager
    def raise_storage_errors(self) -> Iterator[None]:
        """Replace the block's result or exception by the storage error that ended the stream, if there was one."""
        try:
            yield
        finally:
            self.raise_error()

    def raise_error(self) -> None:
        """Raise the storage error that ended the stream, if there was one."""
        if self._errors:
            raise self._errors[0]


def _read_range(file: StoragePath, errors: list[UserError], start: int, end: int) -> bytes:
    if not errors:
        try:
            data = extend_timeout(file, end - start).read(start, end)
            if len(data) > end - start:
                raise UserError(f"{file}: the server ignores byte ranges; download the file")
            if len(data) < end - start:
                raise make_changed_error(file)
            return data
        except UserError as error:
            errors.append(error)
    return b""
