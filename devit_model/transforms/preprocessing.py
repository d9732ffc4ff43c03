"""Resize, normalize and pad uint8 images for the backbones."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from devit_model.backends.device import copy_to_device, make_constant
from devit_model.ops.padding import map_by_shape

# The mean and the standard deviation of each RGB channel, for pixel values in [0, 1].
NormalizationStatistics = tuple[tuple[float, float, float], tuple[float, float, float]]
IMAGENET_STATISTICS: NormalizationStatistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP_STATISTICS: NormalizationStatistics = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
FILL_VALUE = 114  # The gray level of the pixels of a crop or mosaic that lie outside the image.
_MAX_RESIZED_VALUES = 1 << 27  # In the float32 copy of the images that are resized together.


def resize_image(image: Tensor, height: int, width: int) -> Tensor:
    """Resize the uint8 `image` [3, rows, columns] to `height` × `width`, bicubically and with antialiasing."""
    return _resize_batch(image[None], height, width)[0]


def resize_images(images: Sequence[Tensor] | Tensor, height: int, width: int) -> Tensor:
    """Apply `resize_image` to `images` of any sizes, and stack the results as [images, 3, `height`, `width`].

    On an accelerator, images of one size share their kernel launches.
    """
    if isinstance(images, Tensor) and images.shape[2:] == (height, width):
        return images
    if images[0].is_cpu:
        return torch.stack([resize_image(image, height, width) for image in images])

    def resize_bucket(indices: list[int]) -> list[Tensor]:
        chunks = batched(indices, max(1, _MAX_RESIZED_VALUES // images[indices[0]].numel()))
        batches = (torch.stack([images[index] for index in chunk]) for chunk in chunks)
        return [image for batch in batches for image in _resize_batch(batch, height, width)]

    return torch.stack(map_by_shape((image.shape for image in images), resize_bucket))


def _resize_batch(batch: Tensor, height: int, width: int) -> Tensor:
    if batch.is_cpu:  # Only the CPU has a uint8 kernel.
        return F.interpolate(batch, (height, width), mode="bicubic", antialias=True)
    return F.interpolate(batch.float(), (height, width), mode="bicubic", antialias=True).round_().clamp_(0, 255).byte()


def resize_with_pillow(image: Tensor, height: int, width: int) -> Tensor:
    """Resize the uint8 `image` [3, rows, columns] to `height` × `width` with Pillow's bilinear filter.

    The results of the DE-ViT authors' models depend on this filter's rounding.
    """
    pil_image = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    resized = pil_image.resize((width, height), Image.Resampling.BILINEAR)
    return copy_to_device(torch.from_numpy(np.array(resized)).permute(2, 0, 1), image.device)


def normalize_images(images: Tensor, statistics: NormalizationStatistics) -> Tensor:
    """Convert uint8 `images` [..., 3, height, width] to float32, and standardize each channel with `statistics`."""
    mean, std = (255 * make_constant(values, images.device)[:, None, None] for values in statistics)
    return (images - mean).div_(std)


def pad_to_multiple(pixels: Tensor, multiple: int) -> Tensor:
    """Zero-pad `pixels` [..., height, width] at the right and the bottom, until `multiple` divides both sides."""
    return F.pad(pixels, (0, -pixels.shape[-1] % multiple, 0, -pixels.shape[-2] % multiple))
