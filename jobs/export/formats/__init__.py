"""The writer of each format. It takes the selection, the staged writer, and the name of the main file."""

from collections.abc import Callable
from dataclasses import dataclass

from jobs.export.copies import SUFFIXES, UNIVERSAL_FORMATS
from jobs.export.destination import StagedWriter
from jobs.export.formats import coco, counts, cvat, geospatial, label_studio, voc, yolo
from jobs.export.selection import ExportSelection
from jobs.export.settings import FormatName


@dataclass(frozen=True)
class ExportFormat:
    """The writer of a format, and what its consumers require."""

    write: Callable[[ExportSelection, StagedWriter, str], None]
    main_file: str | None = None  # Its name in a directory export. None: there is one label file per image.
    is_archive: bool = False  # The main file contains the images.
    has_flat_names: bool = False  # Image names have no directories, and unique stems.
    has_subset_files: bool = False  # A split has one main file per subset.
    image_formats: tuple[str, ...] = tuple(SUFFIXES)  # Images in other formats are converted.


FORMATS: dict[FormatName, ExportFormat] = {
    "coco": ExportFormat(coco.write_coco, "annotations.json", has_subset_files=True),
    "yolo": ExportFormat(yolo.write_yolo, has_flat_names=True),
    "voc": ExportFormat(voc.write_voc, has_flat_names=True),
    "label-studio": ExportFormat(
        label_studio.write_tasks, "tasks.json", image_formats=(*UNIVERSAL_FORMATS, "WEBP", "BMP")
    ),
    "cvat": ExportFormat(
        cvat.write_cvat, "cvat.zip", is_archive=True, has_flat_names=True, image_formats=UNIVERSAL_FORMATS
    ),
    "csv": ExportFormat(counts.write_counts, "counts.csv"),
    "geojson": ExportFormat(geospatial.write_geojson, "detections.geojson"),
    "geoparquet": ExportFormat(geospatial.write_geoparquet, "detections.parquet"),
}
