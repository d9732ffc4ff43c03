"""Read a user's examples and negatives, from any number of sources."""

import os
from collections.abc import Sequence
from dataclasses import replace

from devit_model.errors import UserError
from prototypes.annotations.class_names import normalize_class_names
from prototypes.annotations.corrections.applying import apply_corrections
from prototypes.annotations.sources import AnnotationSource
from prototypes.annotations.structures import (
    COMPLETE,
    AnnotatedImage,
    Annotations,
    concatenate_annotations,
    get_class_key,
)
from prototypes.storage import StoragePath, Url

Urls = Url | StoragePath | Sequence[Url | StoragePath]
Examples = Url | StoragePath | Sequence[Url | StoragePath | Annotations]


def read_annotations(
    examples: Examples, images: Url | None = None, negatives: Urls = (), allow_only_negatives: bool = False
) -> Annotations:
    """Read and combine annotations, in formats that are detected by their content.

    Args:
        examples: Annotation files, directories or archives, or annotations that were already read.
        images: The directory of the images that `examples` do not contain.
        negatives: Images or directories of images that contain none of the classes, or annotations whose boxes
            are none of the classes.
        allow_only_negatives: Whether `examples` may be empty if there are `negatives`.

    Returns:
        The annotations, with normalized class names and with the corrections of reviews applied.

    Raises:
        UserError: A source is missing, malformed or ambiguous, or has no annotations.
    """
    image_directory = StoragePath.from_url(images) if images else None
    if image_directory and not image_directory.is_directory():
        raise UserError(f"{image_directory}: is a file; --images names a directory")
    entries = [examples] if isinstance(examples, str | os.PathLike | StoragePath) else examples
    locations = _resolve_locations([entry for entry in entries if not isinstance(entry, Annotations)])
    sources = [AnnotationSource(location) for location in locations]
    parts = [source.read_examples() for source in sources]
    parts += [entry for entry in entries if isinstance(entry, Annotations)]
    negative_locations = _resolve_locations(negatives)
    if not parts and allow_only_negatives and negative_locations:
        parts = [Annotations(negative_locations[0], [], [])]
    if not parts:
        raise UserError("no examples were given")
    annotations = normalize_class_names(
        replace(concatenate_annotations(parts[0].source, parts), image_directory=image_directory)
    )
    annotations = apply_corrections(annotations, [review for source in sources for review in source.reviews])
    if not annotations.images and annotations.notes:
        raise UserError("; ".join(annotations.notes))
    negative_parts = map(_read_negatives, negative_locations)
    return replace(
        concatenate_annotations(annotations.source, [annotations, *negative_parts]), image_directory=image_directory
    )


def _resolve_locations(urls: Urls) -> list[StoragePath]:
    return list(
        dict.fromkeys(map(StoragePath.from_url, [urls] if isinstance(urls, str | os.PathLike | StoragePath) else urls))
    )


def _read_negatives(location: StoragePath) -> Annotations:
    source = AnnotationSource(location)
    annotations = source.read_annotation_files()
    if annotations and any(image.instances for image in annotations.images):
        images = [_convert_to_negatives(image) for image in annotations.images if image.instances]
        note = f"{location}: its boxes are negatives; the rest of its images is not assumed empty"
        return Annotations(location, [], images, notes=[*annotations.notes, note])
    files = {name: source.root / name for name in source.image_names}
    images = [AnnotatedImage(name, None, source=file, file=file) for name, file in files.items()]
    if not images and annotations:
        images = annotations.images
    if not images:
        raise UserError(f"{location}: holds neither images nor annotations to use as negatives")
    return Annotations(location, [], [replace(image, complete=True) for image in images])


def _convert_to_negatives(image: AnnotatedImage) -> AnnotatedImage:
    """Here `_complete` refers to the file's own classes, so it does not exclude the classes of the bank."""
    negatives = [
        replace(instance, crowd=False) for instance in image.instances if get_class_key(instance.label) != COMPLETE
    ]
    return replace(image, instances=[], negatives=negatives, complete=False)
