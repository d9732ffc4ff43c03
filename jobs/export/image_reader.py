"""Locate the images of a run, and read them again, verified against the SHA-256 that the run recorded."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from devit_model.errors import UserError
from jobs.export.archive_reader import ArchiveReader
from jobs.output.directory import OutputDirectory
from jobs.sources.lookup import is_web_url
from jobs.sources.members.locators import make_member_uri, split_member_uri
from prototypes.images.content import ImageContent, compute_content_sha256, read_image_content
from prototypes.storage import PathNotFoundError, StoragePath, list_name_variants

log = logging.getLogger("devit")

SOURCE_COLUMNS = ("image_id", "uri", "path", "sha256", "width", "height")


@dataclass(frozen=True)
class SourceImage:
    """An image that a run labeled."""

    image_id: int
    file: StoragePath
    archive: StoragePath | None  # The tar, zip or Parquet file, or the video, that contains it.
    sha256: str | None
    size: tuple[int, int]  # Width and height, upright.

    def check_size(self, size: tuple[int, int]) -> None:
        """Raise `UserError` if `size` is not the size that the run recorded."""
        if size != self.size:
            raise UserError(
                f"{self.file}: is {size[0]}×{size[1]}, but was labeled as {self.size[0]}×{self.size[1]}; "
                "run `devit label` again"
            )


class ImageReader:
    """Reads the images of a run.

    Args:
        output: The run.
        images_prefix: The directory to which the collection has moved, if it has.
    """

    def __init__(self, output: OutputDirectory, images_prefix: str | None) -> None:
        self._root = StoragePath.from_url(images_prefix) if images_prefix else None
        self._archives = ArchiveReader(output)
        self._has_warned = False

    def locate_image(self, row: Mapping[str, Any]) -> SourceImage:
        """Return the image of `row`, which has the `SOURCE_COLUMNS`."""
        path = row["path"]
        member_and_url = split_member_uri(row["uri"], path)
        archive = None
        if member_and_url:
            member, url = member_and_url
            archive = self._relocate_file(url, path.removesuffix(f"/{member}"))
            file = StoragePath(make_member_uri(member, archive.url))
        else:
            file = self._relocate_file(row["uri"], path)
        return SourceImage(row["image_id"], file, archive, row["sha256"], (row["width"], row["height"]))

    def read_image(self, image: SourceImage) -> ImageContent:
        """Read the bytes that were labeled.

        Args:
            image: A result of `locate_image`.

        Returns:
            An image file's content. For a video frame it is a binary PPM file.

        Raises:
            UserError: The file is missing, or its SHA-256 differs from the row's.
        """
        data: ImageContent
        try:
            if image.archive:
                data = self._archives.read_image(image.archive, image.image_id)
            else:
                data = read_image_content(image.file)
        except PathNotFoundError as error:
            raise UserError(f"{error}; if the images have moved, name their directory with --images") from error
        if image.sha256 and compute_content_sha256(data) != image.sha256:
            # Another version of FFmpeg may round the pixels of the same frame differently.
            if image.archive and self._archives.is_unchanged_video(image.archive, image.image_id):
                return data
            advice = "check --images, or run" if self._root else "run"
            raise UserError(
                f"{image.file}: has changed since it was labeled (its SHA-256 differs); {advice} `devit label` again"
            )
        return data

    def _relocate_file(self, uri: str, path: str) -> StoragePath:
        if self._root is None:
            return StoragePath.from_url(uri)
        if "://" in path or path.startswith("/"):
            if not self._has_warned:
                log.warning(
                    f"--images does not apply to a manifest's absolute paths, such as {StoragePath.from_url(uri)}"
                )
                self._has_warned = True
            return StoragePath.from_url(uri)
        if is_web_url(self._root.url):  # The server may be reachable only from a browser.
            return self._root / path
        # A manifest may spell a name differently from the file, and a move may change its Unicode normalization.
        files = [self._root / variant for variant in list_name_variants(path)]
        return files[0] if len(files) == 1 else next(filter(StoragePath.exists, files), files[0])
