"""Render thumbnails as data URLs. Boxes and class names are HTML elements over them, so they remain text."""

import base64
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.export.image_reader import SOURCE_COLUMNS, ImageReader
from jobs.output.directory import OutputDirectory
from jobs.output.tables import BOX_COLUMNS, SOURCE_COLUMN, flatten_candidates
from prototypes.images.bands import Bands
from prototypes.images.decoding import ImageError, decode_image, encode_image
from prototypes.images.geometry import Box
from prototypes.images.regions import render_region
from prototypes.progress import ProgressCallback, track_progress

Row = dict[str, Any]

MAX_DRAWN_BOXES = 300  # In one image.
_CROP_SIZE = 208  # The longer side of a detection's thumbnail, in pixels.
_FULL_IMAGE_SIZE = 560  # The longer side of a whole image's thumbnail.
_CROP_RADIUS_RATIO = 0.68  # Half the side of a crop, relative to the longer side of its box.
_MIN_CROP_RADIUS = 16
_MIN_DECODE_SIZE = 1500  # A larger JPEG is decoded at a reduced resolution, but not below this size.
_JPEG_QUALITY = 80
_THREAD_COUNT = 4


@dataclass
class Thumbnail:
    """A region of an image, and the boxes to draw over it.

    Attributes:
        row: The image, with the `SOURCE_COLUMNS`.
        region: The part of the image that is shown, in pixels of the full-size image.
        max_size: The maximum width and height of the thumbnail, in pixels.
        detections: The candidates to outline.
        quality: The JPEG quality.
        url: A data URL. It is None before `render_thumbnails`, and if the image cannot be read.
    """

    row: Row
    region: Box
    max_size: int
    detections: list[Row]
    quality: int = _JPEG_QUALITY
    url: str | None = None

    @classmethod
    def from_image(cls, image: Row, detections: list[Row], max_size: int = _FULL_IMAGE_SIZE) -> Thumbnail:
        """Show all of `image`, at most `max_size` pixels wide and high, with `detections`."""
        return cls(image, (0, 0, image["width"], image["height"]), max_size, detections)

    @classmethod
    def from_detection(cls, image: Row, detection: Row) -> Thumbnail:
        """Show a square of `image` around `detection`, which has the `BOX_COLUMNS`."""
        x0, y0, x1, y1 = (detection[column] for column in BOX_COLUMNS)
        center_x = (x0 + x1) / 2
        center_y = (y0 + y1) / 2
        radius = max(_CROP_RADIUS_RATIO * max(x1 - x0, y1 - y0), _MIN_CROP_RADIUS)
        region = (
            round(center_x - radius),
            round(center_y - radius),
            round(center_x + radius),
            round(center_y + radius),
        )
        return cls(image, region, _CROP_SIZE, [detection])

    def shift_into_image(self, width: int, height: int) -> None:
        """Move `region` inside an image of `width` and `height`, or center it along an axis on which it is larger."""
        left, top, right, bottom = self.region
        new_left = _shift_interval(left, right - left, width)
        new_top = _shift_interval(top, bottom - top, height)
        self.region = (new_left, new_top, new_left + right - left, new_top + bottom - top)

    def format_box_style(self, detection: Row) -> str:
        """Return the CSS that positions the outline of `detection` over the thumbnail."""
        left, top, right, bottom = self.region
        x0, x1 = ((detection[column] - left) / (right - left) for column in ("x0", "x1"))
        y0, y1 = ((detection[column] - top) / (bottom - top) for column in ("y0", "y1"))
        return f"left:{x0:.2%};top:{y0:.2%};width:{x1 - x0:.2%};height:{y1 - y0:.2%}"


def read_image_rows(
    output: OutputDirectory, shard_indices: Iterable[int], image_ids: Collection[int]
) -> dict[int, Row]:
    """Read the images that a page shows.

    Args:
        output: The run.
        shard_indices: The shards that hold the images.
        image_ids: The images.

    Returns:
        By image id: the `SOURCE_COLUMNS`, `SOURCE_COLUMN`, `detection_count`, and the best `detections` and `rejected`
        candidates, by descending score.
    """
    images = {}
    for shard_index in shard_indices:
        shard = output.read_shard(shard_index, [*SOURCE_COLUMNS, "candidates"])
        rows = shard.filter(pc.is_in(shard["image_id"], pa.array(list(image_ids), pa.int64())))
        for index, image in enumerate(rows.select([*SOURCE_COLUMNS, SOURCE_COLUMN]).to_pylist()):
            candidates = flatten_candidates(rows.slice(index, 1)).select(["label", "score", *BOX_COLUMNS, "accepted"])
            is_accepted = candidates["accepted"].to_numpy()
            images[image["image_id"]] = image | {
                "detection_count": int(is_accepted.sum()),
                "detections": candidates.take(np.flatnonzero(is_accepted)[:MAX_DRAWN_BOXES]).to_pylist(),
                "rejected": candidates.take(np.flatnonzero(~is_accepted)[:1]).to_pylist(),
            }
    return images


def render_thumbnails(
    thumbnails: Iterable[Thumbnail], output: OutputDirectory, images_prefix: str | None, progress: ProgressCallback
) -> list[str]:
    """Set the `url` of each thumbnail, reading each image once.

    Args:
        thumbnails: Those whose image is missing or has changed keep no URL.
        output: The run.
        images_prefix: The directory to which the collection has moved, if it has.
        progress: Receives progress updates.

    Returns:
        One error message for each image that could not be shown.
    """
    reader = ImageReader(output, images_prefix)
    thumbnails_by_image = defaultdict(list)
    for thumbnail in thumbnails:
        thumbnails_by_image[thumbnail.row["image_id"]].append(thumbnail)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        errors = pool.map(partial(_render_image, reader, output.run.settings.bands), thumbnails_by_image.values())
        try:
            return [error for error in track_progress(errors, len(thumbnails_by_image), "Drawing", progress) if error]
        finally:
            pool.shutdown(cancel_futures=True)


def _render_image(reader: ImageReader, bands: Bands | None, thumbnails: list[Thumbnail]) -> str | None:
    """Render the `thumbnails` of one image. Return an error message if it cannot be read."""
    try:
        source = reader.locate_image(thumbnails[0].row)
        decoded_image = decode_image(reader.read_image(source), _MIN_DECODE_SIZE, bands)
        source.check_size((decoded_image.width, decoded_image.height))
        for thumbnail in thumbnails:
            thumbnail.shift_into_image(decoded_image.width, decoded_image.height)
            crop = render_region(decoded_image, thumbnail.region, thumbnail.max_size)
            jpeg = encode_image(crop, "JPEG", quality=thumbnail.quality)
            thumbnail.url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    except ImageError as error:
        return f"{thumbnails[0].row['path']}: {error}"
    except UserError as error:
        return str(error)
    return None


def _shift_interval(start: float, length: float, image_length: int) -> float:
    """Return the start nearest to `start` at which an interval of `length` fits the image, or else centers it."""
    max_start = image_length - length
    return min(max(start, 0), max_start) if max_start >= 0 else max_start // 2
