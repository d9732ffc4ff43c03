"""Decode an image at the resolution that a model needs, and convert it to a tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE
from devit_model.config import ModelConfig
from devit_model.registry import get_capabilities
from prototypes.images.bands import Bands
from prototypes.images.content import ImageContent
from prototypes.images.decoding import DecodedImage, decode_image


@dataclass(frozen=True)
class ReducedImage(DecodedImage):
    """An image that keeps its file's content if its pixels are reduced, so that tiling can decode it at full size."""

    data: bytes | None = None

    @classmethod
    def decode(cls, data: ImageContent, min_decode_size: int | None, bands: Bands | None = None) -> ReducedImage:
        """Decode the file content `data` as `decode_image` does with `min_decode_size` and `bands`."""
        image = decode_image(data, min_decode_size, bands)
        is_reduced = image.pixels.shape[1] < image.width
        return cls(**vars(image), data=data if is_reduced and isinstance(data, bytes) else None)


def decode_full_size(image: DecodedImage) -> DecodedImage:
    """Decode `image` again at full size if it is a `ReducedImage` with reduced pixels; otherwise return it."""
    if isinstance(image, ReducedImage) and image.data:
        return decode_image(image.data, bands=image.bands)
    return image


def get_min_decode_size(config: ModelConfig) -> int | None:
    """Return the side in pixels to which a JPEG may be reduced for the model `config`; None means full size."""
    return max(OWL_IMAGE_SIZE, config.min_size) if get_capabilities(config).reduced_decoding else None


def to_tensor(image: DecodedImage) -> Tensor:
    """Return a view of the pixels of `image` as a uint8 tensor of shape [3, height, width]."""
    return torch.from_numpy(image.pixels).permute(2, 0, 1)
