"""Read a single member of an uncompressed tar file. fsspec would scan the archive for each member."""

import tarfile

from jobs.sources.members.locators import make_changed_error
from jobs.sources.members.stream import extend_timeout
from prototypes.storage import StoragePath


def read_tar_member(archive: StoragePath, offset: int, size: int) -> bytes:
    """Read a member and the header before it with one request, and verify the header.

    Args:
        archive: The tar file.
        offset: The position of the member's content in `archive`, in bytes.
        size: The size of the content in bytes.

    Returns:
        The member's content.

    Raises:
        UserError: `archive` has no member of `size` bytes at `offset`, because it changed after it was indexed.
    """
    data = extend_timeout(archive, size).read(offset - tarfile.BLOCKSIZE, offset + size)
    try:
        is_unchanged = tarfile.TarInfo.frombuf(data[: tarfile.BLOCKSIZE], "utf-8", "replace").size == size
    except tarfile.HeaderError:
        is_unchanged = False
    if not is_unchanged:
        raise make_changed_error(archive)
    return data[tarfile.BLOCKSIZE :]
