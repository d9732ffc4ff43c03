"""Images in zip files. The central directory is read once; each image is then read by its byte range."""

import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import batched
from typing import override

import pyarrow as pa

import jobs.sources.skipped as kinds
from devit_model.errors import UserError
from jobs.sources.files import LISTING_BATCH_SIZE, LISTING_SCHEMA
from jobs.sources.indexes import Archive, ArchiveIndex, IndexCache, merge_tables
from jobs.sources.members.locators import get_archive_format, make_member_version
from jobs.sources.members.stream import ArchiveStream
from jobs.sources.members.zip import make_zip_locator
from jobs.sources.source import ImageSource
from prototypes.images.decoding import is_image_name
from prototypes.storage import StoragePath, is_system_path
from prototypes.storage.listing import Listing

_UTF8_FLAG = 0x800
_UNIX_MODE_SHIFT = 16  # The position of the mode in a member's external attributes.


class ZipSource(ImageSource):
    """Images in zip files. The `path` of an entry is `ARCHIVE/MEMBER`."""

    @staticmethod
    @override
    def is_source_file(path: str) -> bool:
        return get_archive_format(path) == "zip"

    @override
    def _list_entries(
        self, listing: Listing, index_directory: StoragePath, connect: Callable[[], object]
    ) -> Iterator[pa.Table]:
        """An unreadable or truncated archive raises `UserError`."""
        indexes = IndexCache(index_directory, connect, self.skipped, _index_zip)
        yield from merge_tables(table for _, table in indexes.list_entries(self.files.root, listing))


def _index_zip(archive: Archive) -> ArchiveIndex:
    skipped: Counter[str] = Counter()
    batches = batched(_list_rows(archive, skipped), LISTING_BATCH_SIZE, strict=False)
    record_batches = [pa.RecordBatch.from_pylist(list(rows), LISTING_SCHEMA) for rows in batches]
    return ArchiveIndex(pa.Table.from_batches(record_batches, LISTING_SCHEMA), skipped)


def _list_rows(archive: Archive, skipped: Counter[str]) -> Iterator[dict[str, object]]:
    """Yield the entry of each image in `archive`, and count its other files in `skipped`."""
    for name, member in _read_members(archive).items():
        if not name or name.endswith("/"):
            continue
        if is_system_path(name):
            skipped[kinds.HIDDEN_FILES] += 1
        elif stat.S_ISLNK(member.external_attr >> _UNIX_MODE_SHIFT):
            skipped[kinds.ZIP_LINKS] += 1
        elif not is_image_name(name):
            skipped[kinds.get_file_kind(name)] += 1
        else:
            yield {
                "path": f"{archive.path}/{name}",
                "size": member.file_size,
                "version": make_member_version(archive.version, make_zip_locator(member)),
                "archive": archive.path,
                "offset": member.header_offset,
            }


def _read_members(archive: Archive) -> dict[str, zipfile.ZipInfo]:
    """Return the members by name. Of two with one name the later counts, as on extraction."""
    stream = ArchiveStream(archive.file, archive.version)
    with stream.raise_storage_errors():
        try:
            with zipfile.ZipFile(stream) as zip_file:
                return {_decode_name(member): member for member in zip_file.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise UserError(f"{archive.file}: not a whole zip file ({error})") from error


def _decode_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 without the flag, which `zipfile` reads as CP437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")
