"""Read a sample of a collection at the scale at which a bank sees it."""

import random
from collections.abc import Sequence

from torch import Tensor

from prototypes.images.tensors import to_tensor
from prototypes.images.tiling import make_tile_pyramid
from prototypes.progress import ProgressCallback, track_progress
from prototypes.support.samples import make_bounded_copy
from prototypes.unlabeled.collection import UNTILED_DECODE_SIZE, CollectionImage


def read_training_tiles(
    images: Sequence[CollectionImage], tile_size: int | None, progress: ProgressCallback
) -> list[Tensor]:
    """Return one random tile of `tile_size` from each of `images`, or each whole image, as uint8 [3, height, width]."""
    rng = random.Random(0)
    tiles = []
    for image in track_progress(images, len(images), "Reading a sample", progress):
        pixels = to_tensor(image.read(None if tile_size else UNTILED_DECODE_SIZE))
        tile = rng.choice(make_tile_pyramid(pixels.shape[1], pixels.shape[2], tile_size))
        tiles.append(make_bounded_copy(tile.crop(pixels)))
    return tiles
