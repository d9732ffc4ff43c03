"""Image files and videos below a directory, or those that match a pattern."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from typing import override

import pyarrow as pa

from jobs.sources.files import LISTING_BATCH_SIZE, LISTING_SCHEMA, FileSelector, make_no_images_error
from jobs.sources.indexes import IndexCache, merge_tables
from jobs.sources.skipped import get_file_kind
from jobs.sources.source import ImageSource
from jobs.sources.video import is_video_name, sample_frames
from prototypes.images.decoding import is_image_name
from prototypes.storage import StoragePath, get_file_version
from prototypes.storage.listing import Listing


class DirectorySource(ImageSource):
    """Image files, and the frames of the videos among them. The `path` of an entry is relative to `files.root`."""

    @staticmethod
    @override
    def is_source_file(path: str) -> bool:
        return is_image_name(path) or is_video_name(path)

    @override
    def _list_entries(
        self, listing: Listing, index_directory: StoragePath, connect: Callable[[], object]
    ) -> Iterator[pa.Table]:
        fps = self.settings.fps
        index_video = partial(sample_frames, fps=fps, keep_going=self.settings.keep_going)
        indexes = IndexCache(index_directory, connect, self.skipped, index_video, (float(fps),))
        for batch in batched(listing, LISTING_BATCH_SIZE, strict=False):
            rows = []
            videos = []
            for path, details in batch:
                if not is_video_name(path):
                    rows.append({"path": path, "size": details["size"], "version": get_file_version(details)})
                elif fps:
                    videos.append((path, details))
                else:
                    self.skipped[get_file_kind(path)] += 1
            yield pa.Table.from_pylist(rows, LISTING_SCHEMA)
            yield from merge_tables(table for _, table in indexes.list_entries(self.files.root, videos))


def list_image_paths(images: StoragePath) -> tuple[StoragePath, list[str]]:
    """List a collection of image files whose paths fit in memory.

    Args:
        images: A directory, a pattern or an image.

    Returns:
        The directory to which the paths are relative, and the paths.

    Raises:
        UserError: `images` contains no images.
    """
    files = FileSelector.from_path(images)
    paths = [path for path, _ in files.list_files(is_image_name, warn=True)]
    if not paths:
        raise make_no_images_error(files)
    return files.root, paths
