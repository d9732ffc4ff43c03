"""The training images of a distillation on storage, so that a rerun resumes and every worker can read them."""

import hashlib
import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from devit_model.models.labels import IGNORED
from devit_model.ops.boxes import clip_boxes, get_box_sizes
from prototypes.fitting.training_images import TrainingImage
from prototypes.images.decoding import DecodedImage
from prototypes.images.tiling import make_tile_pyramid
from prototypes.storage import StoragePath
from prototypes.unlabeled.pseudo_labels import Targets

Split = Literal["human", "pseudo", "unrelated", "validation"]

_MAX_STORED_SIDE = 1024  # In pixels. Augmentation enlarges an image to at most about this size.
_JPEG_QUALITY = 95
_MAX_TILE_COUNT = 4  # Of a pseudo-labeled image. Every tile with an annotated object is kept.
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class SampleStore:
    """One file per source image, with its tiles as JPEG and their targets."""

    directory: StoragePath

    def list_keys(self, split: Split) -> set[str]:
        """List the keys of the images in `split`."""
        names = (self.directory / split).list_files()
        return {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)}

    def write(self, split: Split, key: str, image: DecodedImage, targets: Targets, tile_size: int | None) -> None:
        """Store an image.

        Args:
            split: The image's role.
            key: Identifies it. See `make_key`.
            image: The pixels, at full size if `tile_size` is given.
            targets: Its boxes.
            tile_size: The tile size of inference, if any.
        """
        tiles = list(_split_into_tiles(Image.fromarray(image.pixels), targets, tile_size))
        random.Random(key).shuffle(tiles)
        object_tiles = [tile for tile in tiles if (tile[1].labels != IGNORED).any()]
        empty_tiles = [tile for tile in tiles if (tile[1].labels == IGNORED).all()]
        if split != "human":
            object_tiles = object_tiles[: _MAX_TILE_COUNT - 1]
        tensors = {}
        for index, (pixels, tile_targets) in enumerate([*object_tiles, *empty_tiles[:1]]):
            tensors[f"{index}.jpeg"] = _encode_jpeg(pixels)
            tensors |= {f"{index}.{name}": tensor.clone() for name, tensor in vars(tile_targets).items()}
        (self.directory / split / f"{key}{_SUFFIX}").write(safetensors.torch.save(tensors))

    def read(self, split: Split) -> list[TrainingImage]:
        """Read the tiles of all images in `split`. Their pixels stay compressed until they are sampled."""
        images = []
        for key in sorted(self.list_keys(split)):
            tensors = safetensors.torch.load((self.directory / split / f"{key}{_SUFFIX}").read())
            for index in range(sum(name.endswith(".jpeg") for name in tensors)):
                load_pixels = partial(_decode_jpeg, tensors[f"{index}.jpeg"].numpy().tobytes())
                boxes, labels, confidences = (tensors[f"{index}.{name}"] for name in ("boxes", "labels", "confidences"))
                images.append(TrainingImage(load_pixels, boxes, labels, confidences, complete=True))
        return images


def make_key(name: str) -> str:
    """Hash an image's `name`, so that the store contains no file names."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]


def _split_into_tiles(
    image: Image.Image, targets: Targets, tile_size: int | None
) -> Iterator[tuple[Image.Image, Targets]]:
    """Yield each tile with its targets. A box that another tile is responsible for becomes an ignore region."""
    boxes = targets.boxes * torch.tensor(image.size * 2)
    for tile in make_tile_pyramid(image.height, image.width, tile_size):
        tile_boxes = clip_boxes(boxes - torch.tensor(tile.box[:2] * 2), tile.height, tile.width)
        tile_targets = Targets(
            tile_boxes / torch.tensor([tile.width, tile.height] * 2),
            targets.labels.where(tile.contains_boxes(boxes), IGNORED),
            targets.confidences,
        )
        yield image.crop(tile.box), tile_targets[(get_box_sizes(tile_boxes) > 0).all(1)]


def _encode_jpeg(image: Image.Image) -> Tensor:
    image = image.resize((min(image.width, _MAX_STORED_SIDE), min(image.height, _MAX_STORED_SIDE)))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _decode_jpeg(data: bytes) -> Tensor:
    return torch.from_numpy(np.array(Image.open(io.BytesIO(data)))).permute(2, 0, 1)
