"""The images of a collection, and a diverse sample of them."""

import itertools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from devit_model.errors import UserError
from prototypes.images.decoding import DecodedImage
from prototypes.progress import ProgressCallback, track_progress
from prototypes.unlabeled.diversity import compute_descriptor, iterate_diverse_indices
from prototypes.unlabeled.pseudo_labels import Targets

logger = logging.getLogger("devit")

POOL_SIZE_RATIO = 3  # A diverse sample is selected from a uniform pool that is this many times as large.
UNTILED_DECODE_SIZE = 768  # A JPEG is reduced to about this side, unless it is cut into tiles.
_THUMBNAIL_DECODE_SIZE = 64
_READER_THREAD_COUNT = 8


@dataclass(frozen=True)
class CollectionImage:
    """An image of the collection that may be sampled."""

    name: str  # Unique in the collection.
    read: Callable[[int | None], DecodedImage]  # Takes the side to which a JPEG may be reduced. May raise `UserError`.
    targets: Targets | None = None  # From a finished run. With None, the teacher runs.
    is_corrected: bool = False  # Whether a person checked `targets`.


def select_diverse_sample(
    images: Sequence[CollectionImage], sample_size: int, progress: ProgressCallback
) -> list[CollectionImage]:
    """Select up to `sample_size` of `images`, such that every prefix is diverse. Unreadable images are skipped."""
    errors: list[UserError] = []

    def describe_image(image: CollectionImage) -> np.ndarray | None:
        try:
            decoded_image = image.read(_THUMBNAIL_DECODE_SIZE)
            if decoded_image.windows:
                raise UserError(f"{image.name}: a raster this large cannot be sampled; cut it into smaller files")
            return compute_descriptor(decoded_image.pixels)
        except UserError as error:
            errors.append(error)
            return None

    with ThreadPoolExecutor(_READER_THREAD_COUNT) as executor:
        results = executor.map(describe_image, images, buffersize=_READER_THREAD_COUNT)
        descriptors = list(track_progress(results, len(images), "Selecting a sample", progress))
    if errors:
        logger.warning(f"Skipped {len(errors):,} unreadable images; the first: {errors[0]}")
    readable_images = [image for image, value in zip(images, descriptors, strict=True) if value is not None]
    indices = iterate_diverse_indices(np.array([value for value in descriptors if value is not None]))
    return [readable_images[index] for index in itertools.islice(indices, sample_size)]
