"""Select the files of a collection: one file, all files below a directory, or those that match a pattern."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import pyarrow as pa
from fsspec.utils import glob_translate

import jobs.sources.skipped as kinds
from devit_model.errors import UserError
from jobs.output.tables import MANIFEST_SCHEMA
from jobs.sources.output_filter import OutputDirectoryFilter
from prototypes.storage import PathNotFoundError, StoragePath, is_system_directory
from prototypes.storage.listing import DirectoryFilter, Listing

log = logging.getLogger("devit")

LISTING_SCHEMA = pa.schema(field for field in MANIFEST_SCHEMA if field.name not in ("image_id", "uri", "shard"))
LISTING_BATCH_SIZE = 10_000  # Rows of a listing that are in memory at a time.
_WILDCARD = re.compile(r"[*?\[]")
_MAX_WARNINGS_PER_KIND = 5
_UNSUPPORTED_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
_KINDS_THAT_HIDE_IMAGES = (kinds.UNREADABLE_DIRECTORIES, kinds.OUTPUT_DIRECTORIES, kinds.NON_UTF8_NAMES)


@dataclass(frozen=True)
class FileSelector:
    """Selects one file, all files below a directory, or those that match a pattern.

    Attributes:
        root: The directory to which the selected paths are relative.
        file_name: If set, only this file in `root` is selected.
        pattern: If set, a glob pattern relative to `root`. A directory that matches selects all files below it.
        excluded_directory: A directory that is not listed: the job's output.
    """

    root: StoragePath
    file_name: str | None = None
    pattern: str | None = None
    excluded_directory: StoragePath | None = None

    @classmethod
    def from_path(cls, path: StoragePath, excluded_directory: StoragePath | None = None) -> FileSelector:
        """Parse the path of a collection.

        Args:
            path: A file, a directory or a glob pattern. If it exists, wildcard characters in it are literal.
            excluded_directory: A directory that is not listed.

        Raises:
            UserError: `path`, or the directory before its first wildcard, does not exist.
        """
        try:
            if path.is_directory():
                return cls(path, excluded_directory=excluded_directory)
            return cls(path.parent, file_name=path.name)
        except PathNotFoundError:
            if not _WILDCARD.search(path.url):
                raise
        root = path.parent
        while _WILDCARD.search(root.url) and ("*" in root.url or not root.exists()):
            root = root.parent
        if root.url.endswith(":"):
            raise UserError(f"{path}: a bucket's name cannot be a pattern")
        root.get_details()  # Raises if the directory is missing.
        return cls(root, pattern=path.url.removeprefix(root.url).lstrip("/"), excluded_directory=excluded_directory)

    def __str__(self) -> str:
        return str(self.root / (self.file_name or self.pattern or ""))

    def list_files(
        self, is_selected: Callable[[str], bool] = bool, skipped: Counter[str] | None = None, warn: bool = False
    ) -> Listing:
        """Stream the relative path and the details of each selected file.

        Args:
            is_selected: Receives the relative path of a file.
            skipped: Incremented by kind for each other file, and for each directory that is not listed.
            warn: Whether to log the names of skipped items that may be images.
        """
        listing_pass = _ListingPass(self, Counter() if skipped is None else skipped, warn)
        for path, details in listing_pass.list_files():
            if not is_selected(path):
                listing_pass.skipped[kinds.get_file_kind(path)] += 1
            elif escape_non_utf8(path) != path:
                listing_pass.record_skipped(
                    kinds.NON_UTF8_NAMES, f"{self.root / path}: the name is not UTF-8; rename the file"
                )
            else:
                yield path, details

    def with_retry_timeout(self, seconds: float) -> FileSelector:
        """Return a copy that retries transient storage errors for `seconds`."""
        return replace(self, root=replace(self.root, retry_timeout_seconds=seconds))


def make_no_images_error(files: FileSelector) -> UserError:
    """List `files` again, and return an error that explains why it selects no images."""
    skipped: Counter[str] = Counter()
    other_path = next((path for path, _ in files.list_files(skipped=skipped)), None)
    if counts := [f"{kind}: {skipped[kind]:,}" for kind in _KINDS_THAT_HIDE_IMAGES if skipped[kind]]:
        return UserError(f"{files}: holds no images, except perhaps in what is skipped ({'; '.join(counts)})")
    if files.pattern and other_path is None:
        return UserError(f"{files}: matches nothing")
    if other_path and other_path.lower().endswith(_UNSUPPORTED_ARCHIVE_SUFFIXES):
        return UserError(f"{files}: holds no images; unpack {other_path}, since only .zip and .tar files are read")
    if other_path and not files.file_name:
        return UserError(f"{files}: holds no images, only other files such as {other_path}")
    return UserError(f"{files}: holds no images")


def has_extension(path: str, extensions: tuple[str, ...]) -> bool:
    """Return whether the file `path` is not hidden and ends with one of the lowercase `extensions`."""
    return path.lower().endswith(extensions) and not path.rpartition("/")[2].startswith(".")


def escape_non_utf8(name: str) -> str:
    r"""Return `name` with each byte that is not UTF-8 written as `\xNN`. Parquet cannot store such bytes as text."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class _ListingPass(DirectoryFilter):
    """One pass over the files of a `FileSelector`, which counts in `skipped` the directories that it excludes."""

    def __init__(self, files: FileSelector, skipped: Counter[str], warn: bool) -> None:
        self.skipped = skipped
        self._files = files
        self._warn = warn
        self._pattern_parts = files.pattern.split("/") if files.pattern else []

    def list_files(self) -> Listing:
        files = self._files
        if files.file_name:
            yield files.file_name, (files.root / files.file_name).get_details()
            return
        matches_pattern = self._compile_pattern()
        listing = files.root.walk(_WILDCARD.split(files.pattern or "")[0].partition("/")[0], self)
        if not files.root.is_local:
            listing = self._filter_directories(listing)
        for path, details in OutputDirectoryFilter(files.root, listing, self._record_output_directory):
            if matches_pattern(path):
                yield path, details

    def should_enter(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        if not self._may_match_pattern(path) or self._files.root / path == self._files.excluded_directory:
            return False
        if name.startswith(".") or is_system_directory(name):
            self.skipped[kinds.HIDDEN_DIRECTORIES if name.startswith(".") else kinds.SYSTEM_DIRECTORIES] += 1
            return False
        return True

    def handle_unreadable(self, path: str, error: UserError) -> None:
        self.record_skipped(kinds.UNREADABLE_DIRECTORIES, str(error))

    def record_skipped(self, kind: str, message: str) -> None:
        """Count a skipped item under `kind`, and log `message` for the first few."""
        self.skipped[kind] += 1
        if self._warn and self.skipped[kind] <= _MAX_WARNINGS_PER_KIND:
            log.warning(f"Skipped {escape_non_utf8(message)}")

    def _record_output_directory(self, path: str) -> None:
        self.record_skipped(kinds.OUTPUT_DIRECTORIES, f"{self._files.root / path}: devit wrote it")

    def _filter_directories(self, listing: Listing) -> Listing:
        """Apply `should_enter` to the flat listing of a store, once for each directory."""
        entered_prefix = ""
        excluded_prefix = None
        for path, details in listing:
            if excluded_prefix and path.startswith(excluded_prefix):
                continue
            excluded_prefix = None
            if path[: path.rfind("/") + 1] != entered_prefix:
                directories = (path[: separator.start()] for separator in re.finditer("/", path))
                excluded_prefix = next((f"{name}/" for name in directories if not self.should_enter(name)), None)
            if excluded_prefix is None:
                entered_prefix = path[: path.rfind("/") + 1]
                yield path, details

    def _compile_pattern(self) -> Callable[[str], object]:
        """Return a predicate on relative file paths. A directory that matches selects all files below it."""
        pattern = self._files.pattern
        if not pattern:
            return bool
        try:
            return re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}").match
        except (ValueError, re.error) as error:
            raise UserError(f"{self._files}: not a valid pattern: {error}") from error

    def _may_match_pattern(self, directory: str) -> bool:
        for name, pattern_part in zip(directory.split("/"), self._pattern_parts, strict=False):
            if pattern_part == "**":
                return True
            if not fnmatchcase(name, pattern_part):
                return False
        return True
