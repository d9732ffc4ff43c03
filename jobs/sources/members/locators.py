"""How an entry names an image in an archive.

`archive` is the file, and `path` is `ARCHIVE/MEMBER`. The other columns depend on the file's format:

    Format   offset                     size                      version
    tar      of the content, in bytes   of the content            the file's
    zip      of the header, in bytes    of the content            the file's, then +CRC-COMPRESSED_SIZE
    parquet  the row index              the row group's average   the file's, then +COLUMN
    video    the frame's timestamp      of the RGB pixels         the file's, then +KEYFRAME_TIMESTAMP
"""

import posixpath
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import quote, unquote

from devit_model.errors import UserError
from prototypes.storage import StoragePath

ImageEntry = Mapping[str, Any]  # A row of a listing, or of the output's manifest.
type ArchiveFormat = Literal["tar", "zip", "parquet", "video"]

_VIDEO_SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv"
_FORMATS_BY_SUFFIX: dict[str, ArchiveFormat] = {
    ".tar": "tar",
    ".zip": "zip",
    ".parquet": "parquet",
    **dict.fromkeys(_VIDEO_SUFFIXES.split(), "video"),
}
_URI_PREFIXES = tuple({f"{archive_format}://" for archive_format in _FORMATS_BY_SUFFIX.values()})


def get_archive_format(path: str) -> ArchiveFormat | None:
    """Return the format that the extension of `path` denotes. None for any other file, and for a hidden one."""
    name = posixpath.basename(path)
    return None if name.startswith(".") else _FORMATS_BY_SUFFIX.get(name[name.rfind(".") :].lower())


def make_member_uri(member_name: str, archive_url: str) -> str:
    """Return `FORMAT://MEMBER::URL` for `member_name` in `archive_url`. For tar and zip it is a chained fsspec URL."""
    return f"{get_archive_format(archive_url)}://{member_name}::{archive_url}"


def split_member_uri(uri: str, path: str) -> tuple[str, str] | None:
    """Invert `make_member_uri`.

    Args:
        uri: `FORMAT://MEMBER::URL`, or the URI of a plain file. MEMBER and URL may both contain `::`.
        path: The image's path in the collection, which for an archived image is `ARCHIVE/MEMBER`.

    Returns:
        MEMBER and URL, or None if the image is not in an archive.
    """
    if not uri.startswith(_URI_PREFIXES):
        return None
    chain = uri.partition("://")[2]
    for member_name in (path[index + 1 :] for index, character in enumerate(path) if character == "/"):
        if chain.startswith(f"{member_name}::"):
            return member_name, chain.removeprefix(f"{member_name}::")
    return None


def make_member_version(file_version: str, locator: str) -> str:
    """Append `locator`, which reading the member requires, to the `file_version` of its archive."""
    return f"{file_version}+{quote(locator)}"


def split_member_version(version: str) -> tuple[str, str]:
    """Return the file version and the locator from which `make_member_version` made `version`."""
    file_version, _, locator = version.rpartition("+")
    return file_version, unquote(locator)


def make_changed_error(archive: StoragePath) -> UserError:
    """Return the error for an entry that no longer matches the content of `archive`."""
    return UserError(f"{archive}: has changed since the archive was indexed; run `devit label` again")
