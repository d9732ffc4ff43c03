"""The images of an export, and the index of their names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jobs.export.destination import StagedWriter
from jobs.export.formats.text import open_csv
from jobs.export.selection import ExportedImage, ExportSelection

INDEX_NAME = "index.csv"


def store_image(
    image: ExportedImage, selection: ExportSelection, writer: StagedWriter, directory: str = "images"
) -> None:
    """Copy or link `image` into `directory` of `writer`, if the settings of `selection` include images."""
    if image.copy is None:
        return
    if selection.settings.link_images and not image.copy.is_converted:
        writer.write_link(f"{directory}/{image.name}", image.source.file)
    else:
        writer.write_file(f"{directory}/{image.name}", image.copy.data)


@contextmanager
def open_index(path: Path) -> Iterator[Callable[[ExportedImage], None]]:
    """Yield a function that records an image in the CSV file `path`. A flat name loses the image's original path."""
    with open_csv(path) as write_row:
        write_row(["name", "subset", "image_id", "path", "uri", "source"])
        yield lambda image: write_row(
            [image.name, image.subset, image.source.image_id, image.path, str(image.source.file), image.label_source]
        )
