"""A CSV file with the number of objects of each class in each image."""

from jobs.export.destination import StagedWriter
from jobs.export.formats.images import store_image
from jobs.export.formats.text import open_csv
from jobs.export.selection import ExportSelection

_LEADING_COLUMNS = ["path", "image_id", "total"]


def write_counts(selection: ExportSelection, writer: StagedWriter, file_name: str) -> None:
    """Write `selection` to `writer` as `file_name`. Corrections add the column `source`, and a split `subset`."""
    trailing_columns = ["source"] * selection.has_corrections + ["subset"] * selection.has_split
    reserved_names = _LEADING_COLUMNS + trailing_columns
    class_columns = [f"{name} (class)" if name.lower() in reserved_names else name for name in selection.classes]
    class_indices = {name: index for index, name in enumerate(selection.classes)}
    with open_csv(writer.reserve_path(file_name)) as write_row:
        write_row([*_LEADING_COLUMNS, *class_columns, *trailing_columns])
        for image in selection:
            counts = [0] * len(class_indices)
            for label in image.detections.labels:
                counts[class_indices[label]] += 1
            trailing_cells = [image.label_source] * selection.has_corrections + [image.subset] * selection.has_split
            write_row([image.name, image.source.image_id, len(image.detections), *counts, *trailing_cells])
            store_image(image, selection, writer)
