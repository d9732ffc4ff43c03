"""A YOLO dataset in the layout of Ultralytics."""

import logging
import posixpath
from collections.abc import Iterator

import yaml

from jobs.export.destination import StagedWriter
from jobs.export.formats.images import INDEX_NAME, open_index, store_image
from jobs.export.selection import ExportedImage, ExportSelection
from jobs.export.split import SUBSETS
from prototypes.images.polygons import join_rings

log = logging.getLogger("devit")


def write_yolo(selection: ExportSelection, writer: StagedWriter, _file_name: str) -> None:
    """Write `selection` to `writer`: a text file for each image, and `data.yaml`."""
    class_indices = {name: index for index, name in enumerate(selection.classes)}
    used_subsets = set()
    with open_index(writer.reserve_path(INDEX_NAME)) as add_to_index:
        for image in selection:
            shapes = zip(image.detections.labels, _format_shapes(image), strict=True)
            lines = (f"{class_indices[label]} {shape}\n" for label, shape in shapes)
            writer.write_file(f"labels/{image.subset}/{posixpath.splitext(image.name)[0]}.txt", "".join(lines).encode())
            store_image(image, selection, writer, f"images/{image.subset}")
            add_to_index(image)
            used_subsets.add(image.subset)

    directories = {subset: f"images/{subset}" for subset in SUBSETS}
    if len(used_subsets) == 1:  # Trainers refuse a missing directory.
        directories = dict.fromkeys(SUBSETS, f"images/{used_subsets.pop()}")
        log.warning(f"data.yaml names {directories['val']} for both training and validation: one subset is empty")
    if not selection.settings.with_images:
        log.warning("This export holds labels only. To train on it, export with --copy-images or --link-images")
    # Without a `path`, the directories are relative to this file, so the dataset can move.
    description = directories | {"nc": len(selection.classes), "names": selection.classes}
    text = yaml.safe_dump(description, allow_unicode=True, sort_keys=False)
    writer.reserve_path("data.yaml").write_text(f"# Model-labelled by devit\n{text}", encoding="utf-8")


def _format_shapes(image: ExportedImage) -> Iterator[str]:
    """Yield each detection's polygon, or else its box's center and size, as fractions of the image's sides."""
    width, height = image.source.size
    if image.polygons is None:
        for x0, y0, x1, y1 in image.detections.boxes.tolist():
            yield (
                f"{(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
                f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f}"
            )
    for polygons in image.polygons or ():
        ring = join_rings([ring for polygon in polygons for ring in polygon.rings])
        yield " ".join(f"{value:.6f}" for value in (ring / [width, height]).ravel().tolist())
