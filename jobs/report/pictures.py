"""Lay out the pictures of the report: grids of whole images, galleries of crops, and the viewers that they open."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jobs.output.directory import OutputDirectory
from jobs.report.statistics import RunStatistics
from jobs.report.thumbnails import Row, Thumbnail, read_image_rows

_MAX_VIEWER_SIZE = 1024  # The longer side, in pixels.
_VIEWER_PIXEL_BUDGET = 120_000_000  # For all viewers together, as if they were square. It bounds the file's size.
_VIEWER_QUALITY = 65


@dataclass(frozen=True)
class Viewer:
    """An enlarged image. `markers` are its candidates that have a crop, each with the `anchor` that highlights it."""

    thumbnail: Thumbnail
    markers: list[Row]


@dataclass(frozen=True)
class Pictures:
    """All pictures of a report.

    Attributes:
        grids: Whole images, by the keys of `RunStatistics.select_grid_images`.
        galleries: Crops, by class name and then by the keys of `RunStatistics.get_galleries`.
        viewers: One for each image that has a picture.
    """

    grids: dict[str, list[Thumbnail]]
    galleries: dict[str, dict[str, list[Thumbnail]]]
    viewers: list[Viewer]

    def iterate_thumbnails(self) -> Iterator[Thumbnail]:
        """Yield every thumbnail."""
        for groups in (self.grids, *self.galleries.values()):
            for thumbnails in groups.values():
                yield from thumbnails
        yield from (viewer.thumbnail for viewer in self.viewers)


def select_pictures(output: OutputDirectory, statistics: RunStatistics, class_names: Sequence[str]) -> Pictures:
    """Select the pictures of a report. Their pixels are not rendered yet.

    Args:
        output: The run. The shards that hold the selected images are read again.
        statistics: Of all shards.
        class_names: The classes that get galleries.

    Returns:
        The pictures, without any whose image has left the run meanwhile.
    """
    grid_ids = statistics.select_grid_images()
    candidates_by_class = {name: statistics.get_galleries(name) for name in class_names}
    candidates = [row for galleries in candidates_by_class.values() for rows in galleries.values() for row in rows]
    image_ids = {row["image_id"] for row in candidates}.union(*grid_ids.values())
    images = read_image_rows(output, statistics.find_shards(image_ids), image_ids)

    def show_image(image: Row) -> Thumbnail:
        is_empty = image["image_id"] in grid_ids["empty"]
        return Thumbnail.from_image(image, image["rejected"] if is_empty else image["detections"])

    viewer_size = min(_MAX_VIEWER_SIZE, math.isqrt(_VIEWER_PIXEL_BUDGET // max(len(images), 1)))
    viewers = {
        image_id: Viewer(replace(show_image(image), max_size=viewer_size, quality=_VIEWER_QUALITY), [])
        for image_id, image in images.items()
    }
    for index, candidate in enumerate(candidates):
        candidate["anchor"] = f"crop-{index}"
        if viewer := viewers.get(candidate["image_id"]):
            viewer.markers.append(candidate)
    return Pictures(
        grids={
            kind: [show_image(images[image_id]) for image_id in ids if image_id in images]
            for kind, ids in grid_ids.items()
        },
        galleries={
            name: {
                kind: [
                    Thumbnail.from_detection(images[row["image_id"]], row) for row in rows if row["image_id"] in images
                ]
                for kind, rows in galleries.items()
            }
            for name, galleries in candidates_by_class.items()
        },
        viewers=list(viewers.values()),
    )
