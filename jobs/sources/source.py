"""The interface of an image collection: list its images, name them by URI, and read them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import pyarrow as pa

from devit_model.errors import UserError
from jobs.sources.files import FileSelector
from jobs.sources.members.locators import ImageEntry, make_member_uri
from jobs.sources.members.reader import MemberReader
from jobs.sources.members.stream import extend_timeout
from jobs.sources.settings import SourceSettings, locate_file
from jobs.sources.skipped import UNREADABLE_DIRECTORIES
from prototypes.images.content import ImageContent, read_image_content
from prototypes.storage import StoragePath, redact_credentials
from prototypes.storage.listing import Listing

_MAX_FILE_GIB = 4  # Larger than an uncompressed image at the decoder's pixel limit.


@dataclass(frozen=True)
class ImageSource(ABC):
    """A collection of images. It is picklable, so workers can read from it.

    To support another storage format, implement the abstract methods and add the subclass to `factory.py`.
    Override `_make_uris` and `_read_entry` too if an image is neither a file nor in an archive.

    Attributes:
        files: Selects the source files: images, videos, archives or manifests.
        settings: Timeouts and S3 options.
        columns: The columns that a listing has after those of `LISTING_SCHEMA`.
        skipped: The number of files, directories and archive members that the latest listing skipped, by reason.
    """

    files: FileSelector
    settings: SourceSettings
    columns: tuple[pa.Field, ...] = ()
    skipped: Counter[str] = field(default_factory=Counter, compare=False)
    _members: MemberReader = field(default_factory=MemberReader, compare=False, repr=False)

    @staticmethod
    @abstractmethod
    def is_source_file(path: str) -> bool:
        """Return whether the relative `path`, or a pattern, has the extension of this type's source files."""

    @classmethod
    def from_files(cls, files: FileSelector, settings: SourceSettings) -> Self | None:
        """Create a source with `settings`, or return None if `files` selects no source file of this type."""
        return cls(files, settings) if any(files.list_files(cls.is_source_file)) else None

    def list_images(self, index_directory: StoragePath, connect: Callable[[], object]) -> Iterator[pa.Table]:
        """List the images, and count in `skipped` what is left out.

        Args:
            index_directory: Caches the indexes of archives between runs.
            connect: Connects to Ray. It is called only if several large archives must be indexed.

        Yields:
            Tables with the columns of `LISTING_SCHEMA`, followed by `columns`.

        Raises:
            UserError: The collection cannot be listed, or `settings.prune` is set and a subdirectory is unreadable.
        """
        self.skipped.clear()
        listing = self.files.list_files(self.is_source_file, self.skipped, warn=True)
        yield from self._list_entries(listing, index_directory, connect)
        unreadable_count = self.skipped[UNREADABLE_DIRECTORIES]
        if self.settings.prune and unreadable_count:
            raise UserError(
                f"{self.files}: --prune would drop the rows of unreadable directories ({unreadable_count:,}); "
                "make them readable, or run without --prune"
            )

    def get_uris(self, entries: pa.Table) -> pa.Array:
        """Return the URI, without credentials, of each row of `entries`, which has `path` and `archive` columns."""
        root_url = self.files.root.url.rstrip("/")
        public_root_url = redact_credentials(root_url)
        uris = self._make_uris(entries, root_url)
        if public_root_url != root_url:
            uris = [uri.replace(root_url, public_root_url) for uri in uris]
        return pa.array(uris, pa.string())

    def read_image(self, entry: ImageEntry) -> ImageContent:
        """Read one image, from any thread. Any order works; that of the listing is the fastest.

        Error messages omit the image's name, so that equal failures can be counted.

        Args:
            entry: A row of a table from `list_images`.

        Returns:
            An image file's content. For a video frame it is a binary PPM file: a header, then the raw RGB pixels.
            For a TIFF beyond the decoder's limits it is a `LargeRaster`. `decode_image` accepts each.

        Raises:
            ImageError: The archive was read, but the member, row or frame in it is damaged.
            PathNotFoundError: The image does not exist.
            OperationTimeoutError: One attempt exceeded `settings.image_timeout`, extended for the image's size.
            StorageUnavailableError: Transient errors continued for `settings.retry_timeout` seconds.
            UserError: The image cannot be read for another reason.
        """
        if entry["archive"] and (entry["size"] or 0) > _MAX_FILE_GIB * 2**30:
            raise UserError(f"larger than the limit of {_MAX_FILE_GIB} GiB")
        return self._read_entry(entry)

    @abstractmethod
    def _list_entries(
        self, listing: Listing, index_directory: StoragePath, connect: Callable[[], object]
    ) -> Iterator[pa.Table]:
        """Yield the tables of `list_images` for the source files in `listing`."""

    # The next two methods follow the locator of an entry: a file, or an image in an archive. They accept both,
    # because an output's manifest keeps the entries of earlier runs, which may have detected another source type.

    def _make_uris(self, entries: pa.Table, root_url: str) -> list[str]:
        """Return the URI of each row of `entries`. `root_url` is the URL of `files.root` with no trailing slash."""
        return [
            make_member_uri(path[len(archive) + 1 :], f"{root_url}/{archive}") if archive else f"{root_url}/{path}"
            for path, archive in zip(entries["path"].to_pylist(), entries["archive"].to_pylist(), strict=True)
        ]

    def _read_entry(self, entry: ImageEntry) -> ImageContent:
        """Return the encoded image of `entry`, and raise the errors of `read_image`."""
        if not entry["archive"]:
            return self._read_whole_file((self.files.root / entry["path"]).url, entry["size"])
        read = partial(self._members.read_member, entry=entry)
        return self._read_url((self.files.root / entry["archive"]).url, read)

    def _read_url(self, url: str, read: Callable[[StoragePath], ImageContent]) -> ImageContent:
        """Call `read` on the file `url` with `settings.image_timeout`, and strip its name from errors."""
        file = replace(locate_file(url, self.settings), timeout_seconds=self.settings.image_timeout)
        try:
            return read(file)
        except UserError as error:
            raise type(error)(str(error).removeprefix(f"{file}: ")) from error
        except ValueError as error:
            raise UserError(f"not a valid URL: {redact_credentials(str(error))}") from error

    def _read_whole_file(self, url: str, listed_size: int | None) -> ImageContent:
        """Read the file `url`, which had `listed_size` bytes when it was listed."""

        def read_regular_file(file: StoragePath) -> ImageContent:
            # A FIFO would block, and a device might never end. Both have size 0.
            if file.is_local and not listed_size and file.get_details()["type"] not in ("file", "directory"):
                raise UserError("not a regular file")
            return read_image_content(extend_timeout(file, listed_size or 0), listed_size)

        return self._read_url(url, read_regular_file)
