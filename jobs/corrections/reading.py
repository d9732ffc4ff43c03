"""Read the annotation files that `devit correct` is given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from devit_model.errors import UserError
from prototypes.annotations.class_names import normalize_class_names
from prototypes.annotations.corrections.applying import apply_corrections
from prototypes.annotations.corrections.records import Review, extract_key
from prototypes.annotations.sources import AnnotationSource
from prototypes.annotations.structures import AnnotatedImage, Annotations, Instance, concatenate_annotations
from prototypes.storage import StoragePath


def read_human_annotations(locations: Sequence[StoragePath], confirm_unchanged: bool) -> Annotations:
    """Read annotations in any format. An image of a review gets its path in the run as its name.

    Args:
        locations: Annotation files, directories or archives, and review directories.
        confirm_unchanged: Treat every image as checked by a person, including the images of a review that no export
            contains, or whose files are unmodified.

    Returns:
        The annotations. `confirmed` marks the images that a person is known to have checked.

    Raises:
        UserError: A source is missing, malformed or ambiguous.
    """
    if not locations:
        raise UserError("no annotations were given")
    sources = [AnnotationSource(location) for location in locations]
    reviews = [review for source in sources for review in source.reviews]
    annotations = concatenate_annotations(locations[0], [source.read_examples() for source in sources])
    annotations = normalize_class_names(annotations)
    if confirm_unchanged:
        exported_keys = {extract_key(image.name) for image in annotations.images}
        shown_images = [image for review in reviews for image in _list_shown_images(review, exported_keys)]
        images = [replace(image, confirmed=True) for image in (*annotations.images, *shown_images)]
        annotations = replace(annotations, images=images)
    annotations = apply_corrections(annotations, reviews)
    images = [replace(image, confirmed=True) if is_from_review(image) else image for image in annotations.images]
    return replace(annotations, images=images)


def is_from_review(image: AnnotatedImage) -> bool:
    """Check whether `image`, from `read_human_annotations`, was returned by a review."""
    return bool(image.file and extract_key(image.file.name))


def _list_shown_images(review: Review, exported_keys: set[str | None]) -> Iterator[AnnotatedImage]:
    """List the images of `review` whose keys are not in `exported_keys`, with the detections that it showed."""
    for key, shown in review.record.images.items():
        if key not in exported_keys:
            instances = [
                Instance(str(number), label, box)
                for number, (label, box) in enumerate(shown.detections, 1)
                if box[0] < box[2] and box[1] < box[3]
            ]
            yield AnnotatedImage(shown.file, shown.size, instances, source=review.directory / shown.file)
