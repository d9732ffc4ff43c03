"""What an export wrote and what it left out."""

from collections import Counter
from dataclasses import dataclass, field

# Why an image is left out, by its key in `ExportSummary.skipped_counts`.
SKIP_REASONS = {
    "error": "that could not be labeled",
    "empty": "that have no detection",
    "uncertain": "that have a candidate just below its threshold (see --uncertainty-margin)",
    "near_validation": "that are grouped with a human-checked validation image",
    "no_georeference": "that are not GeoTIFFs with a coordinate system and an affine transformation",
}


@dataclass
class ExportSummary:
    """The counts of an export. Each tile of a large raster counts as an image.

    Attributes:
        detection_count: Exported detections.
        image_count: Exported images.
        human_image_count: Those of them whose boxes a person has checked.
        converted_count: Those of them whose copy was decoded and encoded again.
        boxed_polygon_count: Detections without a mask, whose polygon is their box.
        subset_counts: The number of images in each subset. It is empty without a split.
        skipped_counts: The number of images that are left out, by a key of `SKIP_REASONS`.
    """

    detection_count: int = 0
    image_count: int = 0
    human_image_count: int = 0
    converted_count: int = 0
    boxed_polygon_count: int = 0
    subset_counts: Counter[str] = field(default_factory=Counter)
    skipped_counts: Counter[str] = field(default_factory=Counter)
