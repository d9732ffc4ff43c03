"""Detect the type of an image collection, and open it."""

from collections.abc import Callable
from dataclasses import replace

from jobs.sources.directory import DirectorySource
from jobs.sources.files import FileSelector, make_no_images_error
from jobs.sources.manifest import ManifestSource
from jobs.sources.parquet import ParquetSource
from jobs.sources.settings import SourceSettings, apply_s3_options
from jobs.sources.source import ImageSource
from jobs.sources.tar import TarSource
from jobs.sources.video import is_video_name
from jobs.sources.zip import ZipSource
from prototypes.images.decoding import is_image_name
from prototypes.storage import StoragePath

# The types that the extension of a file name or a pattern may denote. A Parquet file without images is a manifest.
SOURCE_TYPES: tuple[type[ImageSource], ...] = (DirectorySource, TarSource, ZipSource, ParquetSource, ManifestSource)
# The type of a directory, by the files below it, in order of precedence. A manifest must be named.
_DIRECTORY_TYPES: tuple[tuple[Callable[[str], bool], type[ImageSource]], ...] = (
    (is_image_name, DirectorySource),
    (TarSource.is_source_file, TarSource),
    (is_video_name, DirectorySource),
    (ZipSource.is_source_file, ZipSource),
    (ParquetSource.is_source_file, ParquetSource),
)


def open_image_source(
    images: StoragePath, settings: SourceSettings, output_directory: StoragePath | None = None
) -> ImageSource:
    """Open a collection. Its type follows from the extension of `images`, or else from the files below it.

    The detection uses the short retry timeout of `images`, so that a wrong URL fails early.

    Args:
        images: A directory, a pattern, an image, a video, a tar, zip or Parquet file, or a manifest.
        settings: Timeouts and S3 options.
        output_directory: Excluded from the collection.

    Returns:
        A source that retries transient errors for `settings.retry_timeout` seconds.

    Raises:
        UserError: `images` is missing or unreadable, or contains no images.
    """
    files = FileSelector.from_path(apply_s3_options(images, settings), output_directory)
    for source_type in _list_candidate_types(files, settings):
        if source := source_type.from_files(files, settings):
            return replace(source, files=files.with_retry_timeout(settings.retry_timeout))
    raise make_no_images_error(files)


def _list_candidate_types(files: FileSelector, settings: SourceSettings) -> list[type[ImageSource]]:
    """List the source types to try for `files`. The listing stops at the first image file."""
    name = files.file_name or files.pattern or ""
    if named_types := [source_type for source_type in SOURCE_TYPES if source_type.is_source_file(name)]:
        return named_types
    if settings.image_column:
        return [ParquetSource]
    rules = [rule for rule in _DIRECTORY_TYPES if settings.fps or rule[0] is not is_video_name]
    rule_indices: set[int] = set()
    for path, _ in files.list_files():
        rule_indices.update(index for index, (is_match, _) in enumerate(rules) if is_match(path))
        if 0 in rule_indices:
            break
    return [rules[index][1] for index in sorted(rule_indices)]
