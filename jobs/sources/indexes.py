"""List the images inside archives. Each version of a file is indexed once, and the index is kept in the output."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any

import pyarrow as pa

from jobs.output.tables import cast_to_schema, read_parquet, to_parquet
from jobs.sources.concurrency import map_concurrently
from jobs.sources.files import LISTING_BATCH_SIZE, LISTING_SCHEMA
from prototypes.storage import StoragePath, get_file_version

log = logging.getLogger("devit")

_INDEX_FORMAT_VERSION = 2  # Part of the name of an index file, so that an index in another format is rebuilt.
_SKIPPED_KEY = b"devit.skipped"
_ARCHIVES_PER_BATCH = 1000
_THREAD_COUNT = 8
_MAX_LOCAL_BYTES = 2**30  # Archives of a larger total size are indexed in Ray tasks.


@dataclass(frozen=True)
class Archive:
    """A file that contains images.

    Attributes:
        file: Its location.
        path: Its path, relative to the root of the collection.
        version: From `get_file_version`.
        size: In bytes.
    """

    file: StoragePath
    path: str
    version: str
    size: int


@dataclass(frozen=True)
class ArchiveIndex:
    """The content of an archive.

    Attributes:
        entries: One row for each image, with columns of `LISTING_SCHEMA` and any others.
        skipped: The number of other members, by kind.
        is_final: If false, the index is not stored, so the next run reads the archive again.
    """

    entries: pa.Table
    skipped: Counter[str] = field(default_factory=Counter)
    is_final: bool = True


@dataclass
class IndexCache:
    """The indexes of one type of archive.

    Attributes:
        directory: Stores the index files.
        connect: Connects to Ray.
        skipped: Incremented by the counts of each listed index.
        build_index: Reads an archive. It must be picklable.
        options: The values, besides the archive, on which the result of `build_index` depends.
    """

    directory: StoragePath
    connect: Callable[[], object]
    skipped: Counter[str]
    build_index: Callable[[Archive], ArchiveIndex]
    options: tuple[object, ...] = ()

    def list_entries(
        self, root: StoragePath, listing: Iterable[tuple[str, Mapping[str, Any]]]
    ) -> Iterator[tuple[Archive, pa.Table]]:
        """Yield each archive of `listing`, whose paths are relative to `root`, with its entries.

        Raises:
            UserError: From `build_index`.
        """
        for batch in batched(listing, _ARCHIVES_PER_BATCH, strict=False):
            archives = [Archive(root / path, path, get_file_version(info), info["size"] or 0) for path, info in batch]
            new_archives = [archive for archive in archives if self._get_file(archive).name not in self._stored_names]
            byte_count = sum(archive.size for archive in new_archives)
            if byte_count > _MAX_LOCAL_BYTES:
                log.warning(f"Indexing {len(new_archives):,} files ({byte_count / 2**30:,.1f} GiB)")
                if len(new_archives) > 1:
                    self._index_on_cluster(new_archives)
            for archive, index in map_concurrently(self._load_index, archives, _THREAD_COUNT):
                self.skipped.update(index.skipped)
                yield archive, index.entries

    @cached_property
    def _stored_names(self) -> set[str]:
        return set(self.directory.list_files())

    def _get_file(self, archive: Archive) -> StoragePath:
        key = repr((archive.path, archive.version, _INDEX_FORMAT_VERSION, *self.options))
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.parquet"

    def _index_on_cluster(self, archives: Sequence[Archive]) -> None:
        import ray

        self.connect()
        store_index = ray.remote(_store_index)
        files = [self._get_file(archive) for archive in archives]
        tasks = [store_index.remote(self.build_index, *pair) for pair in zip(archives, files, strict=True)]
        try:
            are_stored = ray.get(tasks)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        self._stored_names.update(file.name for file, is_stored in zip(files, are_stored, strict=True) if is_stored)

    def _load_index(self, archive: Archive) -> tuple[Archive, ArchiveIndex]:
        file = self._get_file(archive)
        if file.name in self._stored_names:
            table = read_parquet(file)
            skipped = Counter(json.loads(table.schema.metadata[_SKIPPED_KEY]))
            return archive, ArchiveIndex(table.replace_schema_metadata(), skipped)
        index = self.build_index(archive)
        _write_index(index, file)
        return archive, index


def merge_tables(tables: Iterable[pa.Table], columns: Sequence[pa.Field] = ()) -> Iterator[pa.Table]:
    """Cast `tables` to `LISTING_SCHEMA` and `columns`, and merge small ones: planning has a cost per table."""
    schema = pa.schema([*LISTING_SCHEMA, *columns])
    batch = []
    row_count = 0
    for table in tables:
        batch.append(cast_to_schema(table, schema))
        row_count += len(table)
        if row_count >= LISTING_BATCH_SIZE or len(batch) >= _ARCHIVES_PER_BATCH:
            yield pa.concat_tables(batch).combine_chunks()
            batch = []
            row_count = 0
    if batch:
        yield pa.concat_tables(batch).combine_chunks()


def _store_index(build_index: Callable[[Archive], ArchiveIndex], archive: Archive, file: StoragePath) -> bool:
    """Index `archive`, and return whether the index was written to `file`."""
    index = build_index(archive)
    _write_index(index, file)
    return index.is_final


def _write_index(index: ArchiveIndex, file: StoragePath) -> None:
    if index.is_final:
        file.write(to_parquet(index.entries.replace_schema_metadata({_SKIPPED_KEY: json.dumps(index.skipped)})))
