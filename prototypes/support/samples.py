"""Support samples: the support images, or their tiles, with their encoder features and boxes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.models.encoder import ImageFeatures
from devit_model.models.labels import IGNORED, NEGATIVE
from devit_model.ops.boxes import clip_boxes, get_box_sizes
from devit_model.transforms.preprocessing import resize_image
from prototypes.images.tensors import to_tensor
from prototypes.images.tiling import Tile, make_tile_pyramid
from prototypes.support.dataset import SupportImage

ImageEncoder = Callable[[Sequence[Tensor]], list[ImageFeatures]]  # An `Encoder`, or a cache in front of one.

_MAX_IMAGE_SIDE = 1280  # Of `SupportSample.image`, in pixels.
_BACKGROUND_TILE_COUNT = 3  # Approximately this many tiles are taken from an image without boxes.


@dataclass(frozen=True)
class SupportSample:
    """One encoded image or tile. Its objects precede its other boxes."""

    key: int  # Unique in the support set.
    image: Tensor  # uint8 [3, height, width]
    image_features: ImageFeatures
    boxes: Tensor  # [box_count, 4], in the pixels of the encoder's input
    labels: Tensor  # [box_count]: a class index, IGNORED or NEGATIVE
    complete: bool  # Whether every object in the image is annotated.
    name: str  # Of the source image.
    box_ids: list[str]  # The identifier of each object in its annotation file.

    @property
    def object_mask(self) -> Tensor:
        """True for the boxes that have a class, shape [box_count]."""
        return self.labels >= 0

    @property
    def object_indices(self) -> list[int]:
        """The indices of the boxes that have a class."""
        return self.object_mask.nonzero()[:, 0].tolist()

    @property
    def object_boxes(self) -> Tensor:
        """The boxes that have a class, shape [object_count, 4]."""
        return self.boxes[self.object_mask]

    @property
    def object_labels(self) -> Tensor:
        """The class indices of `object_boxes`, shape [object_count]."""
        return self.labels[self.object_mask]

    @property
    def negative_boxes(self) -> Tensor:
        """The boxes that are known to contain none of the classes, shape [negative_count, 4]."""
        return self.boxes[self.labels == NEGATIVE]

    @property
    def ignore_regions(self) -> Tensor:
        """The boxes that count neither as objects nor as background, shape [region_count, 4]."""
        return self.boxes[self.labels == IGNORED]

    @property
    def input_extent(self) -> Tensor:
        """The (width, height, width, height) of the encoder's input."""
        return self.boxes.new_tensor(self.image_features.size[::-1] * 2)

    @property
    def normalized_boxes(self) -> Tensor:
        """`boxes` in the range [0, 1]."""
        return self.boxes / self.input_extent

    @property
    def pixel_boxes(self) -> Tensor:
        """`boxes` in the pixels of `image`."""
        return self.boxes / self.image_features.get_box_scale(*self.image.shape[1:])

    def ignore_boxes(self, mask: Tensor) -> SupportSample:
        """Return a copy whose boxes are IGNORED where `mask` is true. A short `mask` applies to the first boxes."""
        mask = F.pad(mask, (0, len(self.labels) - len(mask)))
        return replace(self, labels=self.labels.masked_fill(mask, IGNORED))

    def add_ignore_regions(self, boxes: Tensor) -> SupportSample:
        """Return a copy with `boxes`, shape [region_count, 4], appended as IGNORED."""
        labels = torch.cat([self.labels, self.labels.new_full([len(boxes)], IGNORED)])
        return replace(self, boxes=torch.cat([self.boxes, boxes]), labels=labels)


def make_support_samples(
    support_image: SupportImage, encoder: ImageEncoder, tile_size: int | None, use_masks: bool, keys: Iterator[int]
) -> Iterator[tuple[SupportSample, list[Tensor | None]]]:
    """Encode the tiles of an image that contain its boxes.

    Each box is assigned to the first tile that contains it, and is an ignore region in the other tiles.

    Args:
        support_image: The annotated image.
        encoder: The frozen backbone and proposer.
        tile_size: The side of the smallest tiles in pixels, or None for the whole image only.
        use_masks: Whether to decode the objects' masks.
        keys: Provides the key of each sample.

    Yields:
        A sample, and for each of its objects the mask of the tile, or None.
    """
    image = to_tensor(support_image.image)
    box_arrays = (support_image.boxes, support_image.negatives, support_image.crowds)
    boxes = torch.cat([torch.from_numpy(array) for array in box_arrays])
    non_object_labels = [NEGATIVE] * len(support_image.negatives) + [IGNORED] * len(support_image.crowds)
    labels = torch.tensor([*support_image.labels.tolist(), *non_object_labels], dtype=torch.long)
    unassigned_mask = labels != IGNORED
    tiles = make_tile_pyramid(image.shape[1], image.shape[2], tile_size)
    # An image without boxes is known to be empty. It contributes the last tile (the whole image) and a few more.
    background_tiles = [] if unassigned_mask.any() else tiles[:: -max(1, len(tiles) // _BACKGROUND_TILE_COUNT)]

    for tile in tiles:
        assigned_mask = unassigned_mask & tile.contains_boxes(boxes)
        if not assigned_mask.any() and tile not in background_tiles:
            continue
        unassigned_mask &= ~assigned_mask
        tile_boxes = clip_boxes(boxes - boxes.new_tensor(tile.box[:2] * 2), tile.height, tile.width)
        assigned_indices = assigned_mask.nonzero()[:, 0]
        ignored_indices = (~assigned_mask & (get_box_sizes(tile_boxes) > 0).all(1)).nonzero()[:, 0]
        box_indices = torch.cat([assigned_indices, ignored_indices])
        object_indices = [index for index in assigned_indices.tolist() if index < len(support_image.labels)]

        tile_image = tile.crop(image)
        (image_features,) = encoder([tile_image])
        scale = image_features.get_box_scale(tile.height, tile.width)
        sample = SupportSample(
            key=next(keys),
            image=make_bounded_copy(tile_image),
            image_features=image_features,
            boxes=tile_boxes[box_indices].to(scale) * scale,
            labels=labels.where(assigned_mask, IGNORED)[box_indices].to(scale.device),
            complete=support_image.complete,
            name=support_image.name,
            box_ids=[support_image.box_ids[index] for index in object_indices],
        )
        masks = [
            _crop_mask(support_image, index, tile, scale.device) if use_masks else None for index in object_indices
        ]
        yield sample, masks


def _crop_mask(support_image: SupportImage, index: int, tile: Tile, device: torch.device) -> Tensor | None:
    mask = support_image.get_mask(index)
    return None if mask is None else tile.crop(torch.as_tensor(mask)).to(device)


def make_bounded_copy(image: Tensor) -> Tensor:
    """Copy `image` at no more than `_MAX_IMAGE_SIDE`. A view of a tile would retain the whole image in memory."""
    height, width = image.shape[1:]
    scale = _MAX_IMAGE_SIDE / max(height, width)
    if scale >= 1:
        return image.clone()
    return resize_image(image, max(1, round(height * scale)), max(1, round(width * scale)))
