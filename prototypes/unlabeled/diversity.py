"""Order images so that every prefix is a diverse sample."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_THUMBNAIL_SIDE = 8


def compute_descriptor(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Describe the colors and the layout of `pixels` [height, width, 3] by a flattened thumbnail."""
    thumbnail = Image.fromarray(pixels).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
    return np.asarray(thumbnail, np.float32).ravel()


def iterate_diverse_indices(descriptors: NDArray[np.float32]) -> Iterator[int]:
    """Yield the indices of `descriptors` [image_count, n], each with a probability proportional to its distance.

    The distance is that to the nearest earlier image, as in the seeding of k-means++. So near-duplicates come last, and
    exact duplicates never. Unlike farthest-point sampling, this does not start with all the outliers.
    """
    rng = np.random.default_rng(0)
    distances = np.full(len(descriptors), np.finfo(np.float32).max, np.float64)
    while distances.any():
        index = int(rng.choice(len(distances), p=distances / distances.sum()))
        yield index
        offsets = descriptors - descriptors[index]
        distances = np.minimum(distances, np.linalg.norm(offsets, axis=1))
