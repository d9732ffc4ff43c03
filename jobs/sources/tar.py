"""WebDataset shards. Each tar file is indexed once; its images are then read by their byte ranges."""

import posixpath
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import override

import pyarrow as pa

import jobs.sources.skipped as kinds
from devit_model.errors import UserError
from jobs.sources.files import LISTING_SCHEMA, escape_non_utf8
from jobs.sources.indexes import Archive, ArchiveIndex, IndexCache, merge_tables
from jobs.sources.members.locators import get_archive_format
from jobs.sources.source import ImageSource
from prototypes.images.decoding import is_image_name
from prototypes.storage import StoragePath, is_system_path
from prototypes.storage.listing import Listing

_MAX_LINK_DEPTH = 40


class TarSource(ImageSource):
    """Images in uncompressed tar files. The `path` of an entry is `ARCHIVE/MEMBER`."""

    @staticmethod
    @override
    def is_source_file(path: str) -> bool:
        return get_archive_format(path) == "tar"

    @override
    def _list_entries(
        self, listing: Listing, index_directory: StoragePath, connect: Callable[[], object]
    ) -> Iterator[pa.Table]:
        """An unreadable, truncated or compressed archive raises `UserError`."""
        indexes = IndexCache(index_directory, connect, self.skipped, _index_tar)
        yield from merge_tables(table for _, table in indexes.list_entries(self.files.root, listing))


def _index_tar(archive: Archive) -> ArchiveIndex:
    members = _read_members(archive.file)
    rows = []
    skipped: Counter[str] = Counter()
    for name, member in members.items():
        target = _resolve_symlinks(name, members)
        if member.isdir():
            continue
        if is_system_path(name):
            skipped[kinds.HIDDEN_FILES] += 1
        elif target is None or target.isdir() or target.islnk():
            skipped[kinds.UNRESOLVED_LINKS] += 1
        elif not is_image_name(name):
            skipped[kinds.get_file_kind(name)] += 1
        elif not target.isfile() or target.issparse():  # The content is not one range of the archive.
            skipped[kinds.SPECIAL_MEMBERS] += 1
        else:
            path = f"{archive.path}/{escape_non_utf8(name)}"
            byte_range = {"archive": archive.path, "offset": target.offset_data, "size": target.size}
            rows.append({"path": path, "version": archive.version, **byte_range})
    return ArchiveIndex(pa.Table.from_pylist(rows, LISTING_SCHEMA), skipped)


def _read_members(file: StoragePath) -> dict[str, tarfile.TarInfo]:
    """Return the members by name, as extraction would leave them. A hard link maps to the member with its content."""
    members: dict[str, tarfile.TarInfo] = {}
    try:
        with file.open() as stream, tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
            for member in archive:
                content = members.get(_strip_root(member.linkname), member) if member.islnk() else member
                members[_strip_root(member.name)] = content
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end.
                raise tarfile.ReadError(f"no valid header at byte {archive.offset}")
    except tarfile.TarError as error:
        raise UserError(f"{file}: not a whole, uncompressed tar file ({error})") from error
    return members


def _resolve_symlinks(name: str, members: Mapping[str, tarfile.TarInfo]) -> tarfile.TarInfo | None:
    """Return the member that `name` refers to, or None for a loop or a target outside the archive."""
    for _ in range(_MAX_LINK_DEPTH):
        member = members.get(name)
        if member is None or not member.issym():
            return member
        name = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
    return None


def _strip_root(name: str) -> str:
    return name.removeprefix("./").lstrip("/")
