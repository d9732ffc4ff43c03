"""Images named by a manifest: a user's table of URIs, whose other columns are copied to the output."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Self, override

import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.output.tables import cast_to_schema
from jobs.sources.columns import make_output_names
from jobs.sources.files import LISTING_BATCH_SIZE, LISTING_SCHEMA, FileSelector, has_extension
from jobs.sources.lookup import FileVersion, VersionLookup, is_local_url, is_web_url
from jobs.sources.manifest_readers import MANIFEST_SUFFIXES, read_manifest_file
from jobs.sources.members.locators import ImageEntry
from jobs.sources.settings import SourceSettings
from jobs.sources.source import ImageSource
from prototypes.images.content import ImageContent
from prototypes.storage import (
    OperationTimeoutError,
    StoragePath,
    StorageUnavailableError,
    list_name_variants,
    redact_credentials,
)
from prototypes.storage.listing import Listing

_CELL_HASH_LENGTH = 16  # Hexadecimal digits.


class ManifestSource(ImageSource):
    """Images named by the rows of Parquet, CSV or text files.

    The `path` of an entry is the manifest's cell: a URL, an absolute path, or a path relative to `files.root`.
    `columns` are the manifest's other columns.
    """

    @staticmethod
    @override
    def is_source_file(path: str) -> bool:
        return has_extension(path, MANIFEST_SUFFIXES)

    @classmethod
    @override
    def from_files(cls, files: FileSelector, settings: SourceSettings) -> Self | None:
        """Create a source with the columns of the first manifest in `files`, or return None if none has a row."""
        tables = _read_manifests(files.root, files.list_files(cls.is_source_file), settings.uri_column)
        first_table = next(filter(len, tables), None)
        if first_table is None:
            return None
        return cls(files, settings, columns=tuple(first_table.schema)[len(LISTING_SCHEMA) :])

    @override
    def _list_entries(
        self, listing: Listing, index_directory: StoragePath, connect: Callable[[], object]
    ) -> Iterator[pa.Table]:
        """Yield the rows of the manifests, with the size and the version of each image whose store reports them."""
        root = self.files.root
        row_count = 0
        with closing(VersionLookup(self.settings)) as lookup:
            for table in _read_manifests(root, listing, self.settings.uri_column):
                candidates = [_list_candidate_urls(root.url, path) for path in table["path"].to_pylist()]
                if self.settings.limit and row_count >= LISTING_BATCH_SIZE:
                    # A sample of a large manifest must start quickly, so no further remote images are looked up.
                    candidates = [[url for url in urls if is_local_url(url)] for urls in candidates]
                row_count += len(table)
                matches = _find_existing_urls(candidates, lookup)
                yield _add_file_versions(table, [match[1] if match else None for match in matches])

    @override
    def _make_uris(self, entries: pa.Table, root_url: str) -> list[str]:
        """Return the candidate URL that exists, or else the literal one. Only ambiguous paths are looked up."""
        candidates = [_list_candidate_urls(self.files.root.url, path) for path in entries["path"].to_pylist()]
        with closing(VersionLookup(self.settings)) as lookup:
            matches = _find_existing_urls([urls if len(urls) > 1 else [] for urls in candidates], lookup)
        return [match[0] if match else urls[0] for match, urls in zip(matches, candidates, strict=True)]

    @override
    def _read_entry(self, entry: ImageEntry) -> ImageContent:
        errors = []
        for url in _list_candidate_urls(self.files.root.url, entry["path"]):
            try:
                return self._read_whole_file(url, entry["size"])
            except StorageUnavailableError, OperationTimeoutError:
                raise
            except UserError as error:  # A store may deny or reject a key that does not exist.
                errors.append(error)
        raise errors[0]


def _read_manifests(root: StoragePath, manifests: Listing, uri_column: str | None) -> Iterator[pa.Table]:
    """Yield the rows of manifests in batches, without accessing the images.

    Args:
        root: The directory to which the paths of `manifests` are relative.
        manifests: The manifest files.
        uri_column: The column that names the images. None detects it.

    Yields:
        Tables with the columns of `LISTING_SCHEMA`, then the manifest's other columns. `version` is a hash of those.

    Raises:
        UserError: A manifest is malformed or holds credentials, or two manifests have different columns.
    """
    schema = None
    for name, _ in manifests:
        file = root / name
        for uris, other_columns in read_manifest_file(file, uri_column):
            table = _make_table(file, uris, other_columns)
            schema = schema or table.schema
            if not table.schema.equals(schema):
                raise UserError(f"{file}: its columns differ from those of the manifest before it")
            yield table


def _add_file_versions(table: pa.Table, file_versions: Sequence[FileVersion | None]) -> pa.Table:
    """Fill the `size` column of `table`, and append to the cell hashes in `version`, from one item per row."""
    sizes = [file.size if file else None for file in file_versions]
    versions = [
        f"{cell_hash}+{file.version}" if file else cell_hash
        for cell_hash, file in zip(table["version"].to_pylist(), file_versions, strict=True)
    ]
    for name, values in (("size", sizes), ("version", versions)):
        field = LISTING_SCHEMA.field(name)
        table = table.set_column(LISTING_SCHEMA.names.index(name), field, pa.array(values, field.type))
    return table


def _list_candidate_urls(root_url: str, path: str) -> list[str]:
    """Return the URLs that `path`, from a manifest in the directory `root_url`, may denote, the literal one first."""
    is_absolute = "://" in path or os.path.isabs(path)
    variants = [path] if is_web_url(path) else list_name_variants(path)
    if is_absolute:
        return variants
    if is_web_url(root_url):
        variants = [path.replace("\\", "/")]
    urls = [f"{root_url.rstrip('/')}/{variant}" for variant in variants]
    if "://" in root_url and not is_web_url(root_url):  # An object store does not resolve `.` and `..`.
        scheme = root_url.partition("://")[0]
        urls += [f"{scheme}://{posixpath.normpath(url.partition('://')[2])}" for url in urls if "./" in url]
    return list(dict.fromkeys(urls))


def _find_existing_urls(
    candidates: Sequence[Sequence[str]], lookup: VersionLookup
) -> list[tuple[str, FileVersion] | None]:
    """Return the first URL of each list that exists, with its version."""
    versions = lookup.find_versions(urls[0] for urls in candidates if urls)
    alternatives = [url for urls in candidates if urls and urls[0] not in versions for url in urls[1:]]
    versions |= lookup.find_versions(alternatives)
    return [next(((url, versions[url]) for url in urls if url in versions), None) for urls in candidates]


def _make_table(file: StoragePath, uris: pa.Array, other_columns: pa.Table) -> pa.Table:
    """Convert a batch of the manifest `file` to a table of `_read_manifests`, without its blank rows."""
    names = make_output_names(other_columns.column_names, file)
    has_uri = pc.fill_null(pc.not_equal(uris, ""), False)  # Other rows are blank.
    paths = uris.filter(has_uri)
    if names:
        other_columns = other_columns.rename_columns(names).filter(has_uri)
    for path in paths.to_pylist():
        _check_uri(path, file)
    rows = zip(*(column.to_pylist() for column in other_columns.columns), strict=True)
    cell_hashes = [hashlib.sha256(repr(row).encode()).hexdigest()[:_CELL_HASH_LENGTH] for row in rows]
    if not names:
        cell_hashes = [""] * len(paths)
    table = cast_to_schema(pa.table({"path": paths, "version": pa.array(cell_hashes, pa.string())}), LISTING_SCHEMA)
    for field, values in zip(other_columns.schema, other_columns.columns, strict=True):
        table = table.append_column(field, values)
    return table


def _check_uri(uri: str, file: StoragePath) -> None:
    if "\0" in uri:
        raise UserError(f"{file}: damaged: a URI holds a null character")
    if ("@" in uri or "?" in uri) and not uri.startswith("file://") and redact_credentials(uri) != uri:
        raise UserError(
            f"{file}: {redact_credentials(uri)} holds credentials, which the output would store; use s3:// URIs"
        )
