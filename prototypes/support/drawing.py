"""Draw the parsed annotations on their images, to reveal a shifted, rotated or mislabeled box before a build."""

import re
from collections.abc import Sequence

from prototypes.annotations.paths import get_stem
from prototypes.annotations.reading import Examples, Urls, read_annotations
from prototypes.annotations.structures import NEGATIVE
from prototypes.bank.write_access import check_output_directory
from prototypes.images.bands import BandsField
from prototypes.images.decoding import DecodedImage, encode_image
from prototypes.images.drawing import draw_detections
from prototypes.progress import ProgressCallback, ignore_progress, track_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url
from prototypes.storage.schema import Record
from prototypes.support.dataset import SupportImage, SupportSet

_MIN_DECODE_SIZE = 1200  # The minimum side, in pixels, to which a large JPEG is reduced.
_MAX_STEM_LENGTH = 60


class _DrawSettings(Record):
    bands: BandsField = None


def draw_examples(
    examples: Examples,
    to: Url,
    *,
    images: Url | None = None,
    negatives: Urls = (),
    bands: str | Sequence[int] | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write a JPEG of each example image with its boxes and masks drawn on it.

    Args:
        examples: As for `build_bank`.
        to: The output directory, which must be new or empty.
        images: As for `build_bank`.
        negatives: As for `build_bank`.
        bands: As for `build_bank`.
        progress: The progress callback.

    Returns:
        The paths of the written files.

    Raises:
        UserError: If an example is invalid, or `to` is not empty or not writable.

    >>> draw_examples("export.zip", "annotated")
    """
    settings = validate_settings(_DrawSettings, {"bands": bands})
    output_directory = StoragePath.from_url(to)
    output_directory.check_empty()
    check_output_directory(output_directory)
    support_set = SupportSet(read_annotations(examples, images, negatives), _MIN_DECODE_SIZE, bands=settings.bands)
    output_paths = []
    for index in track_progress(range(len(support_set)), len(support_set), "Drawing", progress):
        support_image = support_set[index]
        stem = re.sub(r"[^\w-]+", "_", get_stem(support_image.name))[:_MAX_STEM_LENGTH]
        output_file = output_directory / f"{index + 1:04d}-{stem}.jpg"
        output_file.write(_render_jpeg(support_image, support_set.classes))
        output_paths.append(str(output_file))
    return output_paths


def _render_jpeg(support_image: SupportImage, class_names: list[str]) -> bytes:
    objects = zip(
        support_image.labels, support_image.boxes, support_image.box_ids, support_image.segmentations, strict=True
    )
    overlays = [
        {"label": class_names[label], "box": box, "note": f" #{box_id}", "mask": mask}
        for label, box, box_id, mask in objects
    ]
    overlays += [{"label": NEGATIVE, "box": box} for box in support_image.negatives]
    overlays += [{"label": "(crowd)", "box": box} for box in support_image.crowds]
    pixels = support_image.image.pixels
    height, width = pixels.shape[:2]
    return encode_image(draw_detections(DecodedImage(pixels, width, height), overlays, class_names), "JPEG")
